import pytest

from tests.hosts.composer.support.foundry import save_tiny_models


@pytest.fixture(scope="session")
def tiny_hub(tmp_path_factory):
    return save_tiny_models(tmp_path_factory.mktemp("tiny hub"))

import pytest


@pytest.fixture(autouse=True)
def as_if_no_launcher_had_run(monkeypatch):
    """llm-foundry leaves this behind, and a Trainer would then wrap its model in DDP."""
    monkeypatch.delenv("LOCAL_RANK", raising=False)

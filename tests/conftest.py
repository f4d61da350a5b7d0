import atexit
import gc
import os

os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0",  # datasets would report every load to a remote counter.
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

import multiprocessing.forkserver  # noqa: E402

import hypothesis  # noqa: E402
import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support.runs", "tests.support.trainers")

from tests.support.marks import thin_out  # noqa: E402
from tests.support.ranks import Ranks, silence_stderr  # noqa: E402
from tests.support.tiny import HAS_COMPOSER  # noqa: E402

collect_ignore = [] if HAS_COMPOSER else ["hosts/composer"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_sessionstart(session):
    # The ranks' server imports the stack on another core, while this process does the same.
    if not session.config.pluginmanager.has_plugin("dsession"):  # That one only directs workers.
        stderr = silence_stderr()  # The server would print what those imports warn of.
        multiprocessing.forkserver.ensure_running()
        os.dup2(stderr, 2)


def pytest_unconfigure():
    atexit.register(silence_stderr)  # Triton lists its own leaks as the interpreter ends.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    thin_out(items)


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage would walk all that has been imported.


@pytest.fixture(scope="session")
def tiny_hub(tmp_path_factory):
    from tests.support.commands import save_tiny_models

    return save_tiny_models(tmp_path_factory.mktemp("tiny hub"))


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks():
    with Ranks(4) as ranks:
        yield ranks


@pytest.fixture(params=[1, 2], ids=["one_process", "two_ranks"])
def on_ranks(request):
    """Call a function on every rank of a world of one or two, and return their results."""
    if request.param == 1:
        return lambda function, *args, **kwargs: [function(*args, **kwargs)]
    return request.getfixturevalue("two_ranks").run


@pytest.fixture
def alone_and_on_two_ranks(two_ranks):
    """The two cuts that differ most: rows by threes in one process, and one by one on two ranks."""

    def run(function, *args, **kwargs):
        alone = function(*args, microbatch_size=3, **kwargs)
        return [alone, *two_ranks.run(function, *args, microbatch_size=1, **kwargs)]

    return run

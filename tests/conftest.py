import os
import signal

import pytest

from tests.support import controllers, leaving_nothing

# Tests share the cores. OpenMP's threads would spin for whole time slices as they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Markers whose tests have a make target of their own.
TARGETS = ("thorough", "long", "slurm", "kubernetes", "skypilot")


def pytest_configure():
    """Give the tests' processes the usual signals, even if pytest was started by `nohup` or a shell's `&`.

    A new program inherits an ignored signal, but starts with the default in place of a handler.
    """
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(signum) == signal.SIG_IGN:
            signal.signal(signum, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"skip the tests marked {', '.join(TARGETS)}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    sampled = set()
    for item in (item for item in items if item.get_closest_marker("sampled")):
        if item.function in sampled:
            item.add_marker(pytest.mark.thorough)
        sampled.add(item.function)
    for item in items if config.getoption("quick") else ():
        for target in filter(item.get_closest_marker, TARGETS):
            item.add_marker(pytest.mark.skip(f"`make test-{target}` runs this"))


@pytest.fixture
def no_leftovers():
    with leaving_nothing():
        yield


@pytest.fixture
def otptorch(tmp_path):
    with controllers(tmp_path) as start:
        yield start

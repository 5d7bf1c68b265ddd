import secrets

import pytest

from tests.support import MARK, OTPTORCH, Controller, marked_processes, wait_for


@pytest.fixture
def no_leftovers(monkeypatch):
    """Fails the test if a process that it started, however indirectly, outlives it."""
    monkeypatch.setenv(MARK, secrets.token_hex(8))
    yield
    try:
        wait_for(lambda: not marked_processes(), timeout=10)
    finally:
        for process in marked_processes():
            print("left behind:", process.pid, process.name())
            process.kill()


@pytest.fixture
def otptorch(tmp_path, no_leftovers):
    """Starts `otptorch COMMAND --run-dir run ...` in a scratch folder."""
    started = []

    def start(command, *words, env=None):
        started.append(Controller([OTPTORCH, command, "--run-dir", "run", *words], tmp_path, env))
        return started[-1]

    yield start
    for controller in started:
        print(controller.console[-20_000:])
        controller.process.kill()
        controller.process.wait()

"""A real training job, while the machinery under it is paused or killed."""

import os
import signal
import time

import psutil
import pytest

from otptorch.cluster import Local
from otptorch.training import Timeouts
from tests.support import controllers
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long

# Both the lease of each agent and the time without progress after which a rank counts as hung.
TIMEOUT = 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with controllers(tmp_path_factory.mktemp("job")) as start:
        run = start(loop_job(replicas=2, on=Local(lease=TIMEOUT), timeouts=Timeouts(hang=TIMEOUT)))
        train_on(run)
        yield run
        finish(run)


def train_on(run):
    """Wait until both replicas have committed ten more steps than the journal has now."""
    step = max((event.step for event in run.events("step_committed")), default=0)
    for replica in (0, 1):
        run.wait_for("step_committed", replica=replica, where=lambda event: event.step > step + 10)


@pytest.mark.thorough
def test_ctrl_z_for_longer_than_every_timeout_restarts_nothing(run):
    ranks, incidents = [run.pid(0), run.pid(1)], run.events("incident")
    os.killpg(run.process.pid, signal.SIGSTOP)  # The whole process group, as a terminal does.
    try:
        time.sleep(2 * TIMEOUT)  # The length of the pause.
    finally:
        os.killpg(run.process.pid, signal.SIGCONT)
    # Steps from before the pause may reach the journal only now, and a wrong verdict takes a moment to come.
    watch_until = time.monotonic() + TIMEOUT
    while time.monotonic() < watch_until:
        train_on(run)
    assert [run.pid(0), run.pid(1)] == ranks and run.events("incident") == incidents


def test_the_death_of_the_fork_servers_above_a_rank_costs_only_its_replica(run):
    survivor, incidents = run.pid(0), len(run.events("incident"))
    branch = psutil.Process(run.pid(1)).parent()
    shared = branch.parent()
    assert psutil.Process(survivor).parent().parent() == shared
    shared.kill()
    branch.kill()
    run.wait_for("heal_finished", replica=1, attempt=2)
    train_on(run)
    assert run.pid(0) == survivor
    assert [event.culprit.replica for event in run.events("incident")[incidents:]] == [1]

"""New hosts on escalation, with real agents under a stand-in scheduler."""

import os
import signal

from tests.cluster.standin import StandIn
from tests.training.loops import finish, loop_job


def test_a_lost_host_is_replaced_by_another(otptorch):
    run = otptorch(loop_job(replicas=2, on=StandIn()))
    run.wait_for("step_committed", replica=1)
    first = run.wait_for("allocation_granted", replica=1)
    os.kill(first.agents[0], signal.SIGKILL)
    second = run.wait_for("allocation_granted", replica=1, after=first)
    assert second.hosts != first.hosts
    run.wait_for("heal_finished", replica=1, after=second)
    print(finish(run))

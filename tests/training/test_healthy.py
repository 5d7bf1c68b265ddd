"""The heartbeat timeout is 60 ms, and no healthy replica is dropped for being late."""

import itertools
import os
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support import marked_processes
from tests.training import probes
from tests.training.loops import finish, loop_job


@pytest.mark.thorough
def test_neither_crowded_cpus_nor_a_long_step_that_holds_the_gil_drop_a_replica(otptorch):
    def during(replica):
        if (replica.index, replica.steps_done) == (1, 10):
            count, seconds = 1 << 20, 0.0
            while seconds < 1.5:
                count, start = count * 2, time.monotonic()
                sum(itertools.repeat(0, count))  # One call, which never lets go of the GIL.
                seconds = time.monotonic() - start

    run = otptorch(loop_job({"during": during}))
    run.wait_for("step_committed", replica=1, step=12)
    cpu = {min(os.sched_getaffinity(0))}
    with ExitStack() as stack:
        for _ in range(16):
            hog = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(hog.kill)
            os.sched_setaffinity(hog.pid, cpu)
        for process in marked_processes():  # The controller, the agents and the Lighthouse too.
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cpu)
        run.wait_for("step_committed", replica=1, step=run.events("step_committed")[-1].step + 25)
    finish(run)

    assert run.events("incident") == run.events("heal_finished") == []
    assert run.memberships() == [[0, 1, 2]]
    assert set(probes.assert_synced_is_bit_equal(run.folder, inner=True).values()) == {3}


@pytest.mark.long
def test_one_replica_that_breaks_out_of_its_loop_ends_them_all_at_that_step(otptorch):
    run = otptorch(loop_job({"has_enough": lambda replica: (replica.index, replica.steps_done) == (1, 4)}))
    run.wait()

    ended = probes.notes(run.folder, "ended")
    assert [each["step"] for each in ended] == [4, 4, 4] and len({each["weights"] for each in ended}) == 1
    assert probes.assert_synced_is_bit_equal(run.folder, inner=True) == {1: 3, 2: 3, 3: 3, 4: 3}

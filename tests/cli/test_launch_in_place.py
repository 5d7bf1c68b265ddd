"""An unchanged script's state is received into its own tensors, and half of it is never used."""

import os
import signal
from datetime import datetime
from pathlib import Path

import pytest

from tests.training.loops import finish

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("scripts") / "large.py"


def lines(run, name):
    return [line.split() for line in (run.folder / name).read_text().splitlines()]


def assert_only_whole_states_were_committed(run):
    assert all(len(set(numbers)) == 1 for _, *numbers in lines(run, "commits"))
    assert not (run.folder / "saw a mixture").exists()


@pytest.mark.thorough
def test_a_heal_lands_in_place_unless_the_script_would_spoil_it_and_is_timed_by_phase(otptorch):
    run = otptorch("launch", "--replicas", 2, "--hang-timeout", 2, SCRIPT)
    run.wait_for("step_committed", replica=1, step=3)
    (run.folder / "abandon a step after 1 restarts").touch()  # The one in which its heal is to be loaded.
    fault = run.inject("hang", replica=1)
    heal = run.wait_for("heal_finished")
    run.wait_for("step_committed", replica=1, attempt=2)
    assert heal.transport == "local" and ["1", str(heal.step), "True"] in lines(run, "loads")
    took = datetime.fromisoformat(heal.timestamp) - datetime.fromisoformat(fault.timestamp)
    assert heal.phases["detect"] > 1.5 and min(heal.phases.values()) > 0
    assert sum(heal.phases.values()) == pytest.approx(took.total_seconds(), abs=0.2)

    (run.folder / "clear before loading").touch()
    os.kill(run.pid(1), signal.SIGKILL)
    run.wait_for("step_committed", replica=1, attempt=3)
    finish(run)
    assert [is_in_place for *_, is_in_place in lines(run, "loads")[-2:]] == ["True", "False"]
    assert_only_whole_states_were_committed(run)


@pytest.mark.thorough
@pytest.mark.parametrize(("is_saved", "transport"), [(True, "our"), (False, "our"), (True, "own")])
def test_when_the_only_donor_dies_mid_transfer_the_half_healed_replica_never_trains(
    otptorch, is_saved, transport
):
    (otptorch.folder / f"{transport} transport").touch()
    run = otptorch("launch", "--replicas", 2, SCRIPT)
    run.wait_for("step_committed", replica=1, step=6)
    for name in ["die donating", *["saved"] * is_saved]:
        (run.folder / name).touch()
    os.kill(run.pid(1), signal.SIGKILL)
    if is_saved:
        restored = run.wait_for("checkpoint_restored", step=3)
        for replica in range(2):
            run.wait_for("step_committed", replica=replica, after=restored)
        finish(run)
    else:
        assert "training state is lost" in run.wait(1)
        assert run.events("step_committed", attempt=2) == []
    assert [event.culprit.replica for event in run.events("incident")][:2] == [1, 0]
    assert_only_whole_states_were_committed(run)

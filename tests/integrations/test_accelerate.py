"""Accelerate in a job, beside the same script under plain Python."""

import pytest

from tests.integrations import support
from tests.integrations.support import assert_healed, assert_refused, assert_same_model, notes

pytestmark = pytest.mark.long

SCRIPT = "with_accelerate.py"


def launch(otptorch, *flags, **options):
    return support.launch(otptorch, SCRIPT, *flags, **options)


def plainly(otptorch, **options):
    return support.run_plainly(otptorch.folder, SCRIPT, **options)


def assert_same_ends(run, plain):
    """A replacement's own variables have come to the same values too."""
    expected, *_ = notes(plain, "ends")
    for end in notes(run.folder, "ends"):
        assert end | {"replica": 0} == pytest.approx(expected, rel=1e-4)
    assert [each["replica"] for each in notes(run.folder, "main")] == [0]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "out/checkpoints").iterdir())


def test_through_kills_it_ends_with_the_plain_runs_model_counts_and_checkpoints(otptorch):
    options = {"patience": 4, "epochs": 20, "triggers_at": 2}
    run = launch(otptorch, kills=[[0, 7], [1, 16]], **options)
    run.wait()
    plain = plainly(otptorch, **options)

    assert_same_model(run, plain)
    assert_healed(run, 0, 1)
    assert_same_ends(run, plain)
    assert 5 <= notes(plain, "ends")[0]["epoch"] < 19
    assert checkpoints(run.folder) == checkpoints(plain)
    logs, expected = notes(run.folder, "logs"), notes(plain, "logs")
    assert [each["step"] for each in logs] == [each["step"] for each in expected]
    assert [each["lr"] for each in logs] == pytest.approx([each["lr"] for each in expected])
    assert logs[6]["replica"] == 1 and logs[-1]["replica"] == 0


@pytest.mark.thorough
def test_a_loop_that_knows_nothing_of_accumulation_ends_with_the_plain_runs_model(otptorch):
    run = launch(otptorch, accumulates=1, kills=[[0, 5]])
    run.wait()
    plain = plainly(otptorch, accumulates=1)
    assert_same_model(run, plain)
    assert_same_ends(run, plain)
    assert run.events("step_committed")[-1].step == 28


@pytest.mark.thorough
def test_a_stream_and_a_death_after_training(otptorch):
    run = launch(otptorch, streams=True, kills=[[1, 10]], dies_after=True)
    run.wait()
    plain = plainly(otptorch, streams=True)
    assert_same_model(run, plain)
    assert_same_ends(run, plain)


@pytest.mark.thorough
def test_it_resumes_in_the_middle_of_an_epoch_from_save_state(otptorch):
    launch(otptorch, seedable=True, epochs=2).wait()
    resume = {"resumes": "out/checkpoints/checkpoint_0", "resumes_at": [1, 2, 5]}
    run = launch(otptorch, seedable=True, kills=[[0, 14]], **resume)
    run.wait()
    assert_same_model(run, plainly(otptorch, seedable=True))
    assert run.events("step_committed")[-1].step == 32


@pytest.mark.thorough
def test_ddp_within_a_replica_is_as_twice_as_many_ranks(otptorch):
    options = {"batch": 2, "samples": 56}
    run = launch(otptorch, "--nproc-per-node", 2, kills=[[0, 6]], **options)
    run.wait()
    assert_same_model(run, plainly(otptorch, ranks=4, **options))
    assert_healed(run, 0)


@pytest.mark.thorough
def test_diloco(otptorch):
    run = launch(otptorch, "--sync", "diloco", "--sync-every", 3, kills=[[0, 5]])
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    assert {end["step"] for end in notes(run.folder, "ends")} == {32}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"arguments": {"deepspeed_plugin": "any"}}, "DeepSpeed averages and steps by itself"),
        ({"accumulates": 1, "skips_steps": True}, "To accumulate, use gradient_accumulation_steps"),
    ],
    ids=["deepspeed", "own accumulation"],
)
def test_what_cannot_work_is_refused(otptorch, options, words):
    assert_refused(launch(otptorch, **options), words)

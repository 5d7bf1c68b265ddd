"""Accelerate in a job, beside the same script under plain Python."""

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations import support
from tests.integrations.support import assert_healed, assert_same_model, notes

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
    # Each held-out batch was computed once in all, and the replacements had replayed before they joined.
    assert len(notes(run.folder, "shared")) == len(notes(plain, "shared"))
    first, second = (each["replayed"] for each in notes(run.folder, "joins")[2:])
    assert first >= 3 and second >= 11


@pytest.mark.thorough
def test_what_a_loop_does_in_its_extra_turns_is_taken_back(otptorch):
    options = {"steps_each_turn": True, "wrapped": True}
    run = launch(otptorch, kills=[[0, 5]], **options)
    run.wait()
    plain = plainly(otptorch, **options)
    assert_same_model(run, plain)
    assert_same_ends(run, plain)
    assert run.events("step_committed")[-1].step == 28


@pytest.mark.thorough
def test_a_loop_that_counts_its_turns_has_one_for_each_step_through_kills(otptorch):
    run = launch(otptorch, steps_each_turn=True, kills=[[0, 6], [1, 16]], is_awaited=True)
    run.wait()
    plain = plainly(otptorch, steps_each_turn=True)
    assert_same_model(run, plain)
    assert_healed(run, 0, 1)
    assert {each.name for each in run.folder.glob("turn *")} == {each.name for each in plain.glob("turn *")}
    for saved in plain.glob("turn */model.safetensors"):
        torch.testing.assert_close(load_file(run.folder / saved.relative_to(plain)), load_file(saved))


@pytest.mark.thorough
def test_what_only_a_main_process_with_a_set_up_does_is_not_left_out_while_it_is_away(otptorch):
    run = launch(otptorch, guards=True, kills=[[0, 7]], is_awaited=True)
    run.wait()
    plain = plainly(otptorch, guards=True)
    assert_same_model(run, plain)
    by_epoch = {each["epoch"]: each for each in notes(run.folder, "guarded")}
    assert list(by_epoch.values()) == [pytest.approx(each, rel=1e-4) for each in notes(plain, "guarded")]


@pytest.mark.thorough
def test_weighed_losses_give_the_mean_over_a_steps_tokens_with_and_without_replicas(
    otptorch, tmp_path_factory
):
    run = launch(otptorch, masks=True, weighs=True, kills=[[0, 6]])
    run.wait()
    in_one_batch = plainly(otptorch, masks=True, batch=16, accumulates=1)
    assert_same_model(run, in_one_batch)
    alone = support.run_plainly(tmp_path_factory.mktemp("alone"), SCRIPT, masks=True, weighs=True)
    torch.testing.assert_close(support.weights(alone), support.weights(in_one_batch))


@pytest.mark.thorough
@pytest.mark.parametrize("weighs", [False, True])
def test_float16_through_a_stand_in(otptorch, weighs):
    options = {"fp16": True, "masks": weighs, "weighs": weighs}
    run = launch(otptorch, kills=[[0, 14]], **options)
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    # The schedule stands still in a step that overflows, and in no other.
    skipped = {each.step for each in run.events("step_skipped")}
    rates = [0.2, *(each["lr"] for each in notes(run.folder, "logs"))]
    assert {step for step in range(1, 33) if rates[step] == rates[step - 1]} == skipped
    assert 2 <= len(skipped) <= 10
    best = notes(plainly(otptorch, **options), "ends")[0]["best"]
    assert notes(run.folder, "ends")[0]["best"] == pytest.approx(best, rel=0.3)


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
@pytest.mark.parametrize("within", [{}, {"fsdp": 2}], ids=["ddp", "fsdp2 through a stand-in"])
def test_several_ranks_in_a_replica_are_as_a_larger_batch(otptorch, within):
    options = {"samples": 56, "masks": True, "weighs": True, "seedable": True}
    run = launch(otptorch, "--nproc-per-node", 2, batch=2, kills=[[0, 6]], **options, **within)
    run.wait()
    plain = plainly(otptorch, **options)
    assert_same_model(run, plain)
    assert notes(run.folder, "ends")[0]["best"] == pytest.approx(notes(plain, "ends")[0]["best"], rel=1e-4)
    assert checkpoints(run.folder) == checkpoints(plain)
    assert_healed(run, 0)


@pytest.mark.thorough
def test_diloco(otptorch):
    run = launch(otptorch, "--sync", "diloco", "--sync-every", 3, kills=[[0, 5]])
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    assert {end["step"] for end in notes(run.folder, "ends")} == {32}

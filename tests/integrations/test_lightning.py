"""Lightning in a job, beside the same script under plain Python with Lightning's default strategy."""

import csv
from pathlib import Path

import pytest
import torch

from tests.integrations import support
from tests.integrations.support import assert_healed, assert_same_model, notes

pytestmark = pytest.mark.long

SCRIPT = "with_lightning.py"


def launch(otptorch, *flags, **options):
    return support.launch(otptorch, SCRIPT, *flags, **options)


def plainly(otptorch, **options):
    return support.run_plainly(otptorch.folder, SCRIPT, **{"is_stock": True} | options)


def logged(folder, name):
    (version,) = (folder / "out/lightning_logs").iterdir()
    with (version / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("out/lightning_logs/version_0/checkpoints/*"))


def assert_same_ends(run, plain):
    expected, *_ = notes(plain, "ends")
    for end in notes(run.folder, "ends"):
        assert (end["step"], end["epoch"]) == (expected["step"], expected["epoch"])
        assert Path(end["best"]).name == Path(expected["best"]).name
        assert end["held_out"] == pytest.approx(expected["held_out"], rel=1e-3)


def test_through_kills_it_ends_with_the_plain_runs_model_logs_and_checkpoints(otptorch):
    options = {"shares": True, "stops": [10.0, 5], "arguments": {"max_epochs": 9}}
    run = launch(otptorch, kills=[[0, 3], [1, 13]], **options)
    run.wait()
    plain = plainly(otptorch, **options)

    assert_same_model(run, plain)
    assert_healed(run, 0, 1)
    assert_same_ends(run, plain)
    assert notes(plain, "ends")[0]["step"] == 24  # It has stopped early.
    assert checkpoints(run.folder) == checkpoints(plain)
    assert [step for step, _ in logged(run.folder, "loss")] == list(range(24))
    for name in ("held_out", "batch_error", "error", "squared"):
        assert dict(logged(run.folder, name)) == pytest.approx(dict(logged(plain, name)), rel=1e-4)
    assert len(notes(run.folder, "validated")) == len(notes(plain, "validated"))
    ends_of_steps = [each for each in notes(run.folder, "logs") if each["batch"] in (1, 3, 5, 6)]
    assert [each["step"] for each in ends_of_steps] == list(range(1, 25))
    assert ends_of_steps[2]["replica"] == 1 and ends_of_steps[-1]["replica"] == 0


@pytest.mark.thorough
def test_under_plain_python_the_strategy_changes_nothing(otptorch, tmp_path_factory):
    ours = support.run_plainly(tmp_path_factory.mktemp("ours"), SCRIPT)
    stock = support.weights(plainly(otptorch))
    assert all(each.equal(stock[name]) for name, each in support.weights(ours).items())


@pytest.mark.thorough
def test_a_stream_an_average_of_the_weights_and_a_death_after_training(otptorch):
    options = {"streams": True, "averages": True, "tqdm": True, "schedule": 30}
    run = launch(otptorch, kills=[[0, 6]], dies_after=True, **options)
    run.wait()
    plain = plainly(otptorch, **options)
    assert_same_model(run, plain)
    assert_same_ends(run, plain)


@pytest.mark.thorough
def test_a_spare_replica_workers_and_validation_in_the_middle_of_a_step(otptorch):
    options = {
        "workers": 1,
        "arguments": {"max_epochs": 12, "val_check_interval": 3, "limit_train_batches": 6},
    }
    run = launch(otptorch, **options)
    run.wait_for("step_committed", step=2)
    assert run.command("scale", 5).returncode == 0
    run.wait()
    assert run.events("step_committed", replica=4)
    support.assert_replicas_are_equal(run, 5)
    assert_same_model(run, plainly(otptorch, **options), tolerance=2e-4)


@pytest.mark.thorough
def test_a_scaler_skips_the_steps_that_overflow_on_all_replicas(otptorch):
    run = launch(otptorch, scales=True, kills=[[1, 12]])
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 1)
    assert 2 <= len({event.step for event in run.events("step_skipped")}) <= 10
    losses = [loss for _, loss in logged(run.folder, "held_out")]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.thorough
def test_it_resumes_from_plain_lightnings_checkpoint(otptorch):
    options = {"streams": True, "schedule": 30, "keeps": -1}
    plain = plainly(otptorch, **options)
    (checkpoint,) = plain.glob("out/*/*/checkpoints/epoch=1-*")
    run = launch(otptorch, resumes=str(checkpoint), kills=[[0, 14]], **options)
    run.wait()
    assert run.events("step_committed")[0].step == 9
    assert_same_model(
        run, support.run_plainly(plain, SCRIPT, is_stock=True, resumes=str(checkpoint), **options)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_several_ranks_in_a_replica(otptorch, fsdp):
    options = {"samples": 56, "arguments": {"devices": 2, "gradient_clip_val": None}, "fsdp": fsdp}
    run = launch(otptorch, "--nproc-per-node", 2, shares=True, batch=2, kills=[[0, 6]], **options)
    run.wait()
    assert_same_model(run, plainly(otptorch, ranks=2, batch=4, is_stock=False, **options))
    assert_healed(run, 0)


@pytest.mark.thorough
def test_local_sgd(otptorch):
    run = launch(otptorch, "--sync", "local-sgd", "--sync-every", 3, kills=[[0, 5]])
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    assert {end["step"] for end in notes(run.folder, "ends")} == {24}
    losses = [loss for _, loss in logged(run.folder, "held_out")]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.thorough
def test_weighed_losses_give_the_mean_over_a_steps_tokens_with_and_without_replicas(
    otptorch, tmp_path_factory
):
    run = launch(otptorch, masks=True, weighs=True, kills=[[0, 6]])
    run.wait()
    in_one_batch = plainly(otptorch, masks=True, batch=16, arguments={"accumulate_grad_batches": 1})
    assert_same_model(run, in_one_batch)
    alone = support.run_plainly(tmp_path_factory.mktemp("alone"), SCRIPT, masks=True, weighs=True)
    torch.testing.assert_close(support.weights(alone), support.weights(in_one_batch))


@pytest.mark.thorough
def test_what_only_a_first_process_with_a_set_up_does_is_not_left_out_while_it_is_away(otptorch):
    run = launch(otptorch, guards=True, kills=[[0, 7]], is_awaited=True)
    run.wait()
    assert_healed(run, 0)
    assert notes(run.folder, "guarded") == [{"replica": 0, "epoch": epoch} for epoch in range(6)]


MANUAL = "with_manual_lightning.py"


@pytest.mark.thorough
@pytest.mark.parametrize("dies_between", [True, False], ids=["between updates", "before them"])
def test_manual_optimization_ends_with_the_plain_runs_model_through_kills(otptorch, dies_between):
    run = support.launch(
        otptorch, MANUAL, kills=[[0, 4], [1, 15]], is_awaited=True, dies_between=dies_between
    )
    run.wait()
    plain = support.run_plainly(otptorch.folder, MANUAL, is_stock=True)
    assert_same_model(run, plain)
    assert_healed(run, 0, 1)
    assert [each | {"replica": 0} for each in notes(run.folder, "ends")] == notes(plain, "ends") * 2


@pytest.mark.thorough
def test_manual_optimization_with_ddp_in_a_replica(otptorch):
    options = {"samples": 56, "arguments": {"devices": 2}}
    flags = "--nproc-per-node", 2
    run = support.launch(otptorch, MANUAL, *flags, batch=2, kills=[[1, 9]], is_awaited=True, **options)
    run.wait()
    assert_same_model(run, support.run_plainly(otptorch.folder, MANUAL, ranks=2, batch=4, **options))

"""Hugging Face's Trainer in a job, beside the same script under plain Python."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations import support
from tests.integrations.support import assert_healed, assert_same_model, notes

pytestmark = pytest.mark.long

SCRIPT = "with_trainer.py"
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def launch(otptorch, *flags, **options):
    return support.launch(otptorch, SCRIPT, *flags, **options)


def plainly(otptorch, **options):
    return support.run_plainly(otptorch.folder, SCRIPT, **options)


def history(folder, name):
    state = json.loads((folder / "out/trainer_state.json").read_text())
    return {entry["step"]: entry[name] for entry in state["log_history"] if name in entry}


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_through_kills_it_ends_with_the_plain_runs_model_logs_and_folder(otptorch):
    options = {"arguments": {"save_total_limit": 2}}
    run = launch(otptorch, kills=[[0, 3], [1, 13]], **options)
    run.wait()
    plain = plainly(otptorch, **options)

    assert_same_model(run, plain)
    assert_healed(run, 0, 1)
    for name in ("loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos"):
        assert history(run.folder, name) == pytest.approx(history(plain, name), rel=1e-4)
    assert history(run.folder, "eval_loss") == pytest.approx(history(plain, "eval_loss"), rel=1e-4)
    assert listing(run.folder / "out") == listing(plain / "out")
    assert load_file(run.folder / "final/model.safetensors").keys() == support.weights(plain).keys()
    logs = [each for each in notes(run.folder, "logs") if "loss" in each]
    assert [each["step"] for each in logs] == list(range(2, 25, 2))
    assert [each["replica"] for each in logs[:2]] == [0, 1] and logs[-1]["replica"] == 0


@pytest.mark.thorough
def test_early_stopping_and_the_best_model_survive_deaths_in_a_save_and_after_training(otptorch):
    arguments = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 20}
    options = {"classifies": True, "stops": [4, 1.0], "arguments": arguments | {"save_total_limit": 1}}
    run = launch(otptorch, kills=[[0, 7]], dies_saving=15, dies_after=True, **options)
    run.wait()
    plain = plainly(otptorch, **options)
    assert_same_model(run, plain)
    assert history(run.folder, "eval_accuracy") == history(plain, "eval_accuracy")
    assert max(history(plain, "loss")) == 24
    assert listing(run.folder / "out") == listing(plain / "out")
    assert len(run.events("incident")) == 3


@pytest.mark.thorough
def test_lora_on_a_stream_with_tensorboard(otptorch):
    options = {"lora": True, "streams": True, "arguments": {"max_steps": 18, "report_to": "tensorboard"}}
    run = launch(otptorch, kills=[[0, 6]], samples=48, **options)
    run.wait()
    assert_same_model(run, plainly(otptorch, samples=48, **options))
    assert_healed(run, 0)
    assert (run.folder / "final/adapter_model.safetensors").exists()
    (board,) = (run.folder / "out/runs").iterdir()
    assert len(list(board.iterdir())) >= 2


@pytest.mark.thorough
def test_it_resumes_in_the_middle_of_an_epoch_from_the_plain_trainers_checkpoint(otptorch):
    plain = plainly(otptorch)
    shutil.copytree(plain / "out/checkpoint-10", otptorch.folder / "out/checkpoint-10")
    run = launch(otptorch, resumes=True, kills=[[1, 17]])
    run.wait()
    assert_same_model(run, plain)
    assert run.events("step_committed")[0].step == 11


@pytest.mark.thorough
@pytest.mark.parametrize("within", [{}, FSDP2], ids=["ddp", "fsdp2 through a stand-in"])
def test_several_ranks_in_a_replica_are_as_a_larger_batch(otptorch, within):
    sizes = {"samples": 56, "held_out": 24}  # Ranks fill a last batch up, and replicas do not.
    arguments = within | {"per_device_eval_batch_size": 4}
    run = launch(otptorch, "--nproc-per-node", 2, batch=2, kills=[[0, 6]], arguments=arguments, **sizes)
    run.wait()
    plain = plainly(otptorch, **sizes)
    assert_same_model(run, plain)
    assert_healed(run, 0)
    for name in ("loss", "grad_norm", "num_input_tokens_seen", "eval_loss"):
        assert history(run.folder, name) == pytest.approx(history(plain, name), rel=1e-4)
    torch.testing.assert_close(load_file(run.folder / "final/model.safetensors"), support.weights(run.folder))


@pytest.mark.thorough
def test_float16_through_a_stand_in(otptorch):
    run = launch(otptorch, fp16=True, kills=[[0, 14]], arguments={"logging_steps": 1})
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    # The schedule stands still in a step that overflows, and in no other.
    skipped, rates = {each.step for each in run.events("step_skipped")}, history(run.folder, "learning_rate")
    assert {step for step in range(1, 24) if rates[step] == rates[step + 1]} == skipped - {24}
    assert 1 <= len(skipped) <= 10
    expected = history(plainly(otptorch, fp16=True), "eval_loss")
    assert history(run.folder, "eval_loss") == pytest.approx(expected, rel=0.02)


@pytest.mark.thorough
def test_after_a_stop_the_same_command_resumes_from_the_jobs_own_checkpoint(otptorch):
    flags, options = ["--checkpoints", "saves", "--sync", "exact"], {"arguments": {"num_train_epochs": 40}}
    run = launch(otptorch, *flags, **options)
    run.wait_for("step_committed", step=6)
    run.command("stop")
    run.wait()
    assert not (run.folder / "final").exists()
    run = launch(otptorch, *flags, **options)
    run.wait()
    assert 6 <= run.events("checkpoint_restored")[0].step < 160
    assert_same_model(run, plainly(otptorch, **options), tolerance=1e-3)
    assert "with 2 ranks in all replicas" in " ".join(launch(otptorch, *flags, replicas=1).wait(1).split())


@pytest.mark.thorough
def test_under_diloco_the_last_checkpoint_has_the_synced_weights(otptorch):
    run = launch(otptorch, "--sync", "diloco", "--sync-every", 3, kills=[[0, 5]])
    run.wait()
    support.assert_replicas_are_equal(run)
    assert_healed(run, 0)
    saved = load_file(run.folder / "out/checkpoint-24/model.safetensors")
    assert all(saved[name].equal(each) for name, each in support.weights(run.folder).items())

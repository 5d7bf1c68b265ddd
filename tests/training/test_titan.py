"""The real TorchTitan trainer, of whichever release is installed, under the real Lighthouse."""

import copy
import os
import signal
from functools import partial

import pytest

from otptorch.training import Checkpoints, DiLoCo, EveryStep, Faults, LocalSGD, Titan, TrainingJob
from otptorch.training.compat import titan_releases
from otptorch.training.demo import small_llama
from tests.training import probes

pytestmark = pytest.mark.long


def is_0_3():
    return titan_releases.installed().version == "0.3"


def model_of(config):
    return config.model_spec.model if is_0_3() else config.model


def shorten(config):
    if is_0_3():
        config.training.seq_len = 16
    else:
        config.training.max_context_length = config.model.max_context_length = 16
        config.training.num_tokens_per_microbatch_per_dp_rank = 32


def probed(config):
    from otptorch.training.loop.data.cursor import Cursor

    probes.watch_state(probes.describe)
    shorten(config)
    model_of(config).layers = model_of(config).layers[:1]
    schedule = config.lr_scheduler if is_0_3() else config.optim.lr_scheduler
    schedule.warmup_steps = config.training.steps  # Every heal falls in the warm-up.
    config.debug.seed = None
    if not is_0_3():
        from torchtitan.components.optim import EMA

        config.optim.ema = EMA.Config(decays=[0.9])
    read = Cursor.read

    def noting_read(self, count):
        batches = read(self, count)
        for batch in batches:
            tensors = batch if is_0_3() else batch.as_input_dict()
            probes.note("read", shard=self._shard.number, count=self.batches, batch=probes.digest(tensors))
        return batches

    Cursor.read = noting_read


def titan_job(folder, *, steps=10_000, adjust=probed, **options):
    workload = small_llama(folder, steps=steps, adjust=adjust)
    return TrainingJob("job", workload, max_restarts=10, preload=["otptorch.training.demo.model"], **options)


@pytest.mark.thorough
@pytest.mark.parametrize("sync", [EveryStep(), LocalSGD(3), DiLoCo(3)], ids=repr)
def test_two_replicas_of_two_fsdp_ranks_heal_again_and_again(otptorch, sync):
    run = otptorch(titan_job(otptorch.folder, replicas=2, procs_per_host=2, sync=sync))
    last = run.wait_for("step_committed", replica=1)
    for replica, rank in [(1, 1), (0, 0)]:
        spared = [run.pid(1 - replica, each) for each in (0, 1)]
        os.kill(run.pid(replica, rank), signal.SIGKILL)
        heal = run.wait_for("heal_finished", replica=replica, after=last)
        last = run.wait_for(
            "step_committed", replica=replica, where=lambda e, heal=heal: e.step >= heal.step + 6
        )
        assert [run.pid(1 - replica, each) for each in (0, 1)] == spared
        probes.assert_joiner_has_a_whole_state(run.folder, heal, ranks=2)
    run.command("stop")
    run.wait()

    present = probes.assert_synced_is_bit_equal(run.folder, inner=sync == EveryStep())
    assert present[heal.step // 3 * 3 + 6] == 2
    assert [event.culprit.replica for event in run.events("incident")] == [1, 0]
    # A mean over the ranks, near log(1024) at first, and not a sum over ranks or replicas.
    assert 6 < run.events("step_committed")[0].loss < 8.5
    # Each of the four shards has data of its own, the same whoever reads it, and none of it is passed over.
    batches = {(e["shard"], e["count"], e["batch"]) for e in probes.notes(run.folder, "read")}
    assert len({batch for *_, batch in batches}) == len({each[:2] for each in batches}) == len(batches)
    assert {(shard, count) for shard in range(4) for count in range(1, heal.step)} <= {e[:2] for e in batches}


def small(config):
    shorten(config)
    model_of(config).layers = model_of(config).layers[:1]


@pytest.mark.thorough
def test_its_batch_and_its_data_do_not_depend_on_faults(otptorch):
    def losses(**options):
        run = otptorch(
            titan_job(otptorch.folder, steps=16, adjust=small, sync=EveryStep(exact=True), **options)
        )
        run.wait()
        logged = run.events("numbers_logged", run_id=run.events("run_started")[-1].run_id)
        return {event.step: event.numbers["loss"] for event in logged}, len(run.events("incident"))

    clean, _ = losses(replicas=2)
    assert losses(replicas=2, faults=Faults(0, after_step=2, limit=1)) == (clean, 1) and len(clean) == 16


def adam_steps(state):
    inner = state.stateful["optimizer"].optimizers
    return {"adam": sorted({int(each["step"]) for one in inner for each in one.state.values()})}


def upstream_experiment(demo, **changes):
    """TorchTitan's own fault-tolerant config, made small and pointed at local data."""
    if is_0_3():
        from torchtitan.experiments.torchft.llama3.config_registry import llama3_torchft_debugmodel

        config = llama3_torchft_debugmodel()
        checkpoint = config.checkpoint
        checkpoint.enable = True
    else:
        from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
        from torchtitan_recipes.tests.torchft.llama3 import llama3_torchft_debugmodel

        config = llama3_torchft_debugmodel(seq_len=64)
        checkpoint = config.checkpointer = TorchFTCheckpointManager.Config()
    local = demo()
    for name in ("hf_assets_path", "dump_folder", "dataloader", "training"):
        setattr(config, name, getattr(local, name))
    config.profiler.enable_profiling = False
    model_of(config).layers = model_of(config).layers[:1]
    config.metrics.enable_tensorboard = True
    checkpoint.last_save_model_only = True
    checkpoint.interval = 4
    probes.watch_state(adam_steps)
    return config


@pytest.mark.thorough
def test_a_config_of_the_torchft_experiment_runs_and_keeps_its_checkpoints_and_tensorboard(otptorch):
    demo = small_llama(otptorch.folder, steps=6).config
    run = otptorch(TrainingJob("job", Titan(partial(upstream_experiment, demo)), replicas=2))
    run.wait()
    assert [event.step for event in run.events("checkpoint_saved")] == [4, 6]
    outputs = run.folder / "titan"
    assert (outputs / "checkpoint/step-6/.metadata").exists()  # TorchTitan's own export of the final weights.
    assert (outputs / "checkpoint-otptorch/step-00000006/.metadata").exists()
    assert len(list(outputs.glob("replica-*/tb/events.out.tfevents.*"))) == 2
    # Adam has counted the real steps alone, in the founder and in the replica that copied it.
    counts = {(e["replica"], e["step"], *e["adam"]) for e in probes.notes(run.folder, "synced") if e["step"]}
    assert {(0, 3, 3), (1, 3, 3)} <= counts and all(step == adam for _, step, adam in counts)


@pytest.mark.thorough
def test_a_sharded_job_resumes_from_its_checkpoint_bit_for_bit(otptorch):
    checkpoints = Checkpoints(otptorch.folder / "ckpt", every=4)
    options = {"procs_per_host": 2, "sync": DiLoCo(2), "checkpoints": checkpoints, "snapshots": False}
    run = otptorch(titan_job(otptorch.folder, **options))
    run.wait_for("checkpoint_saved")
    first = run.pid(0)
    os.kill(first, signal.SIGKILL)
    restored = run.wait_for("checkpoint_restored")
    run.wait_for("step_committed", attempt=2)
    run.command("stop")
    run.wait()
    for rank in (0, 1):
        saved, loaded = (
            next(
                e | {"pid": 0}
                for e in probes.notes(run.folder, kind)
                if (e["step"], e["rank"]) == (restored.step, rank)
            )
            for kind in ("given", "taken")
        )
        assert saved == loaded


@pytest.mark.thorough
def test_a_lone_sharded_replica_resumes_from_its_snapshots_and_ends_bit_equal(otptorch):
    def adjust(config):
        probes.watch_state(probes.describe)
        small(config)

    def last_states(after=None, **options):
        options |= {"procs_per_host": 2, "sync": EveryStep(exact=True)}
        run = otptorch(titan_job(otptorch.folder, steps=24, adjust=adjust, **options))
        started = run.wait_for("run_started", after=after)
        for step in (1, 8, 16):
            run.wait_for("step_committed", step=step, after=started)
        run.wait()
        notes = {each["rank"]: each | {"pid": 0} for each in probes.notes(run.folder, "synced")}
        return run, notes

    run, clean = last_states()
    run, troubled = last_states(run.events("run_finished")[0], faults=Faults(0, after_step=5, limit=2))
    assert len(run.events("snapshot_restored")) == 2 and not run.events("checkpoint_restored")
    assert troubled == clean and clean[1]["step"] == 24


def pipelined(config):
    probes.watch_state(probes.describe)
    shorten(config)
    config.parallelism.pipeline_parallel_degree = 2
    config.parallelism.pipeline_parallel_schedule = "1F1B"
    if is_0_3():
        config.validator.enable, config.validator.freq, config.validator.steps = True, 2, 1
        config.validator.dataloader.dataset = "demo"
    else:
        from torchtitan.components.validator import Validator

        config.parallelism.num_pp_microbatches = 2
        config.validator = Validator.Config(freq=2, steps=1, dataloader=copy.copy(config.dataloader))


@pytest.mark.thorough
def test_a_pipeline_heals_stage_by_stage(otptorch):
    faults = Faults(0, after_step=2, limit=1)
    options = {"replicas": 2, "min_replicas": 2, "procs_per_host": 2, "faults": faults}
    run = otptorch(titan_job(otptorch.folder, steps=12, adjust=pipelined, **options))
    run.wait()
    probes.assert_joiner_equals_donor(run.folder, run.events("heal_finished", attempt=2)[0], ranks=2)
    probes.assert_synced_is_bit_equal(run.folder, inner=True)
    assert 6 < run.events("step_committed")[0].loss < 8.5 and len(run.events("incident")) == 1


def spoil_the_second_step(config):
    import torch

    shorten(config)
    config.metrics.log_freq = 1
    calls = []

    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.RMSNorm) and module is (calls or [module])[0]:
            calls.append(module)
            if len(calls) == 2:
                return output * torch.nan
        return output

    torch.nn.modules.module.register_module_forward_hook(spoil)


@pytest.mark.thorough
def test_a_step_that_is_not_finite_is_skipped_and_torchtitan_does_not_stop_at_it(otptorch):
    run = otptorch(titan_job(otptorch.folder, steps=4, adjust=spoil_the_second_step))
    run.wait()
    assert [event.step for event in run.events("step_skipped")] == [2] and not run.events("incident")
    assert 5 < run.events("step_committed")[-1].loss < 8.5

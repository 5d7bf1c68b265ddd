"""Real jobs end with the same model, from the same samples, whatever fails and however many train."""

import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from otptorch.journal import read_runs
from otptorch.training import Checkpoints, DiLoCo, EveryStep, LocalSGD
from otptorch.training.loop.data import order
from tests.support import wait_for
from tests.training.data.loops import (
    SAMPLES,
    Data,
    Loop,
    build,
    differences,
    job,
    result,
    together,
    weight_of,
)

EXACT = EveryStep(exact=True)
KILLS = {0: 2, 1: 5}


def times_trained(state):
    return (-state["marks"]).tolist()


def stream(replica, data):
    def open_shard(shard, shards):
        return DataLoader(Subset(data, range(shard, len(data), shards)), 4, shuffle=True)

    return replica.stream(open_shard)


def plain_pytorch(loop, ranks=1):
    """What one process with no otptorch makes of the same samples."""
    model, data = build(loop), Data(is_wild=False)
    weights = [each for each in model.parameters() if each is not model.marks]
    optimizer = torch.optim.AdamW(weights, 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    batches = DataLoader(data, loop.batch_size, sampler=order.indices(range(10**4), SAMPLES, seed=0))
    batches, losses = iter(batches), []
    for _ in range(loop.steps):
        step = [next(batches) for _ in range(loop.per_step * ranks)]
        loss = sum(model(*each, False)[0] * weight_of(each[0]) for each in step)
        (loss / sum(weight_of(ids) for ids, _ in step)).backward()
        losses.append(loss.item() / sum(weight_of(ids) for ids, _ in step))
        if loop.wrap != "tp":
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    state = model.state_dict() | {"marks": -torch.ones(SAMPLES)}
    return state | {"lr": torch.tensor(scheduler.get_last_lr()[0])}, losses


def test_an_exact_job_ends_bit_equal_through_kills_and_with_any_number_of_replicas(otptorch):
    loop = Loop()
    streamed = replace(loop, source=stream)
    run = otptorch(
        together(
            job("alone", loop, replicas=1, sync=EXACT),
            job("killed", replace(loop, kills=KILLS, workers=1), sync=EXACT),
            job("stream", streamed, replicas=1, sync=EXACT),
            job("killed-stream", replace(streamed, kills=KILLS), sync=EXACT),
        )
    )
    run.wait()
    assert len(run.events("incident")) == 4
    for clean, other in [("alone", "killed"), ("stream", "killed-stream")]:
        assert differences(result(run.folder, clean), result(run.folder, other)) == []
        assert times_trained(result(run.folder, other)) == [1] * SAMPLES


@pytest.mark.long
def test_a_job_with_faults_is_plain_pytorch_at_the_same_batch_and_so_is_what_it_logs(otptorch):
    loop = Loop(is_wild=False, per_step=2, batch_size=12, kills={0: 3})  # The third replica is a hot spare.
    run = otptorch(job("job", loop))
    run.wait()
    expected, losses = plain_pytorch(loop)
    assert differences(result(run.folder, "job"), expected, 1e-5) == []
    logged = {
        (e.step, name): value for e in run.events("numbers_logged") for name, value in e.numbers.items()
    }
    assert [logged[step, "loss"] for step in range(1, 11)] == pytest.approx(losses, rel=1e-5)
    assert [logged[step, "lr"] for step in range(1, 11)] == pytest.approx(
        [0.01 * 0.95**n for n in range(1, 11)]
    )
    assert run.events("step_committed")[-1].loss == pytest.approx(losses[-1], rel=1e-5)

    assert read_runs(run.run_dir)[-1].jobs["job"].samples == SAMPLES
    why = run.command("why").stdout
    assert "240 samples" in why and "What job logged" in why and f"{logged[10, 'loss']:.6g}" in why
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = events.EventAccumulator(str(run.run_dir / "tensorboard/job")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(losses, rel=1e-5)


@pytest.mark.long
def test_ddp_fsdp_and_tensor_parallelism_inside_a_replica_change_nothing(otptorch):
    loop = Loop(is_wild=False, per_step=3, kills={1: 3})
    loops = {wrap: replace(loop, wrap=wrap) for wrap in ("ddp", "fsdp")}
    loops["tp"] = replace(loop, wrap="tp", batch_size=8)
    run = otptorch(together(*(job(name, each, replicas=2, procs_per_host=2) for name, each in loops.items())))
    run.wait()
    for name, each in loops.items():
        expected, _ = plain_pytorch(each, ranks=1 if name == "tp" else 2)
        assert differences(result(run.folder, name), expected, 1e-5) == [], name


@pytest.mark.thorough
@pytest.mark.parametrize(("wrap", "ranks"), [("hidden ddp", 3), ("fsdp", 2), ("tp", 2)])
def test_replicas_of_several_ranks_are_exact_too(otptorch, wrap, ranks):
    loop, options = Loop(wrap=wrap, per_step=3), {"procs_per_host": ranks, "sync": EXACT}
    killed = job("killed", replace(loop, kills=KILLS), replicas=2, **options)
    run = otptorch(together(job("alone", loop, replicas=1, **options), killed))
    run.wait()
    assert differences(result(run.folder, "alone"), result(run.folder, "killed")) == []


def own_loader(replica, data):
    sampler = DistributedSampler(data, replica.count, replica.index)
    return DataLoader(data, 4, sampler=sampler)


def slowly(replica, ids):
    time.sleep(0.02)


@pytest.mark.thorough
def test_a_loop_over_batches_trains_on_each_sample_once_from_any_source(otptorch):
    loop = Loop(steps=None, per_step=None, batch_size=7, kills=KILLS, during=slowly)
    loops = {
        "loader": loop,
        "accumulated": replace(loop, turns=3),
        "stream": replace(loop, source=stream),
        "own": replace(loop, source=own_loader),
    }
    run = otptorch(together(*(job(name, each) for name, each in loops.items())))
    run.wait()
    assert {name: set(times_trained(result(run.folder, name))) for name in loops} == {n: {1} for n in loops}
    assert len(run.events("incident")) == 8 and not any(event.unread for event in run.events("data_ended"))


@pytest.mark.long
@pytest.mark.thorough
def test_in_rounds_a_dead_replicas_samples_are_made_up_for_and_replicas_count_by_their_work(otptorch):
    def in_one_round(replica, data):
        return replica.loader(Subset(data, range(12)), 4)

    dealt = Loop(steps=20, per_step=3, kills={1: 5}, during=slowly)
    jobs = [
        job("dealt", dealt, sync=LocalSGD(4)),
        job("stream", replace(dealt, source=stream), sync=DiLoCo(4, lr=1, momentum=0)),
        job("flat", replace(dealt, steps=None, per_step=None), sync=LocalSGD(4)),
        # Replica 0 has two microbatches in the step, and replica 1 has one.
        job("uneven", Loop(steps=1, per_step=3, source=in_one_round), replicas=2, sync=LocalSGD(4)),
    ]
    run = otptorch(together(*jobs))
    run.wait()
    for name in ("dealt", "stream", "flat"):
        # A mark is the share that its replica had in the average.
        assert min(times_trained(result(run.folder, name))) > 0, name
    jobs = read_runs(run.run_dir)[-1].jobs
    assert jobs["all/dealt"].samples == jobs["all/flat"].samples == SAMPLES
    assert sorted(times_trained(result(run.folder, "uneven")))[-12:] == pytest.approx(
        [1 / 3] * 4 + [2 / 3] * 8
    )


@pytest.mark.long
@pytest.mark.thorough
def test_a_live_job_grows_and_shrinks_and_nobody_restarts(otptorch):
    def during(replica, ids):
        time.sleep(0 if Path("go").exists() else 0.3)

    loop = Loop(steps=150, per_step=-1)
    run = otptorch(
        together(
            job("job", replace(loop, during=during), replicas=2, sync=EXACT),
            job("clean", loop, replicas=2, sync=EXACT),
        )
    )
    last = run.wait_for("step_committed", where=lambda event: event.path.startswith("all/job/"))
    assert "otptorch stop" in run.command("scale", 0).stderr and "--job" in run.command("scale", 3).stderr
    for size in (4, 1, 2):
        assert run.command("scale", size, "--job", "all/job").returncode == 0
        last = run.wait_for("quorum_changed", path="all/job", participants=[*range(size)], after=last)
    wait_for(lambda: len([e for e in run.events("allocation_released") if "/job/" in e.path]) == 3)
    (run.folder / "go").touch()
    run.wait()
    assert differences(result(run.folder, "job"), result(run.folder, "clean")) == []
    assert not run.events("incident") and not run.events("restart_decided")
    assert [event.replicas for event in run.events("job_scaled")] == [4, 1, 2]


@pytest.mark.long
def test_a_checkpoint_resumes_with_other_replicas_ranks_and_wrappers(otptorch):
    loop = Loop(is_wild=False, per_step=2)
    saves = Checkpoints(otptorch.folder / "saves")
    # Each leg has the same batches of 4 in a step, from its ranks and its microbatches together.
    legs = [
        (replace(loop, steps=3, wrap="ddp", per_step=3), 2, 2),
        (replace(loop, steps=6, wrap="fsdp", per_step=2), 1, 3),
        (replace(loop, steps=10, wrap="compiled", per_step=6), 2, 1),
    ]
    for leg, replicas, ranks in legs:
        run = otptorch(job("job", leg, replicas=replicas, procs_per_host=ranks, checkpoints=saves))
        run.wait()
    state = result(run.folder, "job")
    assert differences(state, plain_pytorch(replace(loop, per_step=6))[0], 1e-5) == []
    assert [event.step for event in run.events("checkpoint_restored")] == [3, 6]


@pytest.mark.thorough
def test_a_stream_and_dilocos_outer_state_resume_with_other_ranks(otptorch):
    loop = Loop(is_wild=False, source=stream, wrap="fsdp", per_step=-1)
    options = {"checkpoints": Checkpoints(otptorch.folder / "saves"), "sync": DiLoCo(2)}
    for steps, replicas, ranks in [(4, 2, 3), (10, 1, 2)]:  # There are 6 shards, of 10 batches each.
        otptorch(
            job("job", replace(loop, steps=steps), replicas=replicas, procs_per_host=ranks, **options)
        ).wait()
    marks = times_trained(result(otptorch.folder, "job"))
    # Only the outer momentum moves a mark after its own round, so each round has left a value of its own.
    assert min(marks) > 0 and sorted(Counter(round(mark, 4) for mark in marks).values()) == [48] * 5


def shuffled_files(replica, data):
    def open_shard(shard, shards):
        files = random.sample(range(len(data) // 4), len(data) // 4)
        yield from DataLoader(data, batch_sampler=[range(4 * n, 4 * n + 4) for n in files[shard::shards]])

    return replica.stream(open_shard)


@pytest.mark.thorough
def test_ranks_with_seeds_of_their_own_and_a_last_step_under_no_sync_lose_no_sample(otptorch):
    loops = {
        "seeds": Loop(wrap="ddp", per_step=3, source=shuffled_files, seeds_apart=True),
        "no_sync": Loop(wrap="ddp", steps=None, per_step=None, turns=4),
    }
    run = otptorch(together(*(job(name, each, replicas=1, procs_per_host=2) for name, each in loops.items())))
    run.wait()
    assert {name: set(times_trained(result(run.folder, name))) for name in loops} == {n: {1} for n in loops}

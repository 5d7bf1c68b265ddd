"""What a process does between its set-up and its first step."""

import os
import signal
from pathlib import Path

import pytest

from otptorch.training import TrainingJob
from tests.training import probes
from tests.training.loops import finish


def warmed_up(replica):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    torch.manual_seed(replica.index)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (replica.size,)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4)
    model(batch)
    replica.manage(model, optimizer)
    model(batch).sum().backward()
    model(batch)
    for _ in replica.steps(1):
        is_clean = all(each.grad is None for each in model.parameters())
        (loss := model(batch).sum()).backward()
        probes.note("first", loss=loss.item(), is_clean=is_clean)
        replica.step(loss)


@pytest.mark.thorough
def test_a_warm_up_leaves_neither_gathered_weights_nor_gradients(otptorch):
    run = otptorch(
        TrainingJob("job", warmed_up, replicas=2, min_replicas=2, procs_per_host=2, max_restarts=0)
    )
    run.wait()
    first = probes.notes(run.folder, "first")
    assert len(first) == 4 and {(e["loss"], e["is_clean"]) for e in first} == {(first[0]["loss"], True)}


def reading_a_stream(replica):
    import torch

    class Stream:
        def __iter__(self):
            for number in range(10**9):
                if replica.attempt > 1:
                    probes.note("read", number=number, has_joined=replica.steps_done > 0)
                yield number, replica.index

    model = torch.nn.Linear(1, 1)
    replica.manage(model, torch.optim.SGD(model.parameters(), lr=0))
    for number, _ in replica.batches(Stream()):
        if replica.attempt > 1:
            probes.note("trained", number=number)
        model(torch.ones(1)).backward()
        replica.step()
        if Path("enough").exists():
            break


@pytest.mark.long
@pytest.mark.thorough
def test_a_replacement_reads_up_to_its_place_before_anyone_waits_for_it(otptorch):
    run = otptorch(TrainingJob("job", reading_a_stream, replicas=2))
    run.wait_for("step_committed", replica=1, where=lambda event: event.batches >= 20)
    os.kill(run.pid(1), signal.SIGKILL)
    run.wait_for("step_committed", replica=1, attempt=2)
    finish(run)
    committed = run.events("step_committed", replica=1, attempt=1)[-1].batches
    read, first = probes.notes(run.folder, "read"), probes.notes(run.folder, "trained")[0]["number"]
    assert [e["number"] for e in read] == [*range(len(read))] and abs(first - committed) <= 1
    assert committed - 2 <= sum(not e["has_joined"] for e in read) <= first

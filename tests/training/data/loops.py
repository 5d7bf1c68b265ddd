"""A loop with all that makes sameness hard. Its own state tells which samples it was trained on."""

import os
import random
import signal
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import otptorch as otp
from otptorch.training import TrainingJob

SAMPLES = 240


@dataclass(frozen=True)
class Loop:
    steps: int | None = 10
    # With None, it is a loop over batches. With -1, it leaves `per_step` to the job.
    per_step: int | None = 6
    batch_size: int = 4
    # A function of the replica and the dataset. By default, `replica.loader`.
    source: object = None
    workers: int = 0
    # "ddp", "hidden ddp", "fsdp", "tp" or "compiled".
    wrap: str = ""
    # With this, it has dropout, noise, batch norm, and a parameter that few microbatches use.
    is_wild: bool = True
    # A replica dies, once, when it has computed something in that step.
    kills: dict = field(default_factory=dict)
    # Called with the replica and the indices of each batch.
    during: object = None
    # A loop over batches steps after so many. DDP reduces only in the last.
    turns: int = 1
    # Whether the ranks of a replica have different seeds.
    seeds_apart: bool = False


class Data:
    def __init__(self, is_wild, size=SAMPLES):
        self.is_wild, self.size = is_wild, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        import numpy
        import torch

        noise = self.is_wild * (random.random() + numpy.random.rand() + torch.rand(8)) / 10
        return index, torch.arange(8.0).mul(index + 1).sin() + noise


def build(loop):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 2)
            self.norm = nn.BatchNorm1d(8) if loop.is_wild else nn.Identity()
            self.rare = nn.Parameter(torch.ones(2))
            self.marks = nn.Parameter(torch.zeros(SAMPLES))

        def forward(self, ids, x, is_rare):
            hidden = nn.functional.dropout(self.up(self.norm(x)).tanh(), 0.2 * loop.is_wild)
            out = self.down(hidden) * (self.rare if is_rare else 1)
            return (out - x[:, :2]).square().mean(), self.marks[ids].sum()

    torch.manual_seed(0)
    return Model()


def wrapped(model, loop, ranks):
    """What to call, and what to give `manage`."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    device_type = model.marks.device.type
    if ranks > 1:
        dist.init_process_group("gloo")
    match loop.wrap:
        case "ddp" | "hidden ddp":
            ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            return ddp, ddp if loop.wrap == "ddp" else model
        case "fsdp":
            fully_shard(model, mesh=dist.init_device_mesh(device_type, (ranks,)))
        case "tp":
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(model, dist.init_device_mesh(device_type, (ranks,)), plan)
        case "compiled":
            return model, torch.compile(model)
    return model, model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().to("cpu", copy=True)


def weight_of(ids):
    return 1 + int(ids.sum()) % 5


def train(name, loop, replica):
    import torch

    model = build(loop).to(replica.device)
    network, managed = wrapped(model, loop, replica.size)
    weights = [each for each in model.parameters() if each is not model.marks]
    optimizer = torch.optim.AdamW(
        [{"params": weights}, {"params": [model.marks], "lr": 0}], 1e-2, foreach=False
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    torch.manual_seed(replica.rank * loop.seeds_apart)
    replica.manage(managed, optimizer, scheduler=scheduler)
    data = Data(loop.is_wild)
    if loop.source:
        source = loop.source(replica, data)
    else:
        source = replica.loader(data, loop.batch_size, num_workers=loop.workers)

    def backward(ids, x):
        if loop.during:
            loop.during(replica, ids.tolist())
        x = x.to(replica.device)
        loss, marks = network(ids, x, is_rare=replica.steps_done % 3 == 0 and loop.is_wild)
        if loop.per_step:
            replica.log(loss=loss, size=len(ids))
            (replica.weigh(loss, weight_of(ids)) + marks).backward()
        else:
            (loss + marks).backward()
        struck = Path(f"{name} killed {replica.index}")
        is_due = replica.steps_done >= loop.kills.get(replica.index, 10**9) and not struck.exists()
        if is_due and replica.rank == replica.size - 1:
            struck.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def update():
        if model.marks.grad is not None and loop.wrap != "tp":
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        replica.step()
        scheduler.step()
        optimizer.zero_grad()

    def count(*_):
        """Every step that a sample was in takes 1 from its mark."""
        if model.marks.grad is not None:
            model.marks.data -= (model.marks.grad != 0).float()

    optimizer.register_step_post_hook(count)
    if loop.per_step:
        for step in replica.steps(loop.steps):
            if loop.is_wild and step:  # It must be the same on a replacement.
                optimizer.param_groups[0]["weight_decay"] = random.random()
            for batch in replica.microbatches(source, per_step=loop.per_step if loop.per_step > 0 else None):
                backward(*batch)
            update()
            replica.log(lr=scheduler.get_last_lr()[0])
    else:
        for turn, batch in enumerate(replica.batches(source, steps=loop.steps), 1):
            with network.no_sync() if "ddp" in loop.wrap and turn % loop.turns else nullcontext():
                backward(*batch)
            if turn % loop.turns == 0:
                replica.average_gradients()
                update()
    state = {key: whole(value) for key, value in model.state_dict().items()}
    if (replica.index, replica.rank) == (0, replica.size - 1):
        torch.save(
            state | {"lr": torch.tensor(scheduler.get_last_lr()[0], dtype=torch.float64)}, f"{name}.pt"
        )


def job(name, loop, **options):
    return TrainingJob(name, partial(train, name, loop), **{"replicas": 3, "max_restarts": 20} | options)


def together(*jobs):
    """Jobs in one tree share their imports, which are most of what a small one costs."""
    significant = [replace(each, significant=True) for each in jobs]
    return otp.Supervisor("all", significant, auto_shutdown="all_significant", max_restarts=0)


def result(folder, name):
    import torch

    return torch.load(folder / f"{name}.pt")


def differences(first, second, tolerance=0.0):
    """The names of the tensors that differ."""
    assert first.keys() == second.keys()
    return [key for key in first if (first[key].double() - second[key].double()).abs().max() > tolerance]

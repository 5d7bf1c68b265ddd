"""Ordinary hand-written loops. Each runs in a job, and also alone, where `Alone` stands in for the Replica.

They import torch only when they run.
"""

import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

from otptorch.training import TrainingJob
from tests.training import probes

STEPS, SAMPLES, BATCH, PER_STEP = 12, 200, 2, 4


class Alone:
    """A stand-in for a Replica, which does what plain PyTorch would with all microbatches in one process."""

    index, attempt, size, device = 0, 2, 1, "cpu"

    def __init__(self):
        self._read = self.steps_done = 0

    def manage(self, model, optimizer, scaler=None, **_):
        self._model, self._scaler = model, scaler
        self._optimizers = optimizer if isinstance(optimizer, list) else [optimizer]

    def loader(self, dataset, batch_size, **_):
        return dataset.split(batch_size)

    def steps(self, total):
        return range(total)

    def microbatches(self, batches, per_step):
        yield from batches[self._read : self._read + per_step]
        self._read += per_step
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad /= per_step

    def step(self, loss=None, optimizer=None):
        for each in [optimizer] if optimizer else self._optimizers:
            self._scaler.step(each) if self._scaler else each.step()
        if self._scaler:
            self._scaler.update()

    def mean(self, value):
        return float(value)


def die(replica, name, *, where=True):
    """The first replica to come here is killed, and no other."""
    if where and not isinstance(replica, Alone):
        try:
            Path(f"died {name}").touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)


def inputs(replica):
    import torch

    torch.manual_seed(0)
    return torch.randn(SAMPLES, 4).to(replica.device)


def together(replica):
    """Muon and AdamW step together, behind a GradScaler that one microbatch overflows."""
    import torch

    data = inputs(replica)
    data[5 * BATCH * PER_STEP + 2, 0] = 1e18
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).to(replica.device)
    rest = [each for each in model.parameters() if each is not model[0].weight]
    optimizers = [torch.optim.Muon([model[0].weight], lr=0.01), torch.optim.AdamW(rest, lr=0.01)]
    scaler = torch.amp.GradScaler(data.device.type, growth_interval=4)
    replica.manage(model, optimizers, scaler=scaler)
    loader = replica.loader(data, BATCH, shuffle=False)
    for step in replica.steps(STEPS):
        model.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            scaler.scale(model(x).square().mean()).backward()
        die(replica, "together", where=step == 2)
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        replica.step()
    return model.state_dict() | {"scale": torch.tensor(scaler.get_scale())}


def in_turn(replica):
    """A GAN. A replica dies between the two updates, and its replacement joins there."""
    import torch

    data = inputs(replica)
    critic, maker = torch.nn.Linear(4, 1), torch.nn.Linear(4, 4)
    target = torch.nn.Linear(4, 1).requires_grad_(False)
    model = torch.nn.ModuleDict({"critic": critic, "maker": maker, "target": target}).to(replica.device)
    first, second = optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (critic, maker)]
    schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.9)
    replica.manage(model, optimizers, schedule=schedule)
    loader = replica.loader(data, BATCH, shuffle=False)
    for step in replica.steps(STEPS):
        first.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            (critic(maker(x).detach()) - critic(x)).tanh().mean().backward()
        replica.step(optimizer=first)
        schedule.step()
        target.weight.data.lerp_(critic.weight.data, 0.5)
        die(replica, "in turn", where=step == 3)
        if step % 3:  # With data of its own, or else with none.
            second.zero_grad()
            for x in replica.microbatches(loader, per_step=PER_STEP):
                (-critic(maker(x))).tanh().mean().backward()
        else:
            second.zero_grad()
            critic(maker(torch.ones(4, device=replica.device))).square().sum().backward()
        replica.step(optimizer=second)
    return model.state_dict() | {"epoch": torch.tensor(schedule.last_epoch)}


def teacher(replica):
    """It changes the state at the top of each turn, which a joiner must not do a second time."""
    import numpy
    import torch

    data = inputs(replica)
    model = torch.nn.ModuleDict({"student": torch.nn.Linear(4, 1), "teacher": torch.nn.Linear(4, 1)})
    model.to(replica.device)
    model.teacher.requires_grad_(False)
    average = torch.optim.swa_utils.AveragedModel(model.student)
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1)
    replica.manage(model, optimizer, average=average)
    loader = replica.loader(data, BATCH, shuffle=False)
    for step in replica.steps(numpy.int64(STEPS)):
        model.teacher.weight.data.lerp_(model.student.weight.data, 0.2)
        average.update_parameters(model.student)
        die(replica, "teacher", where=step == 4)
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            (model.student(x) - model.teacher(x) - 1).square().mean().backward()
        replica.step()
    return model.state_dict() | average.state_dict()


def sparse(replica):
    import torch

    data = (inputs(replica) * 9).abs().long()
    model = torch.nn.Embedding(50, 3, sparse=True).to(replica.device)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.01)
    replica.manage(model, optimizer)
    loader = replica.loader(data, BATCH, shuffle=False)
    for step in replica.steps(STEPS):
        optimizer.zero_grad(set_to_none=step % 2)
        for x in replica.microbatches(loader, per_step=PER_STEP):
            model(x).square().mean().backward()
        replica.step()
    return model.state_dict()


def plateau(replica):
    """The scheduler and an object of the user's are fed each replica's own loss."""
    import torch

    torch.manual_seed(replica.index)
    model = torch.nn.Linear(4, 1).to(replica.device)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.7)
    replica.manage(model, optimizer, scheduler=scheduler, average=average)
    for _ in replica.steps(STEPS):
        optimizer.zero_grad()
        loss = (model(torch.randn(2, 4, device=replica.device)) - 1).square().mean()
        loss.backward()
        replica.step(loss)
        scheduler.step(loss.item())
        average.update_parameters(model)
        model.weight.data[0, 0] = 0  # It is pruned.
        probes.note(f"plateau {replica.steps_done}", weights=probes.digest(model.state_dict()))
    last = torch.tensor([optimizer.param_groups[0]["lr"], scheduler.best])
    return model.state_dict() | average.state_dict() | {"last": last}


def meetings(replica):
    """It evaluates, exports and stops early, and a replica dies in each of the first two."""
    import torch

    data = inputs(replica)
    model = network = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Dropout()).to(replica.device)
    if replica.size > 1:
        torch.distributed.init_process_group("gloo")
        network = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    replica.manage(model, optimizer)
    held_out = replica.loader(data[:45], BATCH)

    def score(x):
        die(replica, "evaluate", where=bool((x == data[20]).all(1).any()))
        return {"loss": network(x).square().mean(), "first": x[:, 0].mean()}

    def export():
        die(replica, "once", where=replica.rank == 0)
        probes.note("exported", step=replica.steps_done, rank=replica.rank)
        return replica.steps_done

    for step in replica.steps(10**9):
        optimizer.zero_grad()
        network(torch.randn(2, 4, device=replica.device)).square().mean().backward()
        replica.step()
        if step == 2:
            scores = replica.evaluate(held_out, score)
            right = {"loss": model[0](data[:45]).square().mean().item(), "first": data[:45, 0].mean().item()}
            probes.note("scores", scores=scores, right=right, is_training=model[1].training)
        if step == 4:
            assert replica.once(export) == 5
            with suppress(FileNotFoundError):
                replica.once(lambda: replica.rank or Path("no such folder/file").touch())
        # It goes on until all three replicas are back.
        mean = replica.mean(2**replica.index)
        probes.note("means", step=step, mean=mean)
        if step > 4 and mean == 7 / 3:
            break
    replica.finish()
    assert replica.once(export) == replica.steps_done
    return model.state_dict()


def _run(loop, name, replica):
    import torch

    result = {key: tensor.cpu() for key, tensor in loop(replica).items()}
    torch.save(result, f"{name} {replica.index}.pt")


def job(loop, name=None, **options):
    name = name or loop.__name__
    return TrainingJob(name, partial(_run, loop, name), **{"replicas": 2, "min_replicas": 2} | options)

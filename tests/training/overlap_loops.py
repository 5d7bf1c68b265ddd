"""Loops that make the guesses of early sums wrong, and what one plain process makes of each."""

import os
import signal
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from otptorch.training import EveryStep, TrainingJob
from tests.training import probes

STEPS, WIDTH = 10, 16
# The step at which a loop first does something new.
SURPRISE = 5


@dataclass(frozen=True)
class Habit:
    """`name` is one of the cases in `compute`, or a fault in `train`."""

    name: str
    has_microbatches: bool
    sync: object = EveryStep()
    per_step: int = 2

    @property
    def label(self):
        return f"{self.name}-{'dealt' if self.has_microbatches else 'plain'}{'-exact' * self.sync.exact}"


def build(device="cpu"):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model[1].requires_grad_(False)
    model.twins = torch.nn.ParameterList(torch.zeros(WIDTH) for _ in range(2))
    model.to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)


def compute(habit, model, sample, before_first_layer=None):
    """Leave the gradients of that sample. Returns its loss."""
    import torch

    step = sample // habit.per_step
    is_surprise = step >= SURPRISE
    model[1].requires_grad_(habit.name == "unfreeze" and is_surprise)

    def backward(shift):
        hidden = model[0](torch.arange(WIDTH).add(sample + shift).sin().to(model[0].weight.device))
        if before_first_layer:
            hidden.register_hook(before_first_layer)
        if habit.name == "twins" and is_surprise:  # Autograd gives both the same memory.
            hidden = hidden + (model.twins[0].view(4, 4) + model.twins[1].view(4, 4)).view(-1) * 2
        if habit.name == "view":  # Its gradient is a view of the one that the first layer has yet to read.
            hidden = (hidden.view(4, 4) + model.twins[0].view(4, 4)).view(-1)
        hidden = model[1](hidden.tanh())
        if habit.name != "unused" or not (step % 3 and sample % 4):
            hidden = model[2](hidden.tanh())
        loss = model[3](hidden).square().mean()
        if habit.name == "grow":
            loss = loss * 1e-9 ** (not is_surprise)
        if habit.name == "nan" and sample == SURPRISE * habit.per_step:
            loss = loss * torch.nan
        loss.backward()
        return loss.detach()

    loss = backward(0)
    if habit.name == "again" and step in (SURPRISE, SURPRISE + 2):
        backward(0.5)
    if habit.name == "mask" and is_surprise:
        model[3].weight.grad.data[:4] = 0
    if habit.name == "read" and is_surprise:
        loss = model[3].weight.grad.norm()
    return loss


def plain_pytorch(habit):
    """The weights, and each step's loss."""
    import torch

    model, optimizer = build()
    losses = []
    for step in range(STEPS):
        sums, own = {}, []
        for sample in range(step * habit.per_step, (step + 1) * habit.per_step):
            optimizer.zero_grad()
            own.append(compute(habit, model, sample))
            if own[-1].isfinite() or habit.has_microbatches:
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        sums[parameter] = sums.get(parameter, 0) + parameter.grad
            else:
                own.pop()
        for parameter in model.parameters():
            parameter.grad = sums[parameter] / len(own) if parameter in sums else None
        losses.append(torch.stack(own).mean())
        if losses[-1].isfinite():
            optimizer.step()
    return model.state_dict(), torch.stack(losses).tolist()


def train(habit, replica):
    import torch

    from otptorch.training.loop.averaging import means
    from tests.training import stand_in_nccl

    means._CPU_BUCKET = means._GPU_BUCKET = 1  # Each parameter has one.
    if habit.name == "stale":
        stand_in_nccl.install()
    model, optimizer = build(replica.device)
    replica.manage(model, optimizer)
    sent, has_kept = [], threading.Event()
    send = means.Means.sum
    means.Means.sum = lambda self, flat: sent.append(flat.nbytes) or send(self, flat)
    probes.after(means.Means, "keep", lambda _: has_kept.set())
    probes.after(means.ExactTotals, "keep", lambda _: has_kept.set())

    def before_first_layer(_):
        """The later layers' gradients are summed while this waits."""
        if habit.name == "view":
            time.sleep(0.1)
        if not habit.name.startswith(("steady", "die")) or not 1 <= replica.steps_done <= SURPRISE:
            return
        struck = Path(f"{habit.label} struck")
        if not struck.exists():
            probes.note(habit.label, has_overlapped=has_kept.wait(60))
        if (habit.name, replica.index, replica.steps_done) == ("die", 1, SURPRISE) and not struck.exists():
            struck.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    loader = replica.loader(torch.arange(1000), 1, shuffle=False)
    if habit.name == "die":
        loader = replica.stream(lambda shard, shards: torch.arange(shard, 1000, shards))
    computed = 0
    for step in replica.steps(STEPS):
        optimizer.zero_grad()
        sent.clear()
        has_kept.clear()
        if (habit.name, replica.index, step) == ("stale", 0, SURPRISE):
            stand_in_nccl.StandInNCCL.latest.leave_stale_data(least_elements=WIDTH * WIDTH)
        samples = [step * habit.per_step + replica.index]
        for sample in (
            replica.microbatches(loader, per_step=habit.per_step) if habit.has_microbatches else samples
        ):
            replica.log(loss=compute(habit, model, int(sample), before_first_layer))
            computed += 1
        if habit.has_microbatches and habit.name == "nan" and replica.index == 1:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9, error_if_nonfinite=True)
        replica.step()
        probes.note(f"{habit.label} bytes", step=step, sent=sum(sent))
    torch.save((model.cpu().state_dict(), computed), f"{habit.label} {replica.index}.pt")


def job(habit):
    """A lone survivor could finish before the replacement is back, so it waits."""
    return TrainingJob(habit.label, partial(train, habit), replicas=2, min_replicas=2, sync=habit.sync)

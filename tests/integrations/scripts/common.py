"""What the scripts of these tests share: their options, their deaths, and what they leave for the test."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from otptorch.training.loop.driver import Driver

OPTIONS = json.loads(sys.argv[1])
REPLICA = int(os.environ.get("REPLICA_GROUP_ID", 0))
RANK = int(os.environ.get("RANK", 0))
IS_REPLICATED = "REPLICA_GROUP_ID" in os.environ
# Pairs of a replica and the step in which it is killed.
KILLS = OPTIONS.get("kills", ()) if IS_REPLICATED else ()
# The frameworks give each of a host's ranks a GPU of its own, so only a lone rank is sure to have one.
DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("WORLD_SIZE", "1") == "1" else "cpu"
_latest_step = 0


def note(name, **fields):
    with Path(f"{name}.jsonl").open("a") as file:
        file.write(json.dumps({"replica": REPLICA, **fields}) + "\n")


def die_once(moment, replica=REPLICA):
    """Kills the first process of that replica to come to this moment."""
    mark = Path(f"died {moment}")
    if IS_REPLICATED and replica == REPLICA and not RANK and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def _wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_replacement(replica, due):
    return replica == REPLICA and Path(f"died {replica} at {due}").exists()


def _join_after_two_steps(driver, join=Driver._join):
    """The survivors take two steps alone, and then wait, since these jobs are shorter than a set-up."""
    kills = [due for replica, due in KILLS if _is_replacement(replica, due)]
    for due in [] if OPTIONS.get("is_awaited") else kills:
        _wait_for(Path(f"reached {due + 2}").exists)
    note("joins", replayed=_latest_step)
    join(driver)
    for due in kills:
        Path(f"back {REPLICA} at {due}").touch()


Driver._join = _join_after_two_steps


def in_step(step):
    """Call it in each microbatch of that step, counted from 1."""
    global _latest_step
    _latest_step = step
    if step in OPTIONS.get("lone_kills", ()):
        die_once(f"alone at {step}")
    for replica, due in KILLS:
        Path(f"reached {step}").touch()
        if step >= due:
            die_once(f"{replica} at {due}", replica)
        if step >= due + 2 and not OPTIONS.get("is_awaited"):
            _wait_for(Path(f"back {replica} at {due}").exists)


def save_weights(model):
    state = {
        name.removeprefix("module."): getattr(each, "full_tensor", each.detach)()
        for name, each in model.named_parameters()
    }
    if not RANK:
        torch.save({name: each.detach().cpu() for name, each in state.items()}, f"weights-{REPLICA}.pt")


def regression(samples, seed):
    x = torch.randn(samples, 6, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, x[:, :2].sin() + x[:, 2:4])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def masked_loss(outputs, targets):
    """A mean over some of the numbers, of which each batch has another count, as it has of tokens."""
    errors = (outputs - targets)[targets > 0.3] ** 2
    return errors.sum() / max(1, len(errors)), len(errors)


def network():
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))

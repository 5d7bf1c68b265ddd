"""An ordinary TorchFT script: `replicated.py ddp|diloco|localsgd [mishap]`. It logs each committed sync."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torchft.local_sgd import DiLoCo, LocalSGD

mode, mishap = [*sys.argv[1:], ""][:2]
replica, attempt = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
device = "cuda" if torch.cuda.is_available() else "cpu"
network = model = torch.nn.Linear(4, 1).to(device)
optimizer = inner = torch.optim.SGD(model.parameters(), lr=0.01)


class Group(torchft.ProcessGroupNCCL if device == "cuda" else torchft.ProcessGroupGloo):
    def allreduce(self, *args):
        if mishap == "die in a sync" and (replica, attempt, manager.current_step()) == (1, 0, 3):
            os._exit(1)
        return super().allreduce(*args)


group = Group(timeout=timedelta(seconds=60))
manager = torchft.Manager(
    group,
    model.load_state_dict,
    model.state_dict,
    min_replica_size=1,
    use_async_quorum=mode == "ddp",
    replica_id=f"replica_{replica}",
)
if mode == "ddp":
    network, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, inner)
    rounds = contextlib.nullcontext()
elif mode == "diloco":
    rounds = DiLoCo(manager, [model], inner, torch.optim.SGD(model.parameters(), lr=0.7), sync_every=4)
else:
    rounds = LocalSGD(manager, model, inner, sync_every=4)


def meet_the_death():
    """Replica 1 dies once the others are inside this step's quorum. They go on when they have been told."""
    manager.wait_quorum()
    if mishap.endswith("after a question"):
        manager.num_participants()
    if mishap.endswith("after a collective"):
        group.allreduce([torch.ones(1, device=device)], torch.distributed.AllreduceOptions()).wait()
    Path(f"inside-{replica}").touch()
    if replica == 1:
        while len(list(Path().glob("inside-*"))) < int(os.environ["NUM_REPLICA_GROUPS"]):
            time.sleep(0.01)
        os._exit(1)
    while not manager.quorum.is_dissolved:
        time.sleep(0.01)


steps, has_met_the_death = 0, False
with rounds:
    while not Path("enough").exists() and not (
        mishap in ("endgame", "bad save") and manager.current_step() >= 10
    ):
        before, steps = manager.current_step(), steps + 1
        optimizer.zero_grad()
        if mishap == "endgame":
            if (replica, attempt, before) == (1, 0, 9):
                os.kill(os.getpid(), signal.SIGKILL)
            if (replica, attempt, steps) == (0, 0, 5):
                continue  # As after running out of memory on one batch.
        if mishap == "early" and (replica, before) == (1, 3):
            sys.exit(0)
        if mishap.startswith("die in a step") and attempt == 0 and before == 3 and not has_met_the_death:
            has_met_the_death = True
            meet_the_death()
        time.sleep(0.01)
        is_bad = mishap == "nan" and (replica, attempt) == (1, 0) and before >= 3
        (network(torch.randn(4, device=device)).square() * (float("nan") if is_bad else 1)).backward()
        optimizer.step()
        if manager.current_step() != before and not manager.errored():
            with Path("commits").open("a") as log:
                log.write(f"{replica} {manager.current_step()} {steps} {model.weight.sum().item()!r}\n")

if mishap == "endgame":
    manager.shutdown()
    time.sleep(3)  # Longer than the hang timeout, and than its peer's restart.
    Path("final model").touch()
if mishap == "bad save" and replica == 0:
    Path("no such folder/model").touch()

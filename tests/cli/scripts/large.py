"""An ordinary TorchFT script with 64 MiB of state. Files in its folder ask for mishaps."""

import os
import signal
import time
from pathlib import Path

import torch
import torchft

replica = int(os.environ["REPLICA_GROUP_ID"])
abandon = Path(f"abandon a step after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts")
weights, count = torch.zeros(16 << 20), torch.zeros(())


def save():
    return {"weights": weights, "count": count}


def load(state):
    if Path("clear before loading").exists():
        weights.zero_()
    weights.copy_(state["weights"])
    count.copy_(state["count"])
    with Path("loads").open("a") as log:
        log.write(f"{replica} {manager.current_step()} {state['weights'].data_ptr() == weights.data_ptr()}\n")


def die_half_way(send):
    def send_half(self, view):
        if len(view) == weights.nbytes and Path("die donating").exists():
            Path("die donating").unlink()
            send(self, view[: len(view) // 4])
            os.kill(os.getpid(), signal.SIGKILL)
        send(self, view)

    return send_half


manager = torchft.Manager(torchft.ProcessGroupGloo(), load, save, 1, replica_id=f"replica_{replica}")
if Path("saved").exists():
    manager.load_state_dict({"step": 3, "batches_committed": 0})
    weights.fill_(3)
    count.fill_(3)

from otptorch.training.rank.stripes import Stripes  # noqa: E402  Only to choose the moment of a death.

Stripes.send = die_half_way(Stripes.send)

while not Path("enough").exists():
    manager.start_quorum()
    time.sleep(0.02)
    if abandon.exists():
        abandon.unlink()
        manager.report_error(RuntimeError("a bad batch"))
        continue
    manager.allreduce(torch.ones(1)).wait()
    if manager.should_commit():
        weights.add_(1)
        count.add_(1)
        with Path("commits").open("a") as log:
            log.write(
                f"{replica} {manager.current_step()} {weights.min():.0f} {weights.max():.0f} {count:.0f}\n"
            )

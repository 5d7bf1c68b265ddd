"""An ordinary TorchFT script with 64 MiB of state. Files in its folder ask for mishaps."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torchft.checkpointing.pg_transport import PGTransport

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


class DyingTransport(PGTransport):
    def send_checkpoint(self, dst_ranks, step, state_dict, timeout):
        def send_or_die(tensors, *args, **options):
            if tensors[0].nbytes == count.nbytes and Path("die donating").exists():  # The weights have gone.
                Path("die donating").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return type(group).send(group, tensors, *args, **options)

        group.send = send_or_die
        super().send_checkpoint(dst_ranks, step, state_dict, timeout)


group, transport = torchft.ProcessGroupGloo(), None
if Path("own transport").exists():
    transport = DyingTransport(
        group, timedelta(seconds=60), torch.device("cpu"), lambda: {"user": {"default": save()}}
    )
manager = torchft.Manager(
    group, load, save, 1, replica_id=f"replica_{replica}", checkpoint_transport=transport
)
if Path("saved").exists():
    manager.load_state_dict({"step": 3, "batches_committed": 0})
    weights.fill_(3)
    count.fill_(3)

from otptorch.net.stripes import Stripes  # noqa: E402  Only to choose the moment of a death.

Stripes.send = die_half_way(Stripes.send)

while not Path("enough").exists():
    loss = (torch.ones((), requires_grad=True) * count).sum()  # Some loops ask after their forward pass.
    manager.start_quorum()
    if weights[0] != count:
        Path("saw a mixture").touch()
    loss.backward()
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

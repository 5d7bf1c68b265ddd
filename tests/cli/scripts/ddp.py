"""An ordinary torchrun script. It trains until the file `enough` appears; arguments choose a mishap."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

mishap = sys.argv[1] if len(sys.argv) > 1 else ""
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def save(signum, frame):
    time.sleep(6)
    Path(f"saved {rank} {signal.Signals(signum).name}").touch()
    os._exit(0)


if mishap == "slow save":
    signal.signal(signal.SIGUSR1, save)

try:
    for step in range(10**9):
        if (mishap, rank, step) == ("raise", 2, 5):
            raise ValueError("a bad batch")
        time.sleep(0.01)
        optimizer.zero_grad()
        model(torch.ones(4)).square().backward()
        optimizer.step()
        if step == 50:
            Path(f"training {attempt} {rank}").touch()
        dist.all_reduce(done := torch.tensor(int(Path("enough").exists())))
        if done:
            break
except ValueError:
    # Its peers fail at once, while it takes its time.
    del model, optimizer
    dist.destroy_process_group()
    time.sleep(600)
    raise
dist.destroy_process_group()

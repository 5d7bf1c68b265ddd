"""What kills cost a loop over microbatches, whose survivors make up for all of a dead replica's work.

Four replicas share the 12 microbatches of each step. One takes 0.1 s, of which a third is a sleep in the
forward pass and the rest a sleep in the backward pass.

calm_s, killed_s   from the first step's commit to the last one's, without kills and with one every 5 s
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import otptorch as otp
from benchmarks.measuring import running, show, wait_for
from otptorch.training import TrainingJob

REPLICAS, PER_STEP, MICROBATCH_SECONDS, KILL_SECONDS = 4, 12, 0.1, 5


def train(folder, steps, replica):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    replica.manage(model, optimizer)
    loader = replica.loader(torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)), batch_size=16)
    for step in replica.steps(steps):
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            time.sleep(MICROBATCH_SECONDS / 3)
            output = model(x)
            output.register_hook(lambda _: time.sleep(MICROBATCH_SECONDS * 2 / 3))
            (output - x).square().mean().backward()
        if replica.step():
            with (folder / "commits").open("a") as log:
                log.write(f"{time.time()} {step} {replica.index} {os.getpid()}\n")


def commits(folder):
    path = folder / "commits"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        (float(at), int(step), int(replica), int(pid)) for at, step, replica, pid in map(str.split, lines)
    ]


def measure(steps, *, has_kills):
    """Returns the seconds, and the number of kills."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with running([sys.executable, __file__, "--serve", folder, "--steps", steps]):
            began = wait_for(lambda: commits(folder), "the first step")[0][0]
            kills = 0

            def ends():
                return [at for at, step, _, _ in commits(folder) if step == steps - 1]

            def is_due():
                return has_kills and time.time() >= began + KILL_SECONDS * (kills + 1)

            while True:
                wait_for(lambda: ends() or is_due(), "the last step")
                if ends():
                    return ends()[0] - began, kills
                pids = {replica: pid for _, _, replica, pid in commits(folder)}
                os.kill(pids[kills % REPLICAS], signal.SIGKILL)
                kills += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        workload = partial(train, options.serve, options.steps)
        job = TrainingJob("job", workload, replicas=REPLICAS, max_restarts=1000)
        otp.run(job, run_dir=options.serve / "run", console=False)
        return
    calm, _ = measure(options.steps, has_kills=False)
    killed, kills = measure(options.steps, has_kills=True)
    show({"calm_s": round(calm, 2), "killed_s": round(killed, 2), "kills": kills})


if __name__ == "__main__":
    main()

"""What kills cost a loop over microbatches, whose survivors make up for all of a dead replica's work.

Four replicas share the 12 microbatches of each step. One takes 0.1 s, of which a third is a sleep in the
forward pass and the rest a sleep in the backward pass.

calm_s, killed_s   from the first step's commit to the last one's, without kills and with one every 5 s

With --ballast-mib, the model has that much in a frozen parameter, which only a heal sends.

copy_s        how long a joiner's heal takes, which ends with the step that it runs beside (median of kills)
stall_steps   how much longer the survivors' step is during that copy than when they have only a fourth
              replica's share to make up, in steps of all four
profile       milliseconds that a survivor spends in each part of a sync: in a usual step, in the step before
              the copy, and in the step of the copy
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import otptorch as otp
from benchmarks import timeline
from benchmarks.measuring import running, show, wait_for
from otptorch.journal import read_events
from otptorch.training import TrainingJob

REPLICAS, PER_STEP, MICROBATCH_SECONDS, KILL_SECONDS = 4, 12, 0.1, 5


def set_up(replica, ballast_mib=0):
    """A small autoencoder that the replica manages, its optimizer and its loader."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    model.ballast = torch.nn.Parameter(torch.ones(ballast_mib << 18), requires_grad=False)
    replica.manage(model.to(replica.device), optimizer)
    loader = replica.loader(torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)), batch_size=16)
    return model, optimizer, loader


def train(folder, steps, ballast_mib, replica):
    if ballast_mib:
        timeline.record(folder, replica)
    model, optimizer, loader = set_up(replica, ballast_mib)
    for step in replica.steps(steps):
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            x = x.to(replica.device)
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


def heal_figures(folder):
    ended = {}
    for at, step, _, _ in commits(folder):
        ended.setdefault(step, at)
    usual = statistics.median(after - before for before, after in pairwise(ended.values()))
    short_handed = usual + (PER_STEP / (REPLICAS - 1) - PER_STEP / REPLICAS) * MICROBATCH_SECONDS
    heals = [
        each for each in read_events(folder / "run") if each.event == "heal_finished" and each.step in ended
    ]
    if not heals:
        return {}
    stall = statistics.median(ended[heal.step] - ended[heal.step - 1] - short_handed for heal in heals)
    copy = statistics.median(heal.seconds for heal in heals)
    profile = profile_of(timeline.read(folder), ended, heals)
    return {"copy_s": round(copy, 3), "stall_steps": round(stall / usual, 3), "profile": profile}


def profile_of(spans, ended, heals):
    """`ended` has the time at which each step was first committed."""
    everyone = set(range(REPLICAS))

    def window(replicas, step):
        # A step's sync comes at its end, and other replicas commit a little after the first.
        return replicas, ended[step - 1] + MICROBATCH_SECONDS, ended[step] + MICROBATCH_SECONDS

    windows = {
        "usual": [window(everyone, step) for step in range(1, 10)],
        "before the copy": [window(everyone - {heal.replica}, heal.step - 1) for heal in heals],
        "with the copy": [window(everyone - {heal.replica}, heal.step) for heal in heals],
    }
    return {name: timeline.profile(spans, each) for name, each in windows.items()}


def measure(steps, ballast_mib, *, has_kills):
    """Returns the seconds, the number of kills, and the figures of the heals."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with running(
            [sys.executable, __file__, "--serve", folder, "--steps", steps, "--ballast-mib", ballast_mib]
        ):
            began = wait_for(lambda: commits(folder), "the first step")[0][0]
            kills = 0

            def ends():
                return [at for at, step, _, _ in commits(folder) if step == steps - 1]

            def is_due():
                return has_kills and time.time() >= began + KILL_SECONDS * (kills + 1)

            while True:
                wait_for(lambda: ends() or is_due(), "the last step")
                if ends():
                    return ends()[0] - began, kills, heal_figures(folder)
                pids = {replica: pid for _, _, replica, pid in commits(folder)}
                os.kill(pids[kills % REPLICAS], signal.SIGKILL)
                kills += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--ballast-mib", type=int, default=0)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        workload = partial(train, options.serve, options.steps, options.ballast_mib)
        job = TrainingJob("job", workload, replicas=REPLICAS, max_restarts=1000)
        otp.run(job, run_dir=options.serve / "run", console=False)
        return
    killed, kills, heals = measure(options.steps, options.ballast_mib, has_kills=True)
    if options.ballast_mib:
        show(heals)
        return
    calm, _, _ = measure(options.steps, 0, has_kills=False)
    show({"calm_s": round(calm, 2), "killed_s": round(killed, 2), "kills": kills})


if __name__ == "__main__":
    main()

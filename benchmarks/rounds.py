"""What a kill costs the survivors of a DiLoCo job, from a log of their steps. A JSON line for each case.

The state is a model, AdamW's two moments and DiLoCo's two copies. A heal sends all but the model, which the
joiner sets from the synced weights. A sleep stands for the forward and backward passes. The optimizer's step
and the syncs are real, and share the processors with the heal.

stall_s      from the kill until the replacement's first sync: a survivor's longest step or sync, beyond the
             usual one (median of kills)
copy_stall_s the same until the replacement has taken a step, which leaves its first sync out
noise_s      the same in two rounds without a kill
step_s       the usual step; sync_s: what a sync adds to it
computing_s  from the kill until the replacement has taken a step
copied_mib   the least that a heal has sent, which shows that the state is as large as it should be
profile      milliseconds that a survivor spends in each part of a usual sync, and of the replacement's first
repeated     steps that a survivor took twice
diverged     syncs after which two replicas had different weights
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict, namedtuple
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import timeline
from benchmarks.measuring import running, show
from otptorch.journal import read_events

EVERY, SLEEP, LAYERS, COPIES = 15, 0.2, 16, 5
Step = namedtuple("Step", "time replica step pid checksum")


def train(log, mib, replica):
    import torch

    timeline.record(log.parent, replica)
    size = (mib << 20) // (4 * COPIES * LAYERS)
    model = torch.nn.ParameterList(torch.zeros(size, device=replica.device) for _ in range(LAYERS))
    gradient = torch.full((size,), replica.index + 1.0, device=replica.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    replica.manage(model, optimizer)
    for step in replica.steps(10**9):
        checksum = sum(parameter.detach()[::4096].double().sum().item() for parameter in model)
        time.sleep(SLEEP)
        for parameter in model:
            parameter.grad = gradient
        replica.step()
        with log.open("a") as file:
            file.write(f"{time.time()} {replica.index} {step + 1} {os.getpid()} {checksum!r}\n")


def serve(folder, mib, replicas):
    import otptorch as otp
    from otptorch.training import DiLoCo, TrainingJob

    workload = partial(train, folder / "steps", mib)
    job = TrainingJob("job", workload, replicas=replicas, sync=DiLoCo(EVERY), max_restarts=1000)
    otp.run(job, run_dir=folder / "run")


def steps(log):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [Step(float(t), int(r), int(s), int(p), c) for t, r, s, p, c in map(str.split, lines)]


def reached(log, step, replicas):
    """Waits until these replicas have taken that step or a later one. Returns each one's last."""
    deadline = time.monotonic() + 150
    while time.monotonic() < deadline:
        last = {each.replica: each for each in steps(log)}
        if all(replica in last and last[replica].step >= step for replica in replicas):
            return last
        time.sleep(0.01)
    raise TimeoutError(f"Replicas {list(replicas)} did not reach step {step}.")


def gaps(log, replicas, first, last):
    """(whether it holds a sync, seconds) for each step of these replicas after `first`, up to `last`."""
    return [
        (after.step % EVERY == 0, after.time - before.time)
        for replica in replicas
        for before, after in pairwise(each for each in steps(log) if each.replica == replica)
        if first < after.step <= last
    ]


def window(log, replicas, step):
    """For a profile: these replicas, and the time from their last step before that one until its end."""
    taken = [each for each in steps(log) if each.replica in replicas]
    since = max(each.time for each in taken if each.step == step - 1)
    until = max(each.time for each in taken if each.step == step)
    return replicas, since, until


def excess(seen, usual):
    return max(seconds - usual[is_sync] for is_sync, seconds in seen)


def kill(log, everyone, victim, step, delay, usual):
    """Returns both stalls, the time to compute again, and the step after the replacement's first sync."""
    pid = reached(log, step, everyone)[victim].pid
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    at = time.time()
    reached(log, step + 2, [victim])
    first = next(each for each in steps(log) if each.replica == victim and each.time > at and each.pid != pid)
    end = -(-first.step // EVERY) * EVERY + 1
    reached(log, end, everyone)
    stalls = (
        excess(gaps(log, set(everyone) - {victim}, step, last), usual)
        for last in (end, max(first.step, step + 1))
    )
    return *stalls, first.time - at, end


def measure(log, mib, options):
    everyone, step = range(options.replicas), 3 * EVERY + 1
    reached(log, step, everyone)
    calm = gaps(log, everyone, EVERY + 1, step)
    usual = {kind: statistics.median(s for is_sync, s in calm if is_sync == kind) for kind in (False, True)}
    sync = usual[True] - usual[False]
    usual_syncs = [window(log, everyone, number * EVERY) for number in (2, 3)]
    for when, kills in [("between syncs", options.kills), ("in a sync", 1)]:
        results, first_syncs = [], []
        for number in range(kills):
            moment = (step + EVERY - 2, usual[False] + sync / 3) if when == "in a sync" else (step + 1, 0)
            victim = number % options.replicas
            *figures, step = kill(log, everyone, victim, *moment, usual)
            results.append(figures)
            first_syncs.append(window(log, set(everyone) - {victim}, step - 1))
        stall, copy_stall, computing = map(statistics.median, zip(*results, strict=True))
        checksums = defaultdict(set)
        for each in steps(log):
            if each.step % EVERY == 1:
                checksums[each.step].add(each.checksum)
        taken = Counter((each.pid, each.step) for each in steps(log))
        heals = [each for each in read_events(log.parent / "run") if each.event == "heal_finished"]
        spans = timeline.read(log.parent)
        show(
            {
                "case": f"{mib} MiB, a kill {when}",
                "stall_s": round(stall, 3),
                "copy_stall_s": round(copy_stall, 3),
                "noise_s": round(excess(calm, usual), 3),
                "step_s": round(usual[False], 3),
                "sync_s": round(sync, 3),
                "computing_s": round(computing, 3),
                "copied_mib": round(min(heal.bytes for heal in heals if heal.step) / 2**20),
                "profile": {
                    "usual": timeline.profile(spans, usual_syncs),
                    "first": timeline.profile(spans, first_syncs),
                },
                "repeated": sum(taken.values()) - len(taken),
                "diverged": sum(len(values) > 1 for values in checksums.values()),
            }
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, nargs="+", default=[64, 1024], help="sizes of the state")
    parser.add_argument("--kills", type=int, default=3, help="between syncs, for each size")
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve, options.mib[0], options.replicas)
        return
    for mib in options.mib:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            running(
                [sys.executable, __file__, "--serve", folder, "--mib", mib, "--replicas", options.replicas]
            ),
        ):
            measure(Path(folder) / "steps", mib, options)


if __name__ == "__main__":
    main()

"""What one slow replica costs a loop over microbatches.

Four replicas share the 24 microbatches of each step, and one microbatch is a sleep of 0.05 s. From step 15
on, replica 1 takes three times as long.

calm_s, slow_s   the median step before that, and of the last 15 steps
waited_steps     how many steps it took until that replica was dealt less
"""

import statistics
import tempfile
import time
from datetime import datetime
from itertools import pairwise

import otptorch as otp
from benchmarks.dealt_kills import set_up
from benchmarks.measuring import show
from otptorch.journal import read_events
from otptorch.training import TrainingJob

REPLICAS, PER_STEP, MICROBATCH_SECONDS = 4, 24, 0.05
SLOW_FROM, STEPS = 15, 45


def train(replica):
    model, optimizer, loader = set_up(replica)
    for step in replica.steps(STEPS):
        is_slow = replica.index == 1 and step >= SLOW_FROM
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=PER_STEP):
            time.sleep(MICROBATCH_SECONDS * (3 if is_slow else 1))
            (model(x) - x).square().mean().backward()
        replica.step()


def main():
    with tempfile.TemporaryDirectory() as folder:
        job = TrainingJob("job", train, replicas=REPLICAS, min_replicas=REPLICAS)
        otp.run(job, run_dir=folder, console=False)
        events = list(read_events(folder))
    commits = [each for each in events if each.event == "step_committed" and each.replica == 0]
    ends = [datetime.fromisoformat(each.timestamp) for each in commits]
    steps = [(after - before).total_seconds() for before, after in pairwise(ends)]
    changes = [each.step for each in events if each.event == "pace_changed" and each.replica == 1]
    show(
        {
            "calm_s": round(statistics.median(steps[: SLOW_FROM - 1]), 4),
            "slow_s": round(statistics.median(steps[-15:]), 4),
            "waited_steps": changes[0] - SLOW_FROM if changes else None,
        }
    )


if __name__ == "__main__":
    main()

"""What a lone replica's snapshots cost: `python -m benchmarks.snapshots`.

Each case is a real job of one replica, which trains a stack of linear layers with AdamW on the CPU. Rank 0
times its own snapshots, by the wall clock and by CPU time. "After" is how much more CPU time the steps that
follow a snapshot take than the others, as a share of the whole run. That includes the thread that sends to a
second host. Set-up and the first steps are left out.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import otptorch as otp
from otptorch.training import TrainingJob

# The width of the layers, the batch size, and the job's further settings.
CASES = {
    "tiny": (64, 2048, {}),
    "medium": (512, 256, {}),
    "large": (2048, 64, {}),
    "fsdp": (512, 256, {"procs_per_host": 2}),
    "two-hosts": (512, 256, {"hosts_per_replica": 2}),
}
_WARM_UP_STEPS = 10


def train(width, batch, seconds, result, replica):
    import torch
    from torch.distributed.fsdp import fully_shard

    from otptorch.training.state.snapshots.packing import PackedShare
    from otptorch.training.state.snapshots.taking import SnapshotTaker

    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
    if replica.size > 1:
        torch.distributed.init_process_group("gloo")
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (replica.size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    replica.manage(model, optimizer)
    turns, before_step, write = [], SnapshotTaker.before_step, PackedShare.write

    def timed(*args, **options):
        turn = {"wall": time.monotonic(), "cpu": time.process_time(), "main": time.thread_time(), "bytes": 0}
        turns.append(turn)
        before_step(*args, **options)
        turn |= {"its wall": time.monotonic() - turn["wall"], "its cpu": time.thread_time() - turn["main"]}

    def noted(share, *args):
        turns[-1]["bytes"] = share.size
        write(share, *args)

    SnapshotTaker.before_step, PackedShare.write = timed, noted
    inputs = torch.randn(batch, width)
    for step in replica.steps(10**9):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        replica.step()
        if step % 20 == 19 and replica.mean(time.monotonic() - turns[0]["wall"]) > seconds:
            break
    replica.finish()
    if replica.rank == 0:
        result.write_text(json.dumps(turns[_WARM_UP_STEPS:]))


def row(name, turns):
    """Whole periods only: from one snapshot up to a later one."""
    taken = [place for place, turn in enumerate(turns) if turn["bytes"]]
    first, last = turns[taken[0]], turns[taken[-1]]
    places = range(taken[0], taken[-1])
    wall, cpu = (
        sum(turns[at][f"its {key}"] for at in places) / (last[key] - first[key]) for key in ("wall", "cpu")
    )
    own = {at: turns[at + 1]["cpu"] - turns[at]["cpu"] - turns[at]["its cpu"] for at in places}
    after, others = ([own[at] for at in places if bool(turns[at]["bytes"]) == side] for side in (True, False))
    slowed = "n/a"
    if others:
        slowed = (
            f"{(statistics.median(after) - statistics.median(others)) * len(after) / sum(own.values()):.2%}"
        )
    copy = statistics.median(turns[at]["its cpu"] for at in taken)
    return (
        f"| {name} | {last['bytes'] / 2**20:.3g} MiB | {statistics.median(own.values()) * 1e3:.3g} ms "
        f"| {copy * 1e3:.2g} ms | {len(places) / len(after):.3g} | {wall:.2%} | {cpu:.2%} | {slowed} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=30, help="for each case")
    options = parser.parse_args()
    rows = []
    for name in options.cases:
        width, batch, settings = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "turns.json"
            workload = partial(train, width, batch, options.seconds, result)
            otp.run(TrainingJob(name, workload, **settings), run_dir=Path(folder) / "run")
            rows.append(row(name, json.loads(result.read_text())))
    print("| Case | Share | Step | Snapshot | Steps between | Of the wall time | Of the CPU time | After |")
    print("|---" * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()

"""Does a step cost more in a larger dataset, or further into it? `python -m benchmarks.dataset_size`

Each case is a real job of two replicas, with a tiny model and 4 microbatches of 64 shuffled samples. One that
begins far in resumes from a checkpoint whose place in the data has been moved there.
"""

import json
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import otptorch as otp
from otptorch.training import Checkpoints, TrainingJob

STEPS = 1000


def train(size, start, steps, out, replica):
    import torch

    from otptorch.training.state.state import State

    if start and steps == 1:  # This job only makes the checkpoint.
        progress_to_save = State.progress_to_save

        def far_in(state, replica):
            progress = progress_to_save(state, replica)
            return replace(progress, place=replace(progress.place, frontier=start, samples=start))

        State.progress_to_save = far_in
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    replica.manage(model, optimizer)
    loader = replica.loader(range(size), 64)
    moments = []
    for _ in replica.steps(steps):
        moments.append(time.perf_counter())
        optimizer.zero_grad()
        for ids in replica.microbatches(loader, per_step=4):
            model(ids[:, None] / size).square().mean().backward()
        replica.step()
    if replica.index == 0 and steps > 1:
        times = [1e3 * (after - before) for before, after in pairwise(moments)]
        figures = {"first_step_ms": round(times[0], 1), "step_ms": round(statistics.median(times), 2)}
        figures["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        out.write_text(json.dumps(figures))


def measure(size, start):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for steps in (1, STEPS):
            workload = partial(train, size, start, steps, folder / "figures")
            saves = Checkpoints(folder / "saves", every=10 * STEPS)
            job = TrainingJob("job", workload, replicas=2, checkpoints=saves)
            otp.run(job, run_dir=folder / "run", console=False)
        return json.loads((folder / "figures").read_text())


if __name__ == "__main__":
    for size, start in [(10**4, 0), (10**7, 0), (10**8, 0), (10**7, 95 * 10**6), (10**8, 995 * 10**6)]:
        print(json.dumps({"samples": size, "starts_at": start, **measure(size, start)}), flush=True)

"""What fault tolerance costs while nothing fails. Run it through the driver, since it limits the link.

Every system trains the same 16 layers, with 64 MiB of weights, on two processes. A sleep in each layer stands
for the accelerator's time. `plain` loops over `replica.steps` alone; `dealt`, `exact` and `bf16` add
`replica.microbatches`.

step_ms    the mean time of a step, over whole rounds of 8 steps, after the first round
peak_mib   the rise in a trainer's peak memory, from before the model was built
live_mib   with --live: the same for the bytes that are in use, so without the holes in the C library's heap
"""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import otptorch as otp
from benchmarks.live_bytes import LiveBytes
from benchmarks.measuring import show
from benchmarks.sitting import limit_link
from otptorch.training import DiLoCo, EveryStep, TrainingJob

PROCESSES, LAYERS, WIDTH, ROUND = 2, 16, 1024, 8
FORWARD_SECONDS, BACKWARD_SECONDS = 0.25, 0.5
DEALT = {"dealt": EveryStep(), "exact": EveryStep(exact=True), "bf16": EveryStep(wire_dtype=torch.bfloat16)}
SYNCS = {
    "plain": EveryStep(),
    **DEALT,
    "diloco": DiLoCo(ROUND),
    "streaming": DiLoCo(ROUND, fragments=4, delay=1),
}


def build(is_frozen):
    class Accelerator(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            time.sleep(FORWARD_SECONDS / LAYERS)
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            time.sleep(BACKWARD_SECONDS / LAYERS)
            return gradient

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return x + 0.1 * Accelerator.apply(super().forward(x)).tanh()

    torch.manual_seed(0)
    body = torch.nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(LAYERS))).requires_grad_(not is_frozen)
    return torch.nn.Sequential(torch.nn.Linear(8, WIDTH), body, torch.nn.Linear(WIDTH, 1))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(options, index, replica):
    """`replica` is None under DDP, and in one process alone."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # Its imports are not the model's memory.
    before = peak_mib()
    live = LiveBytes() if options.live else None
    model = network = build(options.frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    turns = range(ROUND * (options.rounds + 1) + 1)
    if replica:
        replica.manage(model, optimizer)
        turns = replica.steps(len(turns))
    elif options.system == "ddp":
        network = torch.nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=4, gradient_as_bucket_view=True
        )
    inputs, starts = torch.randn(64, 8), []
    loader = replica.loader(inputs, batch_size=2) if options.system in DEALT else None
    for _ in turns:
        starts.append(time.monotonic())
        optimizer.zero_grad()
        for batch in replica.microbatches(loader) if loader else [inputs[:2]]:
            loss = network(batch).square().mean()
            loss.backward()
        if replica:
            replica.step(loss)
        else:
            optimizer.step()
    if index == 0:
        seconds = (starts[-1] - starts[ROUND]) / (ROUND * options.rounds)
        figures = {
            "system": options.system,
            "step_ms": round(seconds * 1e3),
            "peak_mib": round(peak_mib() - before),
        }
        if live:
            figures["live_mib"] = live.rise_mib
        torch.save(figures, options.folder / "figures")


def ddp_rank(rank, options):
    store = torch.distributed.FileStore(str(options.folder / "store"), PROCESSES)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=PROCESSES)
    train(options, rank, None)
    torch.distributed.destroy_process_group()


def replica_rank(options, replica):
    train(options, replica.index, replica)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("system", choices=["alone", "ddp", *SYNCS])
    parser.add_argument("--mbit", type=int, default=0, help="for the link that both processes share")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--frozen", action="store_true", help="train two small layers, but optimize all")
    parser.add_argument("--live", action="store_true", help="also measure live_mib")
    options = parser.parse_args()
    if options.mbit:
        limit_link(options.mbit)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.folder = Path(folder)
        if options.system == "alone":
            train(options, 0, None)
        elif options.system == "ddp":
            torch.multiprocessing.spawn(ddp_rank, (options,), nprocs=PROCESSES)
        else:
            sync = SYNCS[options.system]
            job = TrainingJob("job", partial(replica_rank, options), replicas=PROCESSES, sync=sync)
            otp.run(job, run_dir=options.folder / "run", console=False)
        show(torch.load(options.folder / "figures"))


if __name__ == "__main__":
    main()

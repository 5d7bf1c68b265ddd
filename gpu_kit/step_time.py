"""Times a step of examples/gpt.py's model on two processes: as DDP ranks, or as replicas.

    python -m gpu_kit.step_time SYSTEM[@MBIT] FOLDER [OPTIONS OF gpt.py]

SYSTEM is one of `SYSTEMS`. All do the same work on a fixed batch, and wait for the device at the end of each
step. A system is compared with its baseline, if that has been timed into the same FOLDER before.
With MBIT, the processes share a link of so many Mbit/s. That needs the namespaces that the kit makes for it.
"""

import json
import os
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import otptorch as otp
from benchmarks.sitting import limit_link
from examples import gpt
from gpu_kit.faults import require
from gpu_kit.report import note
from otptorch.training import DiLoCo, EveryStep, TrainingJob

PROCESSES = 2
WARM_UP_STEPS = 10
TIMED_STEPS = 40
STEPS = WARM_UP_STEPS + TIMED_STEPS
# NCCL prefers each of these ways to a socket, and a limit on the link would slow none of them.
SOCKETS_ONLY = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_NET": "Socket",
}


@dataclass(frozen=True)
class System:
    """One way to train. Without a `sync` it is plain PyTorch: DDP, or one process alone."""

    sync: EveryStep | DiLoCo | None = None
    baseline: str | None = "ddp"
    processes: int = PROCESSES
    collectives: str = "torchft"
    has_microbatches: bool = False
    # Whether only the embeddings and the head are trained, as when a model is fine-tuned.
    is_frozen: bool = False


SYSTEMS = {
    "alone": System(baseline=None, processes=1),
    "ddp": System(baseline=None),
    "torchft": System(EveryStep()),
    "native": System(EveryStep(), collectives="native"),
    "dealt": System(EveryStep(), has_microbatches=True),
    "exact": System(EveryStep(exact=True), has_microbatches=True),
    "bf16": System(EveryStep(wire_dtype=torch.bfloat16), has_microbatches=True),
    "diloco": System(DiLoCo(10), has_microbatches=True),
    "streaming": System(DiLoCo(10, fragments=2, delay=1), baseline="alone", has_microbatches=True),
    "ddp-frozen": System(baseline=None, is_frozen=True),
    "frozen": System(EveryStep(), baseline="ddp-frozen", is_frozen=True),
}


def prepare(system, options, device):
    model = gpt.GPT(options.width, options.layers, options.context).to(device)
    model.blocks.requires_grad_(not system.is_frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    samples = torch.randint(gpt.VOCABULARY, (options.batch_size, options.context + 1), device=device)
    return model, optimizer, samples


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def save_timing(path, moments, model, device):
    """`moments` are the ends of the steps."""
    timed = moments[WARM_UP_STEPS - 1 :]
    seconds = [after - before for before, after in pairwise(timed)]
    timing = {"mean": statistics.mean(seconds), "device": device.type}
    timing["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    timing["trained_bytes"] = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    if device.type == "cuda":
        timing["peak_mib"] = torch.cuda.max_memory_allocated(device) >> 20
    path.write_text(json.dumps(timing))


def plain_rank(rank, system, options, path):
    # These are the settings that a TrainingJob gives to replicas that share a host.
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    device = torch.device("cpu")
    backend = "gloo"
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        backend = "nccl"
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < PROCESSES:
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks of one host on one GPU.

    model, optimizer, samples = prepare(system, options, device)
    if system.processes > 1:
        store = dist.FileStore(str(path.with_suffix(".store")), PROCESSES)
        dist.init_process_group(backend, store=store, rank=rank, world_size=PROCESSES)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    moments = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        gpt.loss_of(model, samples, device).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        moments.append(now(device))
    if rank == 0:
        save_timing(path, moments, model, device)
    if dist.is_initialized():
        # If DDP outlived the group, it would hold the GIL while it waits for Gloo's threads, which need it.
        del model
        dist.destroy_process_group()


def replica_rank(system, options, path, replica):
    device = replica.device
    model, optimizer, samples = prepare(system, options, device)
    replica.manage(model, optimizer)
    loader = replica.loader(range(PROCESSES), batch_size=1)
    moments = []
    for _ in replica.steps(STEPS):
        optimizer.zero_grad()
        for _ in replica.microbatches(loader) if system.has_microbatches else range(1):
            loss = gpt.loss_of(model, samples, device)
            loss.backward()
        replica.average_gradients(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        replica.step(loss)
        moments.append(now(device))
    if replica.index == 0:
        save_timing(path, moments, model, device)


def time_replicas(system, options, path):
    # A step of one replica alone is not the one to time, and a restart would spoil the figure.
    job = TrainingJob(
        "step-time",
        partial(replica_rank, system, options, path),
        replicas=PROCESSES,
        min_replicas=PROCESSES,
        sync=system.sync,
        collectives=system.collectives,
        max_restarts=0,
        max_reallocations=0,
    )
    otp.run(job, run_dir=path.with_suffix(""))


def describe_hardware(processes, device_type):
    if device_type != "cuda":
        return "on the CPU"
    if torch.cuda.device_count() < processes:
        return "taking turns on one GPU, and syncing over loopback"
    return "with a GPU to each process"


def timing_path(logs, name):
    return Path(logs) / f"step-time-{name}.json"


def baseline_of(system, mbit):
    """The name under which its baseline is timed. One process alone uses no link."""
    if mbit and SYSTEMS[system.baseline].processes > 1:
        return f"{system.baseline}@{mbit}"
    return system.baseline


def note_ratios(timing, baseline, name):
    note(f"{timing['mean'] / baseline['mean']:.2f} times the step of `{name}`")
    if "peak_mib" in timing:
        note(f"{timing['peak_mib'] / baseline['peak_mib']:.2f} times its memory")


def main(name, logs, *model):
    system_name, _, mbit = name.partition("@")
    system = SYSTEMS[system_name]
    options = gpt.parse_options(model)
    path = timing_path(logs, name)
    if mbit:
        limit_link(int(mbit))
        os.environ.update(SOCKETS_ONLY)
    if system.sync is None:
        torch.multiprocessing.spawn(plain_rank, (system, options, path), nprocs=system.processes)
    else:
        time_replicas(system, options, path)

    timing = json.loads(path.read_text())
    note(f"{timing['mean'] * 1000:.1f} ms, the mean of {TIMED_STEPS}")
    if "peak_mib" in timing:
        note(f"{timing['peak_mib']} MiB of GPU memory at most")
    baseline = system.baseline and baseline_of(system, mbit)
    if baseline and timing_path(logs, baseline).exists():
        note_ratios(timing, json.loads(timing_path(logs, baseline).read_text()), baseline)
    if mbit:
        # The link is this run's own, so all that it has carried is ours.
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        note(f"{sent / STEPS / (1 << 20):.1f} MiB over the link for each step")
        require(sent > timing["trained_bytes"], "the syncs went round the link, so its limit did not count")
    hardware = describe_hardware(system.processes, timing["device"])
    note(f"{timing['parameters'] / 1e6:.1f} M parameters, {hardware}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times a step of examples/gpt.py's model on two processes: as DDP ranks, or as replicas.

    python -m gpu_kit.step_time SYSTEM FOLDER [OPTIONS OF gpt.py]

SYSTEM is ddp, torchft, native, dealt, exact, bf16, diloco or streaming.
Both sides do the same work on a fixed batch, and wait for the device at the end of each step. The
last five loop over `replica.microbatches`, on TorchFT's group.
"""

import json
import os
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist

import otptorch as otp
from examples import gpt
from gpu_kit.report import note
from otptorch.training import DiLoCo, EveryStep, TrainingJob

PROCESSES = 2
WARM_UP_STEPS = 10
TIMED_STEPS = 40
STEPS = WARM_UP_STEPS + TIMED_STEPS
DEALT = {
    "dealt": EveryStep(),
    "exact": EveryStep(exact=True),
    "bf16": EveryStep(wire_dtype=torch.bfloat16),
    "diloco": DiLoCo(10),
    "streaming": DiLoCo(10, fragments=2, delay=1),
}


def prepare(options, device):
    model = gpt.GPT(options.width, options.layers, options.context).to(device)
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
    if device.type == "cuda":
        timing["peak_mib"] = torch.cuda.max_memory_allocated(device) >> 20
    path.write_text(json.dumps(timing))


def ddp_rank(rank, options, path):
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
    store = dist.FileStore(str(path.with_suffix(".store")), PROCESSES)
    dist.init_process_group(backend, store=store, rank=rank, world_size=PROCESSES)

    model, optimizer, samples = prepare(options, device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    moments = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        gpt.loss_of(model, samples, device).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        moments.append(now(device))
    if rank == 0:
        save_timing(path, moments, model, device)
    dist.destroy_process_group()


def replica_rank(options, path, is_dealt, replica):
    device = replica.device
    model, optimizer, samples = prepare(options, device)
    replica.manage(model, optimizer)
    loader = replica.loader(range(PROCESSES), batch_size=1)
    moments = []
    for _ in replica.steps(STEPS):
        optimizer.zero_grad()
        for _ in replica.microbatches(loader) if is_dealt else range(1):
            loss = gpt.loss_of(model, samples, device)
            loss.backward()
        replica.average_gradients(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        replica.step(loss)
        moments.append(now(device))
    if replica.index == 0:
        save_timing(path, moments, model, device)


def time_replicas(group, options, path):
    # A step of one replica alone is not the one to time, and a restart would spoil the figure.
    job = TrainingJob(
        "step-time",
        partial(replica_rank, options, path, group in DEALT),
        replicas=PROCESSES,
        min_replicas=PROCESSES,
        sync=DEALT.get(group, EveryStep()),
        collectives="native" if group == "native" else "torchft",
        max_restarts=0,
        max_reallocations=0,
    )
    otp.run(job, run_dir=path.with_suffix(""))


def describe_hardware(device_type):
    if device_type != "cuda":
        return "on the CPU"
    if torch.cuda.device_count() < PROCESSES:
        return "that take turns on one GPU and sync over loopback"
    return "with a GPU each"


def main(group, logs, *model):
    options = gpt.parse_options(model)
    path = Path(logs) / f"step-time-{group}.json"
    if group == "ddp":
        torch.multiprocessing.spawn(ddp_rank, (options, path), nprocs=PROCESSES)
    else:
        time_replicas(group, options, path)

    timing = json.loads(path.read_text())
    note(f"{timing['mean'] * 1000:.1f} ms, the mean of {TIMED_STEPS}")
    if "peak_mib" in timing:
        note(f"{timing['peak_mib']} MiB of GPU memory at most")
    baseline = Path(logs) / "step-time-ddp.json"
    if group != "ddp" and baseline.exists():
        note(f"{timing['mean'] / json.loads(baseline.read_text())['mean']:.2f} times DDP's")
    hardware = describe_hardware(timing["device"])
    note(f"{timing['parameters'] / 1e6:.1f} M parameters, {PROCESSES} processes {hardware}")


if __name__ == "__main__":
    main(*sys.argv[1:])

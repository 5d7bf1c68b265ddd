"""The workload of recovery.py: an ordinary training script that knows no supervisor.

With TORCHFT_LIGHTHOUSE set it is a TorchFT replica. Without, it is DDP with a checkpoint.
A sleep stands for the accelerator's time, so that several replicas fit on two cores.
If torch sees a GPU, the model is there, and the replicas sync with NCCL.
Each committed step appends a line to LOG: time, replica, step, pid, checksum of the weights.
BALLAST_MIB adds that much state to heal, every page of which changes at every step.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS = 0.1
CHECKPOINT_EVERY = 20


def main(log_path):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    ballast = torch.zeros(int(os.environ.get("BALLAST_MIB", 0)) << 18, device=device)

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "ballast": ballast}

    def load(saved):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        ballast.copy_(saved["ballast"])

    def backward(network, replica, step):
        batch = torch.randn(32, 128, generator=torch.Generator().manual_seed(step * 1000 + replica))
        batch = batch.to(device)
        time.sleep(STEP_SECONDS)
        (network(batch) - batch[:, :1].sin()).square().mean().backward()

    def commit(replica, step):
        optimizer.step()
        pages = ballast[::1024].add_(1)
        checksum = sum(t.detach().double().sum().item() for t in [pages, *model.parameters()])
        with Path(log_path).open("a") as log:
            log.write(f"{time.time()} {replica} {step} {os.getpid()} {checksum!r}\n")

    if "TORCHFT_LIGHTHOUSE" in os.environ:
        import torchft

        if not dist.is_initialized():  # Ray Train has done it already.
            dist.init_process_group("gloo")
        replica = int(os.environ["REPLICA_GROUP_ID"])
        backend = torchft.ProcessGroupNCCL if device == "cuda" else torchft.ProcessGroupGloo
        group = backend(timeout=timedelta(seconds=5))  # As in TorchFT's own example.
        manager = torchft.Manager(group, load, state, min_replica_size=1, replica_id=f"replica_{replica}")
        while True:
            manager.start_quorum()
            optimizer.zero_grad()
            backward(model, replica, manager.current_step())
            gradients = [p.grad for p in model.parameters()]
            flat = torch.nn.utils.parameters_to_vector(gradients)
            manager.allreduce(flat).wait()
            torch.nn.utils.vector_to_parameters(flat, gradients)
            if manager.should_commit():
                commit(replica, manager.current_step())

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store, replica, world = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=replica, world_size=world)
    checkpoint, partial, step = Path(f"{log_path}.pt"), Path(f"{log_path}.partial"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        load(saved)
        step = saved["step"]
    network = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        optimizer.zero_grad()
        backward(network, replica, step)
        step += 1
        commit(replica, step)
        if replica == 0 and step % CHECKPOINT_EVERY == 0:
            torch.save(state() | {"step": step}, partial)
            partial.replace(checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])

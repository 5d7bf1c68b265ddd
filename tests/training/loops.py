"""A hand-written training loop with places for tests to make trouble. It imports torch only in a rank."""

import time
from functools import partial
from pathlib import Path

from otptorch.training import TrainingJob
from tests.training import probes

SAMPLES, BATCH = 4096, 4


def train(
    replica,
    *,
    steps=None,
    epochs=None,
    samples=SAMPLES,
    before=None,
    during=None,
    workers=0,
    per_step=None,
    seed=None,
    ballast=0,
    frozen=0,
    pause=0.01,
    has_enough=lambda replica: Path("enough").exists() and replica.size == 1,
):
    """Without `steps` or `epochs` it trains until the file `enough` appears.

    With `per_step` it is a loop over microbatches, and otherwise over batches.
    """
    import torch
    import torch.distributed as dist

    probes.watch_state(probes.describe)
    torch.manual_seed(1000 * replica.attempt + replica.index if seed is None else seed)  # No two start alike.
    network = model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    model.register_buffer("ballast", torch.zeros(ballast))
    if frozen:
        model.frozen = torch.nn.Parameter(torch.randn(frozen), requires_grad=False)
    model.to(replica.device)
    if replica.size > 1:
        dist.init_process_group("gloo")
        network = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100_000)  # Always warming up.
    inputs = torch.randn(samples, 8, generator=torch.Generator().manual_seed(0))
    loader = replica.loader(
        torch.utils.data.TensorDataset(torch.arange(samples), inputs), BATCH, num_workers=workers
    )
    replica.manage(model, optimizer, scheduler=scheduler)
    if before:
        before(replica)

    def backward(ids, batch):
        probes.note(
            "read", replica=replica.index, rank=replica.rank, step=replica.steps_done + 1, ids=ids.tolist()
        )
        time.sleep(pause)
        batch = batch.to(replica.device)
        loss = (network(batch + torch.randn_like(batch) / 100) - batch[:, :1].sin()).square().mean()
        if during and (scale := during(replica)) is not None:
            loss = loss * scale
        loss.backward()
        return loss

    steps = steps or (None if epochs else 10**9)
    for turn in replica.steps(steps) if per_step else replica.batches(loader, steps=steps, epochs=epochs):
        optimizer.zero_grad()
        if per_step:
            for microbatch in replica.microbatches(loader, per_step=per_step):
                replica.log(loss=backward(*microbatch))
            replica.step()
        else:
            replica.step(backward(*turn))
        scheduler.step()
        if has_enough(replica):
            break
    replica.finish()
    probes.note(
        "ended", replica=replica.index, step=replica.steps_done, weights=probes.digest([*model.parameters()])
    )


def loop_job(loop=None, **options):
    return TrainingJob("job", partial(train, **(loop or {})), **{"replicas": 3, "max_restarts": 50} | options)


def finish(run):
    (run.folder / "enough").touch()
    return run.wait()

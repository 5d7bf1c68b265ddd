"""A small regression in a loop that keeps its counts, its best loss and its patience in plain variables."""

import math

import accelerate
import common
import torch
from common import OPTIONS
from torch.utils.data import DataLoader

from otptorch.integrations.accelerate import Accelerator


class Notes(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "notes", False, None

    def log(self, values, step):
        common.note("logs", step=step, **values)


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def evaluate(accelerator, model, loader):
    model.eval()
    with torch.no_grad():
        errors = [accelerator.gather_for_metrics((model(x) - y) ** 2) for x, y in loader]
    model.train()
    return torch.cat(errors).mean().item()


def set_up():
    project = accelerate.utils.ProjectConfiguration("out", automatic_checkpoint_naming=True)
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=OPTIONS.get("accumulates", 2),
        log_with=Notes(),
        project_config=project,
        dataloader_config=accelerate.DataLoaderConfiguration(
            use_seedable_sampler=OPTIONS.get("seedable", False)
        ),
        **OPTIONS.get("arguments", {}),
    )
    accelerator.init_trackers("test")
    torch.manual_seed(0)
    model = common.network()
    data = common.regression(OPTIONS.get("samples", 53), 1)
    if OPTIONS.get("streams"):
        loader = DataLoader(common.Stream(data), OPTIONS["batch"])
    else:
        loader = DataLoader(data, OPTIONS["batch"], shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    prepared = accelerator.prepare(model, optimizer, loader, DataLoader(common.regression(20, 2), 5))
    return accelerator, optimizer, *prepared


def with_accumulation():
    accelerator, raw_optimizer, model, optimizer, loader, held_out = set_up()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(raw_optimizer, 40 * accelerator.num_processes)
    schedule = accelerator.prepare(schedule)
    first_epoch, skipped, step = OPTIONS.get("resumes_at", (0, 0, 0))
    if step:
        accelerator.load_state(OPTIONS["resumes"])
        accelerator.project_configuration.iteration = 100
    best, misses = math.inf, 0
    for epoch in range(first_epoch, OPTIONS.get("epochs", 8)):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
            with accelerator.accumulate(model):
                common.in_step(step + 1)
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                accelerator.log({"lr": schedule.get_last_lr()[0]}, step=step)
                if step % 5 == 0:
                    accelerator.save_state()
                if step == OPTIONS.get("triggers_at") and common.REPLICA == common.IS_REPLICATED:
                    accelerator.set_trigger()
            if accelerator.check_trigger():
                break
        skipped = 0
        loss = evaluate(accelerator, model, held_out)
        misses = 0 if loss < 0.7 * best else misses + 1
        best = min(best, loss)
        if misses == OPTIONS.get("patience"):
            break
    end(accelerator, model, step=step, epoch=epoch, best=best)


def with_a_step_in_each_turn():
    """Nothing here knows of accumulation: it clears, clips and schedules by itself in each turn."""
    accelerator, raw_optimizer, model, optimizer, loader, _ = set_up()
    schedule = torch.optim.lr_scheduler.StepLR(raw_optimizer, 1, gamma=0.95)
    step = 0
    for _ in range(4):
        for batch in loader:
            common.in_step(schedule.last_epoch + 1)
            model.zero_grad()
            accelerator.backward(loss_of(model, batch))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if not OPTIONS.get("skips_steps") or step % 2:
                optimizer.step()
            schedule.step()
            step += 1
    end(accelerator, model, lr=schedule.get_last_lr()[0])


def end(accelerator, model, **counts):
    accelerator.end_training()
    if OPTIONS.get("dies_after"):
        common.die_once("after training", replica=0)
    if accelerator.is_main_process:
        common.note("main", **counts)
    common.save_weights(model)
    common.note("ends", **counts)


with_a_step_in_each_turn() if OPTIONS.get("accumulates") == 1 else with_accumulation()

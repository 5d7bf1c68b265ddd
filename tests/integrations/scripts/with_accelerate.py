"""A small regression in a loop that keeps its counts, its best loss and its patience in plain variables."""

import contextlib
import math

import accelerate
import common
import stand_ins
import torch
from common import OPTIONS
from torch.utils.data import DataLoader

from otptorch.integrations.accelerate import Accelerator


class Notes(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "notes", False, None

    def log(self, values, step):
        common.note("logs", step=step, **values)


def loss_of(accelerator, model, batch):
    if OPTIONS.get("masks"):
        loss, count = common.masked_loss(model(batch[0]), batch[1])
        return accelerator.weigh(loss, count) if OPTIONS.get("weighs") else loss
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def evaluate(accelerator, model, loader):
    model.eval()
    with torch.no_grad():
        errors = [accelerator.gather_for_metrics((model(x) - y) ** 2) for x, y in loader]
    model.train()

    def errors_of(batch):
        common.note("shared")
        return (model(batch[0]) - batch[1]) ** 2

    torch.testing.assert_close(accelerator.evaluate(loader, errors_of), torch.cat(errors))
    return torch.cat(errors).mean().item()


def set_up():
    project = accelerate.utils.ProjectConfiguration("out", automatic_checkpoint_naming=True)
    arguments = {}
    if "fsdp" in OPTIONS:
        stand_ins.fsdp_as_on_gpus()
        arguments["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=OPTIONS["fsdp"])
    accelerator = Accelerator(
        cpu=common.DEVICE == "cpu",
        gradient_accumulation_steps=OPTIONS.get("accumulates", 1 if OPTIONS.get("steps_each_turn") else 2),
        log_with=Notes(),
        project_config=project,
        dataloader_config=accelerate.DataLoaderConfiguration(
            use_seedable_sampler=OPTIONS.get("seedable", False)
        ),
        **arguments,
    )
    if OPTIONS.get("fp16"):
        stand_ins.fp16_as_on_a_gpu(accelerator)
    if OPTIONS.get("guards") and accelerator.is_main_process:
        accelerator.print("This is the set-up that only the main process does.")
    accelerator.init_trackers("test")
    torch.manual_seed(0)
    model = common.network()
    data = common.regression(OPTIONS.get("samples", 53), 1)
    if OPTIONS.get("streams"):
        loader = DataLoader(common.Stream(data), OPTIONS["batch"])
    else:
        loader = DataLoader(data, OPTIONS["batch"], shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    prepared = accelerator.prepare(model, optimizer, loader, DataLoader(common.regression(23, 2), 5))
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
                accelerator.backward(loss_of(accelerator, model, batch))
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
        if OPTIONS.get("guards") and accelerator.is_main_process:
            common.note("guarded", epoch=epoch, loss=loss, sum=next(model.parameters()).sum().item())
        misses = 0 if loss < 0.7 * best else misses + 1
        best = min(best, loss)
        if misses == OPTIONS.get("patience"):
            break
    end(accelerator, model, step=step, epoch=epoch, best=best)


def with_a_step_in_each_turn():
    """It clears, clips and schedules by itself in each turn.

    Unless it is `wrapped`, it also counts its turns, names its checkpoints by that count, and stops by it.
    """
    accelerator, raw_optimizer, model, optimizer, loader, _ = set_up()
    schedule = torch.optim.lr_scheduler.StepLR(raw_optimizer, 1, gamma=0.95)
    is_wrapped, turns = OPTIONS.get("wrapped"), 0
    for _ in range(4):
        for batch in loader:
            common.in_step(schedule.last_epoch + 1)
            model.zero_grad()
            with accelerator.accumulate(model) if is_wrapped else contextlib.nullcontext():
                accelerator.backward(loss_of(accelerator, model, batch))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            turns += 1
            if not is_wrapped and turns % 4 == 0 and accelerator.sync_gradients:
                accelerator.save_model(model, f"turn {turns}")
            if not is_wrapped and turns == 26:
                break
    end(accelerator, model, lr=schedule.get_last_lr()[0])


def end(accelerator, model, **counts):
    if "fsdp" in OPTIONS:
        common.save_weights(model)  # FSDP needs the process group for that, which ends with the training.
    accelerator.end_training()
    if OPTIONS.get("dies_after"):
        common.die_once("after training", replica=0)
    if accelerator.is_main_process:
        common.note("main", **counts)
    if "fsdp" not in OPTIONS:
        common.save_weights(model)
    common.note("ends", **counts)


with_a_step_in_each_turn() if OPTIONS.get("steps_each_turn") else with_accumulation()

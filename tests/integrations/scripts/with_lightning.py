"""A small regression, with a schedule by steps, one by validation loss, and checkpoints of the best."""

import common
import lightning
import torch
import torchmetrics
from common import OPTIONS
from lightning.pytorch import callbacks, loggers, plugins
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader

from otptorch.integrations.lightning import ModelParallelStrategy, Strategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()
        self.error = torchmetrics.MeanAbsoluteError()
        self.others = torchmetrics.MetricCollection({"squared": torchmetrics.MeanSquaredError()})

    def configure_model(self):
        if OPTIONS.get("fsdp") and not isinstance(self.network, FSDPModule):
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def training_step(self, batch):
        common.in_step(self.global_step + 1)
        loss = self.loss(batch)
        if OPTIONS.get("masks"):
            loss, count = common.masked_loss(self.network(batch[0]), batch[1])
        if OPTIONS.get("weighs"):
            loss = self.trainer.strategy.weigh(loss, count)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self.loss(batch), sync_dist=True)
        if self.trainer.validating:
            common.note("validated")
            self.log("batch_error", self.error(self.network(batch[0]), batch[1]), sync_dist=True)
            self.log("error", self.error)
            self.others.update(self.network(batch[0]), batch[1])
            self.log_dict(self.others)

    def on_validation_end(self):
        if self.trainer.is_global_zero and self.trainer.validating:
            common.note("guarded", epoch=self.current_epoch)

    test_step = validation_step

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            common.note("logs", epoch=self.current_epoch, batch=batch_idx, step=self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)
        steps = OPTIONS.get("schedule") or self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        by_loss = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        return [optimizer], [
            {"scheduler": by_step, "interval": "step"},
            {"scheduler": by_loss, "monitor": "held_out"},
        ]


lightning.seed_everything(0)
model = Regression()
best = callbacks.ModelCheckpoint(monitor="held_out", save_top_k=OPTIONS.get("keeps", 2), save_last=True)
others = [callbacks.EarlyStopping("held_out", *OPTIONS["stops"])] if "stops" in OPTIONS else []
if OPTIONS.get("averages"):
    others.append(callbacks.WeightAveraging())
if OPTIONS.get("tqdm"):
    others.append(callbacks.TQDMProgressBar())
usual = {
    "accelerator": common.DEVICE,
    "max_epochs": 6,
    "accumulate_grad_batches": 2,
    "gradient_clip_val": 0.5,
}
sharing = {"share_validation": OPTIONS.get("shares", False)}
if OPTIONS.get("fsdp"):
    usual["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, **sharing)
elif not OPTIONS.get("is_stock"):
    usual["strategy"] = Strategy(**sharing)
if OPTIONS.get("scales"):
    # The first steps overflow, and so does one after each doubling of the scale.
    scaler = torch.amp.GradScaler(common.DEVICE, init_scale=2.0**22, growth_interval=1000)
    usual["plugins"] = [plugins.MixedPrecision("16-mixed", common.DEVICE, scaler)]
trainer = lightning.Trainer(
    callbacks=[best, *others],
    logger=loggers.CSVLogger("out"),
    log_every_n_steps=1,
    enable_model_summary=False,
    **usual | OPTIONS.get("arguments", {}),
)
data = common.regression(OPTIONS.get("samples", 53), 1)
if OPTIONS.get("streams"):
    loader = DataLoader(common.Stream(data), OPTIONS["batch"])
else:
    loader = DataLoader(data, OPTIONS["batch"], shuffle=True, num_workers=OPTIONS.get("workers", 0))
held_out = DataLoader(common.regression(18, 2), 5)
if OPTIONS.get("guards") and trainer.is_global_zero:
    print("This is the set-up that only the first process does.")
trainer.fit(model, loader, held_out, ckpt_path=OPTIONS.get("resumes"))
if OPTIONS.get("dies_after"):
    common.die_once("after training", replica=0)
common.save_weights(model)
(result,) = trainer.test(model, held_out, ckpt_path="best", verbose=False)
common.note(
    "ends", step=trainer.global_step, epoch=trainer.current_epoch, best=best.best_model_path, **result
)

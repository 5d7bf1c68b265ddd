"""Two networks that are trained in turn, as in a GAN, but with no random numbers."""

import common
import lightning
import torch
from common import OPTIONS
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from otptorch.integrations.lightning import Strategy


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = common.network(), torch.nn.Linear(2, 1)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        x, real = batch
        step = self.trainer.fit_loop.total_batch_idx + 1
        for_critic, for_generator = self.optimizers()
        if not OPTIONS.get("dies_between"):
            common.in_step(step)
        fake = self.generator(x)
        with self.toggled_optimizer(for_critic):
            for_critic.zero_grad()
            self.manual_backward(softplus(-self.critic(real)).mean())
            self.manual_backward(softplus(self.critic(fake.detach())).mean())
            if OPTIONS.get("clips_by_hand"):
                torch.nn.utils.clip_grad_norm_(self.critic.parameters(), 0.1)
            if OPTIONS.get("accumulates") and not batch_idx % 2:
                return
            for_critic.step()
        common.in_step(step)
        if batch_idx % 3 != 1:
            for_generator.zero_grad()
            self.manual_backward(softplus(-self.critic(fake)).mean())
            self.clip_gradients(for_generator, gradient_clip_val=0.1)
            for_generator.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(each.parameters(), 0.2, 0.5) for each in (self.critic, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.95)]


lightning.seed_everything(0)
model = Adversaries()
several = {"find_unused_parameters": True} if "devices" in OPTIONS.get("arguments", {}) else {}
trainer = lightning.Trainer(
    accelerator=common.DEVICE,
    strategy="auto" if OPTIONS.get("is_stock") else Strategy(**several),
    logger=False,
    enable_model_summary=False,
    **{"max_steps": 36} | OPTIONS.get("arguments", {}),
)
data = common.regression(OPTIONS.get("samples", 50), 1)
trainer.fit(model, DataLoader(data, OPTIONS["batch"], shuffle=True))
common.save_weights(model)
common.note("ends", step=trainer.global_step, epoch=trainer.current_epoch)

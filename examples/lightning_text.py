"""A recurrent network that learns the next byte of the language reference that comes with Python.

    otptorch launch --replicas 2 --run-dir run examples/lightning_text.py
    otptorch inject run kill --replica 0    # from another terminal, once it trains

Its logs and its best checkpoint go to lightning_logs.
"""

import argparse
import pydoc_data.topics

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from otptorch.integrations.lightning import Strategy

LENGTH = 65
HELD_OUT_SAMPLES = 128


class NextByte(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(256, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def loss(self, text):
        states, _ = self.memory(self.embedding(text[:, :-1]))
        return nn.functional.cross_entropy(self.head(states).transpose(1, 2), text[:, 1:])

    def training_step(self, text):
        loss = self.loss(text)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, text):
        self.log("held_out", self.loss(text), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--width", type=int, default=128)
options = parser.parse_args()

lightning.seed_everything(0)
reference = torch.tensor(list("\n".join(pydoc_data.topics.topics.values()).encode()))
samples = reference.unfold(0, LENGTH, LENGTH)
trainer = lightning.Trainer(
    strategy=Strategy(),  # The one line that is otptorch's.
    max_epochs=options.epochs,
    gradient_clip_val=1.0,
    callbacks=[ModelCheckpoint(monitor="held_out"), EarlyStopping("held_out")],
)
trainer.fit(
    NextByte(options.width),
    DataLoader(samples[HELD_OUT_SAMPLES:], batch_size=32, shuffle=True),
    DataLoader(samples[:HELD_OUT_SAMPLES], batch_size=32),
)

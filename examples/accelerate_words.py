"""Word vectors, learned by guessing each word of Python's language reference from its neighbours.

    otptorch launch --replicas 2 --run-dir run examples/accelerate_words.py
    otptorch inject run kill --replica 0    # from another terminal, once it trains

The best model goes to words/model.safetensors.
"""

import argparse
import math
import pydoc_data.topics
import re
from collections import Counter

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from otptorch.integrations.accelerate import Accelerator  # In place of accelerate.Accelerator.

WORDS = 1000
WIDTH = 32
HELD_OUT_SAMPLES = 2048

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
text = re.findall(r"[a-z]+", " ".join(pydoc_data.topics.topics.values()).lower())
numbers = {word: number for number, (word, _) in enumerate(Counter(text).most_common(WORDS))}
windows = torch.tensor([numbers[word] for word in text if word in numbers]).unfold(0, 5, 1)
dataset = TensorDataset(windows[:, [0, 1, 3, 4]], windows[:, 2])
training, held_out = random_split(dataset, [len(dataset) - HELD_OUT_SAMPLES, HELD_OUT_SAMPLES])

model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Flatten(), nn.Linear(4 * WIDTH, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader, held_out = DataLoader(training, 128, shuffle=True), DataLoader(held_out, 16)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader) // 2)
model, optimizer, loader, held_out, schedule = accelerator.prepare(
    model, optimizer, loader, held_out, schedule
)


def losses_of(batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


best = math.inf
for epoch in range(options.epochs):
    for neighbours, word in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(neighbours), word))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    loss = accelerator.evaluate(held_out, losses_of).mean().item()  # The replicas share this pass.
    accelerator.print(f"epoch {epoch}: held-out loss {loss:.3f}")
    if loss < best:
        best = loss
        accelerator.save_model(model, "words")
accelerator.end_training()

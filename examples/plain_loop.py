from itertools import islice

import torch
from torch.utils.data import DataLoader, TensorDataset


def train():
    inputs = torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs[:, :1].sin())
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = iter(DataLoader(dataset, batch_size=16, shuffle=True))
    for _ in range(200):
        optimizer.zero_grad()
        for x, y in islice(loader, 6):
            loss = torch.nn.functional.mse_loss(model(x), y)
            (loss / 6).backward()
        optimizer.step()


train()

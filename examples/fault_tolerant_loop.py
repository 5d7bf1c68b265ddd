import torch
from torch.utils.data import TensorDataset

import otptorch as otp
from otptorch.training import TrainingJob


def train(replica):
    inputs = torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs[:, :1].sin())
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    replica.manage(model, optimizer)
    loader = replica.loader(dataset, batch_size=16)
    for _ in replica.steps(200):
        optimizer.zero_grad()
        for x, y in replica.microbatches(loader, per_step=6):
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            replica.log(loss=loss)
        replica.step()


otp.run(TrainingJob("sine", train, replicas=3))

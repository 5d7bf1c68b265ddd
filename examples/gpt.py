"""A small GPT that trains on several replicas, and carries on when one of them fails.

    python examples/gpt.py
    python examples/gpt.py --kill-after 50

It reads bytes, by default those of the language reference that comes with Python, so it downloads nothing.
It uses GPUs if there are any, and replicas share one if there are too few.
"""

import argparse
import math
import pydoc_data.topics
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import otptorch as otp
from otptorch.training import Checkpoints, EveryStep, Faults, Timeouts, TrainingJob

VOCABULARY = 256
HEAD_WIDTH = 32
WARM_UP_STEPS = 20
HELD_OUT_SAMPLES = 64


class Block(nn.Module):
    """Causal self-attention and then a feed-forward layer, each added to its own input."""

    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, length, width = x.shape
        qkv = self.qkv(x).view(batch, length, 3, -1, HEAD_WIDTH)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    """Gives, for each byte of its input, the logits of the byte that follows."""

    def __init__(self, width, layers, context):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.blocks(x))


def read_text(path):
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values()).encode()
    return path.read_bytes()


def split_samples(text, context):
    """Returns samples to train on, and a few from the last tenth of the text, which training never sees."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    boundary = len(tokens) * 9 // 10
    training = tokens[:boundary].unfold(0, context + 1, 1)
    held_out = tokens[boundary:].unfold(0, context + 1, 1)
    stride = math.ceil(len(held_out) / HELD_OUT_SAMPLES)
    return TensorDataset(training), held_out[::stride]


def loss_of(model, samples, device):
    samples = samples.to(device).long()
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        logits = model(samples[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), samples[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, held_out, device, step):
    model.eval()
    loss = loss_of(model, held_out, device).item()
    model.train()
    print(f"step {step} on {device.type}: held-out loss {loss:.6f}", flush=True)


def warm_up_then_decay(steps, step):
    """The share of the full learning rate to use at `step`: a linear rise, and a cosine down to a tenth."""
    warm_up = min(1.0, (step + 1) / WARM_UP_STEPS)
    decay = 0.55 + 0.45 * math.cos(math.pi * min(1.0, step / steps))
    return warm_up * decay


def export(model, shape, path):
    """Writes a file for `torch.load`. It takes its name only once it is whole."""
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.partial")
    torch.save({"shape": shape, "weights": weights}, unfinished)
    unfinished.replace(path)
    print(f"exported the model to {path}", flush=True)


def train(options, replica):
    """Runs in each replica, and again from the top whenever that replica restarts."""
    device = replica.device
    torch.manual_seed(options.seed)
    torch.use_deterministic_algorithms(options.exact)
    dataset, held_out = split_samples(read_text(options.text), options.context)
    shape = {"width": options.width, "layers": options.layers, "context": options.context}
    model = GPT(**shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(warm_up_then_decay, options.steps))

    # A restarted replica gets all of this from a peer, with the step and its place in the data.
    replica.manage(model, optimizer, scheduler=scheduler)
    loader = replica.loader(dataset, options.batch_size)

    for step in replica.steps(options.steps):
        # Heals happen between turns, so at the top of a turn every replica has the same weights.
        if step % options.evaluate_every == 0:
            evaluate(model, held_out, device, step)
        optimizer.zero_grad()
        # The replicas share these out. If one dies, the others are given its share.
        for (samples,) in replica.microbatches(loader, per_step=options.microbatches):
            loss = loss_of(model, samples, device)
            loss.backward()
            replica.log(loss=loss)
        # The gradients are now the mean over all of the step's microbatches, on every replica.
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        replica.log(gradient_norm=norm, lr=scheduler.get_last_lr()[0])
        replica.step()
        scheduler.step()

    evaluate(model, held_out, device, replica.steps_done)
    if replica.index == 0:
        export(model, shape, options.export)


def positive(word):
    number = int(word)
    if number < 1:
        raise argparse.ArgumentTypeError(f"{word} is too small. Use 1 or more.")
    return number


def parse_options(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a file to learn from")
    add("--width", type=positive, default=128, help=f"a multiple of {HEAD_WIDTH}")
    add("--layers", type=positive, default=2)
    add("--context", type=positive, default=64, help="bytes in a sample")
    add("--batch-size", type=positive, default=16, help="samples in a microbatch")
    add("--microbatches", type=positive, help="in a step (default: one for each replica)")
    add("--exact", action="store_true", help="make the model the same to the last bit, whatever fails")
    add("--seed", type=int, default=0)
    add("--lr", type=float, default=2e-3)
    add("--steps", type=positive, default=300)
    add("--evaluate-every", type=positive, default=100, metavar="STEPS")
    add("--export", type=Path, default=Path("outputs/gpt.pt"), metavar="FILE")
    add("--replicas", type=positive, default=2)
    add("--min-replicas", type=positive, default=1, help="with fewer, the rest wait")
    add("--collectives", choices=["torchft", "native"], default="torchft", help="native needs a GPU")
    add("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--hang-timeout", type=float, metavar="SECONDS", help="by default it is learned from the run")
    add("--kill-after", type=positive, metavar="STEP", help="kill a replica, to watch it heal")
    add("--run-dir", type=Path)
    options = parser.parse_args(words)

    if options.width % HEAD_WIDTH:
        parser.error(f"--width is {options.width}. Use a multiple of {HEAD_WIDTH}.")
    try:
        size = len(read_text(options.text))
    except OSError as error:
        parser.error(f"cannot read --text {options.text}: {error.strerror}")
    needed = 10 * (options.context + 1) + 2 * options.batch_size * options.replicas
    if size < needed:
        parser.error(f"the text has {size} bytes. Use one of at least {needed}, or a shorter --context.")
    return options


def make_job(options):
    checkpoints = None
    if options.checkpoints:
        checkpoints = Checkpoints(options.checkpoints, every=100)
    faults = None
    if options.kill_after:
        faults = Faults(every=0, kinds=["kill"], after_step=options.kill_after, limit=1)
    return TrainingJob(
        "gpt",
        partial(train, options),
        replicas=options.replicas,
        min_replicas=options.min_replicas,
        sync=EveryStep(exact=options.exact),
        collectives=options.collectives,
        checkpoints=checkpoints,
        env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if options.exact else None,  # For deterministic kernels.
        timeouts=Timeouts(hang=options.hang_timeout),
        faults=faults,
    )


if __name__ == "__main__":
    options = parse_options()
    otp.run(make_job(options), run_dir=options.run_dir)

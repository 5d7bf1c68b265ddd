"""`otptorch export`: a checkpoint's model, for a program that has no otptorch."""

import argparse
from pathlib import Path

from otptorch.cli.options import Commands
from otptorch.training.state.checkpoint.folder import Unusable
from otptorch.tree.exits import SpecError
from otptorch.views.display.terminal import plain
from otptorch.views.formatting import count, size, some


def add_to(commands: Commands) -> None:
    summary = "write a checkpoint's model as safetensors"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.set_defaults(perform=export)
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="a step-* folder, or a job's for its newest"
    )
    parser.add_argument("out", type=Path, metavar="OUT.safetensors", help="the file to write")


def export(options: argparse.Namespace) -> None:
    # That module imports torch, which no other command should have to wait for.
    from otptorch.training.state.checkpoint.export import export

    try:
        done = export(options.checkpoint.expanduser(), options.out.expanduser())
    except Unusable as error:
        raise SpecError(f"export: {error}.") from None
    except OSError as error:
        raise SpecError(
            f"export: cannot read {options.checkpoint} or write {options.out}: {error.strerror}. "
            "Check both paths, and that the disk has room."
        ) from None
    amount = f"{count(done.tensors, 'tensor')}, {size(done.bytes)}"
    print(plain(f"wrote the model of {done.checkpoint} to {options.out}: {amount}"))
    if done.left_out:
        print(plain(f"left out what is not a tensor: {some(done.left_out, 8)}"))
    if done.differing:
        print(plain(f"took the first rank's, since the ranks' differ: {some(done.differing, 8)}"))

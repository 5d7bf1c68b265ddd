"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from otptorch.cluster import Local

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = object

ALLOCATORS = {"local": Local}


def add_run_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run-dir",
        "--run_dir",
        type=Path,
        metavar="DIR",
        help="where the journal and each process's output go (default: a new folder in ./runs)",
    )


def add_on(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on", choices=ALLOCATORS, default="local", help="where to get hosts (default: local)"
    )

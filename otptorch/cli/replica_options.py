"""The flags of `otptorch launch` that torchrun lacks because they are about replicas."""

import argparse
from collections.abc import Callable
from typing import Any


def add_flags(add: Callable[..., None]) -> None:
    """`add` takes a flag's name without its dashes, and then what argparse's `add_argument` takes."""
    add("replicas", type=int, metavar="R", help="run R replicas of a TorchFT script, with a Lighthouse")
    add("min-replicas", type=int, default=1, metavar="N", help="train only with at least this many")
    add("standby", action="store_true", help="with --replicas: keep ranks that have set up, to take over")


def job_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """What those flags give to TrainingJob."""
    return {"replicas": options.replicas, "min_replicas": options.min_replicas, "standby": options.standby}

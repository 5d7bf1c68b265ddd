"""Options that several commands share."""

import argparse
import dataclasses
import json
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeAlias, get_args, get_origin

from otptorch.cluster import Allocator, Kubernetes, Local, SkyPilot, Slurm
from otptorch.tree.checks import check_choice
from otptorch.tree.exits import SpecError

# What `add_subparsers` returns. Its class is generic only for a type checker.
if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = object

# By the value of --on.
ALLOCATORS: dict[str, type[Allocator]] = {
    "local": Local,
    "slurm": Slurm,
    "kubernetes": Kubernetes,
    "skypilot": SkyPilot,
}


def add_existing_run_dir(parser: argparse.ArgumentParser) -> None:
    """For a command that looks at a run, or talks to it."""
    parser.add_argument(
        "run_dir", type=Path, metavar="RUN_DIR", help="the run's folder, as its first line names it"
    )


def add_run_dir(parser: argparse.ArgumentParser) -> None:
    """For a command that starts a run. Like torchrun's flags, it may be spelt with an underscore."""
    parser.add_argument(
        "--run-dir",
        "--run_dir",
        type=Path,
        metavar="DIR",
        help="where the journal and each process's output go (default: a new folder in ./runs)",
    )


def add_on(parser: argparse.ArgumentParser) -> None:
    """Add --on and --set, from which `allocator` makes an allocator."""
    parser.add_argument(
        "--on", choices=ALLOCATORS, default="local", help="where to get hosts (default: local)"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting of --on, such as partition=gpu or image=...; a list or a mapping is JSON",
    )


def allocator(options: argparse.Namespace) -> Allocator:
    """The allocator that --on and --set describe. Raises SpecError for a setting that is wrong or missing."""
    kind = ALLOCATORS[options.on]
    types = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    settings: dict[str, Any] = {}
    for setting in options.set:
        name, has_value, text = setting.partition("=")
        name = name.replace("-", "_")
        check_choice(f"--on {options.on}", "setting", name, types)
        if not has_value:
            raise SpecError(f"--set {setting} has no value. Write --set {setting}=VALUE.")
        settings[name] = _value(text, types[name])
    for field in dataclasses.fields(kind):
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and field.name not in settings:
            raise SpecError(f"--on {options.on} needs its {field.name}. Add --set {field.name}=VALUE.")
    return kind(**settings)


def _value(text: str, annotation: object) -> object:
    """A setting's value: its text if the field takes text, and otherwise that read as JSON.

    What is not JSON stays text, so that the allocator's own check can say what is wrong with it.
    """
    takes_text = annotation is str or (get_origin(annotation) is UnionType and str in get_args(annotation))
    if takes_text and not text.startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text

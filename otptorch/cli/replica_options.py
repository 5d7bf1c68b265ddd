"""The flags of `otptorch launch` that torchrun lacks because they are about replicas."""

import argparse
from collections.abc import Callable
from typing import Any

from otptorch.training.settings import Checkpoints, DiLoCo, EveryStep, LocalSGD, Sync
from otptorch.tree.exits import SpecError

# By the value of --sync. Only the modes that sync in rounds take --sync-every.
_EVERY_STEP = {"every-step": EveryStep(), "exact": EveryStep(exact=True)}
_IN_ROUNDS: dict[str, Callable[..., Sync]] = {"local-sgd": LocalSGD, "diloco": DiLoCo}


def add_flags(add: Callable[..., None]) -> None:
    """`add` takes a flag's name without its dashes, and then what argparse's `add_argument` takes."""
    add(
        "replicas",
        type=int,
        metavar="R",
        help="run R replicas of a script that uses an integration or TorchFT",
    )
    add("min-replicas", type=int, default=1, metavar="N", help="train only with at least this many")
    add("standby", action="store_true", help="with --replicas: keep ranks that have set up, to take over")
    add("sync", choices=[*_EVERY_STEP, *_IN_ROUNDS], help="an integration's sync mode (default: every-step)")
    add("sync-every", type=int, metavar="STEPS", help="a round of local-sgd or diloco (default: 20)")
    add("no-check-drift", action="store_true", help="for an integration: let the replicas' weights differ")
    add("checkpoints", metavar="FOLDER", help="for an integration: save here, and resume from here")
    add("checkpoint-every", type=int, metavar="STEPS", help="how often to save (default: 500)")
    add("keep-checkpoints", type=int, metavar="N", help="how many to keep (default: 3)")
    add("no-snapshots", action="store_true", help="a lone replica keeps no copy of its state in memory")


def _given(**settings: int | None) -> dict[str, int]:
    """The settings whose flags were given, so that the others keep their class's defaults."""
    return {name: value for name, value in settings.items() if value is not None}


def _sync(options: argparse.Namespace) -> Sync:
    settings = _given(every=options.sync_every)
    if options.sync in _IN_ROUNDS:
        return _IN_ROUNDS[options.sync](**settings)
    if settings:
        raise SpecError("--sync-every is the length of a round. Add --sync local-sgd or --sync diloco.")
    return _EVERY_STEP[options.sync or "every-step"]


def _checkpoints(options: argparse.Namespace) -> Checkpoints | None:
    settings = _given(every=options.checkpoint_every, keep=options.keep_checkpoints)
    if options.checkpoints:
        return Checkpoints(options.checkpoints, **settings)
    if settings or options.checkpoints is not None:
        raise SpecError("There is nowhere to save checkpoints. Name a folder with --checkpoints FOLDER.")
    return None


def job_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """What those flags give to TrainingJob."""
    if options.replicas is None and (options.sync or options.checkpoints):
        raise SpecError(
            "--sync and --checkpoints are for a job of replicas. Add --replicas R, even if R is 1."
        )
    return {
        "replicas": options.replicas,
        "min_replicas": options.min_replicas,
        "standby": options.standby,
        "sync": _sync(options),
        "snapshots": not options.no_snapshots,
        "check_drift": not options.no_check_drift,
        "checkpoints": _checkpoints(options),
    }

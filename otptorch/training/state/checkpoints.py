"""Checkpoints on torch.distributed.checkpoint. docs/training.md describes the folder's format."""

import json
import re
import shutil
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from otptorch.journal.causes import raised
from otptorch.journal.events import CheckpointFailed, CheckpointSaved
from otptorch.runtime.link import current_link
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import Checkpoints, RankSettings
from otptorch.training.state.state import State
from otptorch.training.state.tensors import empty, flatten, unflatten

FORMAT_VERSION = 1
_MANIFEST = "otptorch.json"


def complete(folder: Path) -> dict[int, Path]:
    """The complete checkpoints by step, oldest first. A save takes its name only once it is whole."""
    named = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in folder.glob("step-*"))
    whole = (
        (match, path)
        for match, path in named
        if (path / _MANIFEST).exists() and (path / ".metadata").exists()
    )
    return dict(sorted((int(match[1]), path) for match, path in whole if match))


class Checkpointer:
    def __init__(self, settings: RankSettings, state: State) -> None:
        options = cast(Checkpoints, settings.checkpoints)
        self.every = options.every
        self._folder, self._keep = Path(options.folder), options.keep
        self._settings = settings
        self._state = state
        self._link = current_link()
        self._rank, ranks = self._link.identity.rank, self._link.identity.size
        self._shape = {"replicas": settings.replicas, "ranks": ranks}
        warnings.filterwarnings(
            "ignore", "torch.distributed is disabled"
        )  # It says so even when told no_dist.
        self._writing: threading.Thread | None = None

    @cached_property
    def _where(self) -> dict[str, Any]:
        """A group of its own, because a save runs beside training. A lone rank needs one too if it has a
        default group: torch demands a CPU backend of that, even when it is told to use none.
        """
        if dist.is_initialized():
            return {"process_group": dist.new_group(backend="gloo")}
        return {"no_dist": True}

    def _model(self) -> dict[str, Any]:
        return {name: value for part in self._state.parts for name, value in part.state_dict().items()}

    def _from_rank_0(self, value: Any) -> Any:
        """Ranks may see a shared folder differently for a moment, and must act alike."""
        box = [value]
        if group := self._where.get("process_group"):
            dist.broadcast_object_list(box, group_src=0, group=group)
        return box[0]

    def save(self) -> None:
        """Copy the state, and write it in the background. A failure is reported, and training goes on."""
        step, start = self._state.progress.step, time.monotonic()
        with vitals.slow(None):
            self.wait()
            if self._from_rank_0(step in complete(self._folder)):
                return
            progress = self._state.progress
            self._state.progress = replace(progress, ending="", saved_step=step, is_fresh=True)
            skeleton, tensors = flatten(self._state.export(weights=False))
            self._state.progress = progress
            contents = {"model": self._model(), f"rank{self._rank}.skeleton": skeleton}
            contents |= {f"rank{self._rank}.{place}": tensor for place, tensor in enumerate(tensors)}
            partial = self._folder / f"partial-{step}-{self._settings.replica}-{self._link.identity.attempt}"
            future = cast("Future[Any]", dcp.async_save(contents, checkpoint_id=partial, **self._where))
        self._writing = threading.Thread(
            target=self._publish, args=[future, partial, step, start], daemon=True
        )
        self._writing.start()

    def wait(self) -> None:
        if self._writing:
            self._writing.join(self._settings.timeouts.startup)
            if self._writing.is_alive():
                raise TimeoutError(f"A save to {self._folder} is taking longer than Timeouts.startup allows.")

    def _publish(self, future: "Future[Any]", partial: Path, step: int, start: float) -> None:
        error = future.exception()
        if self._rank:
            return
        final = self._folder / f"step-{step:08}"
        try:
            if error:
                failures = getattr(error, "failures", {})
                raise next(iter(failures.values()))[0] if failures else error
            (partial / _MANIFEST).write_text(json.dumps({"v": FORMAT_VERSION, "step": step} | self._shape))
            shutil.rmtree(final, ignore_errors=True)  # It can only be a damaged one.
            partial.rename(final)
        except Exception as failure:
            shutil.rmtree(partial, ignore_errors=True)
            self._link.send(CheckpointFailed(step, raised(failure)))
        else:
            self._link.send(CheckpointSaved(step, str(final), round(time.monotonic() - start, 3)))
            self._prune(step)

    def _prune(self, step: int) -> None:
        # Renamed first, so that what a death leaves of one is not taken for whole, and goes next time.
        for old, path in list(complete(self._folder).items())[: -self._keep] if self._keep else []:
            with suppress(OSError):
                path.rename(self._folder / f"partial-{old}-0-0")
        for path in list(self._folder.glob("partial-*")):
            if (match := re.fullmatch(r"partial-(\d+)-\d+-\d+", path.name)) and int(match[1]) <= step:
                shutil.rmtree(path, ignore_errors=True)

    def restore(self) -> bool:
        """Load the newest complete checkpoint, if there is one."""
        if (path := self._from_rank_0(next(reversed(complete(self._folder).values()), None))) is None:
            return False
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["v"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer otptorch. Upgrade, or use another folder.")
        if (shape := {name: manifest[name] for name in self._shape}) != self._shape:
            raise ValueError(
                f"{path} is from a job of {shape}, and this one has {self._shape}. Optimizer shards and data "
                "positions depend on both: use the same numbers, or another checkpoint folder."
            )
        key = f"rank{self._rank}"
        contents = {"model": (model := self._model()), f"{key}.skeleton": b""}
        dcp.load(contents, checkpoint_id=path, **self._where)
        for part in self._state.parts:
            part.load_state_dict(model, strict=len(self._state.parts) == 1)

        def fill(specs: Any) -> list[torch.Tensor]:
            tensors = {f"{key}.{place}": empty(spec) for place, spec in enumerate(specs)}
            dcp.load(tensors, checkpoint_id=path, **self._where)
            return [tensor.to(spec[2]) for tensor, spec in zip(tensors.values(), specs, strict=True)]

        self._state.load(unflatten(cast(bytes, contents[f"{key}.skeleton"]), fill))
        return True

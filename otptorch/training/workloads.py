"""What a job's ranks run: a TorchTitan config, a script, or a function of a Replica."""

import copy
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from otptorch.runtime.program import check_words
from otptorch.training.compat import titan_releases
from otptorch.tree.checks import check_choice
from otptorch.tree.exits import SpecError


@dataclass(frozen=True)
class Titan:
    """A workload that TorchTitan's own trainer runs, from one of its configs.

    Args:
        config: A `Trainer.Config`, a function that returns one, or such a function's name as `"module:name"`.
            It describes one replica. With a function or a name, the controller need not import torch.
        files: Files to ship to hosts that lack them, where `otptorch.cluster.shipped` finds them.

    Raises:
        SpecError: `config` is none of those, or the installed TorchTitan cannot run on the installed torch.
            The message then names the pair to install.

    Example:
        ```python
        TrainingJob("llama", Titan("my_configs:llama"), replicas=2, procs_per_host=8)
        ```
    """

    config: Any
    files: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.files, str | os.PathLike):
            raise SpecError(f"Titan: files is {self.files!r}. Use a list, such as [{str(self.files)!r}].")
        release = titan_releases.installed()
        example = f"'{release.llama_configs}:llama3_8b'"
        is_name = isinstance(self.config, str) and self.config.count(":") == 1
        if not (is_name or callable(self.config) or hasattr(self.config, "dataloader")):
            raise SpecError(
                f"Titan: {self.config!r} is not a config. Pass a Trainer.Config, a function that returns "
                f"one, or a name such as {example}."
            )
        if is_name and self._is_from_torchtitan and not titan_releases.has_module(self._module):
            raise SpecError(
                f"Titan: TorchTitan {release.version} has no module {self._module}. "
                f"Its configs have names such as {example}."
            )

    @property
    def _module(self) -> str:
        """The module that the config comes from."""
        config = getattr(self.config, "func", self.config)
        if isinstance(config, str):
            return config.partition(":")[0]
        return getattr(config, "__module__", None) or ""

    @property
    def _is_from_torchtitan(self) -> bool:
        return self._module.partition(".")[0] in ("torchtitan", "torchtitan_recipes")

    @property
    def preload(self) -> list[str]:
        """The modules that the warm parent imports for this workload."""
        # A user's own module may do anything at import, so only those known to be harmless are preloaded.
        if self._is_from_torchtitan or self._module.startswith("otptorch."):
            return ["otptorch.training.titan.trainer", self._module]
        return ["otptorch.training.titan.trainer", "torchtitan.models.llama3"]


@dataclass(frozen=True, init=False)
class Script:
    """A workload that is a script: for torchrun, for TorchFT, or one that uses `otptorch.integrations`.

    `otptorch launch` builds a job with one of these.

    Args:
        target: The script's path, or the name of a module or program.
        *args: Its command-line arguments.
        kind: `"module"` runs the target as `python -m` does, and `"program"` runs it without Python.

    Raises:
        SpecError: There is no such file, program or `kind`.

    Example:
        ```python
        TrainingJob("job", Script("train.py", "--lr", 0.001), replicas=None, procs_per_host=8)
        ```
    """

    target: str
    args: tuple[str, ...]
    kind: Literal["file", "module", "program"]

    def __init__(
        self,
        target: str | os.PathLike[str],
        *args: object,
        kind: Literal["file", "module", "program"] = "file",
    ) -> None:
        target, *words = check_words("Script", [target, *args])
        check_choice("Script", "kind", kind, ("file", "module", "program"))
        if kind == "file" and not Path(target).exists():
            raise SpecError(f"Script: there is no {target} in {Path.cwd()}. Check the path.")
        if kind == "program" and not shutil.which(target):
            raise SpecError(f"Script: {target} is not an executable file. Check the path, or PATH.")
        for name, value in {"target": target, "args": tuple(words), "kind": kind}.items():
            object.__setattr__(self, name, value)

    @property
    def files(self) -> list[str]:
        """The files to ship to hosts that lack them."""
        return [self.target] if self.kind == "file" else []

    def _with_args(self, args: Sequence[str]) -> "Script":
        """A copy with other arguments. Its target may be on another host, so it is not looked for again."""
        changed = copy.copy(self)
        object.__setattr__(changed, "args", tuple(args))
        return changed


Workload = Titan | Script | Callable[..., object]

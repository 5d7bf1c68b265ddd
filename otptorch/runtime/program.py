"""What a process runs, in a form that can be sent to a host."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import cloudpickle

from otptorch.net.frames import FRAME_LIMIT
from otptorch.runtime.wire import Binding, OutputCopy
from otptorch.tree.exits import SpecError

# A pickled function travels in one frame, together with the rest of its `Run`.
_FUNCTION_LIMIT = FRAME_LIMIT // 2


@dataclass(frozen=True)
class Program:
    """What a process runs, and how it is started. It has either a pickled `function`, or an `argv`."""

    function: bytes | None = None
    argv: Sequence[str] | None = None
    # The modules that its warm parent imports.
    preload: Sequence[str] = ()
    # Seen by the preloaded modules too, since many read their settings at import.
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    # A reason to start in a new interpreter, and not from a warm parent.
    cold: str = ""
    # Whether to start cold if the warm parent is unsafe to fork, as when it has started the GPU runtime.
    needs_clean_parent: bool = True
    # Whether its output goes to the console as well as to its file.
    echo: bool = True
    # The streams that `echo` covers, by descriptor, each with what begins its lines.
    echo_prefixes: Mapping[int, str] = field(default_factory=lambda: {1: "", 2: ""})
    # What its agent writes of its output, and the folders that its agent makes before it starts.
    copies: Sequence[OutputCopy] = ()
    folders: Sequence[str] = ()
    binding: Binding | None = None
    # Seconds that the process gets to exit by itself if its agent loses the controller. See Link.on_lost.
    orphan_grace: float = 0.0


def pack(owner: str, function: Callable[[], object]) -> bytes:
    """Pickle a function for another process. Raises SpecError, in the name of `owner`, if that fails."""
    try:
        packed: bytes = cloudpickle.dumps(function)
    except Exception as error:
        raise SpecError(
            f"{owner}: its function or an argument cannot be sent to another process ({error}). "
            "Pass plain data, and make locks, files and connections inside the function."
        ) from None
    if len(packed) > _FUNCTION_LIMIT:
        raise SpecError(
            f"{owner}: its function and arguments take {len(packed) >> 20} MiB, and the limit is "
            f"{_FUNCTION_LIMIT >> 20}. Load large data inside the function."
        )
    return packed


def check_preload(owner: str, preload: Sequence[str]) -> tuple[str, ...]:
    """A user's `preload`, as a tuple. Raises SpecError in the name of `owner`."""
    if not isinstance(preload, list | tuple) or not all(isinstance(name, str) and name for name in preload):
        raise SpecError(f"{owner}: preload is {preload!r}. Use a list of module names, such as ['torch'].")
    return tuple(preload)


def check_env(owner: str, env: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of a user's `env`. Raises SpecError in the name of `owner`."""
    if not isinstance(env, Mapping | None):
        raise SpecError(f"{owner}: env is {env!r}. Use a dict, as in {{'SEED': '1'}}.")
    for name, value in (env or {}).items():
        is_text = isinstance(name, str) and isinstance(value, str)
        if not is_text or "=" in name or "\0" in name + value:
            raise SpecError(
                f"{owner}: env has {name!r}: {value!r}. Use text for both, as in {{'SEED': '1'}}."
            )
    return dict(env or {})


def check_words(owner: str, words: Sequence[object]) -> tuple[str, ...]:
    """The words of a command, as text. Raises SpecError for one that cannot be."""
    for word in words:
        if not isinstance(word, str | int | float | os.PathLike) or "\0" in str(word):
            raise SpecError(f"{owner}: {word!r} cannot be a word of a command. Use text, a number or a path.")
    return tuple(map(str, words))

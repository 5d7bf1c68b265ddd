"""What every child of a supervisor has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypedDict, get_args

from otptorch.tree.checks import check_choice, check_seconds
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context, Handle, Node

Restart = Literal["permanent", "transient", "temporary"]
# In bytes. Files are named after children, and a file name may have 255 with its suffixes.
_NAME_LIMIT = 200


class ChildOptions(TypedDict, total=False):
    """The keywords of `Child`, for the specs that take them as `**options`."""

    restart: Restart
    significant: bool
    shutdown: float
    start_timeout: float


def check_options(owner: str, options: Iterable[str]) -> None:
    """For a spec that takes `**options`: refuse a misspelt one, or a keyword meant for the function."""
    for option in options:
        try:
            check_choice(owner, "option", option, list(ChildOptions.__annotations__))
        except SpecError as error:
            raise SpecError(f"{error} To pass a keyword to a function, use functools.partial.") from None


@dataclass(frozen=True, eq=False)
class Child(ABC):
    """The base of every spec. A spec is a frozen value that describes one child of a supervisor.

    Every kind of child takes these options. Within otptorch, a new kind is a subclass with a `run`.

    Args:
        name: Up to 200 bytes of printable text without `/`, unique among its siblings. A child's path is its
            supervisors' names and its own, joined with `/`.
        restart: `"permanent"` restarts it after any exit, `"transient"` only after a crash, and `"temporary"`
            never.
        significant: Whether its end can shut its supervisor down. That needs `auto_shutdown` on the
            supervisor, and a child that is not permanent.
        shutdown: The seconds of grace that it has to stop. A supervisor has no limit by default.
        start_timeout: The seconds after which its start counts as failed. A supervisor has no limit by
            default.

    Raises:
        SpecError: An option cannot work. The message says what to change.
    """

    name: str
    _: KW_ONLY
    restart: Restart = "permanent"
    significant: bool = False
    shutdown: float = 5.0
    start_timeout: float = 600.0

    def __post_init__(self) -> None:
        name = self.name
        usable = isinstance(name, str) and name.isprintable() and len(name.encode()) <= _NAME_LIMIT
        if not usable or "/" in name or not name.strip(". "):
            raise SpecError(
                f"{type(self).__name__}: {name!r} cannot be a name. Names are joined into paths and name "
                f"files: use up to {_NAME_LIMIT} bytes of printable text without '/', such as 'feeder'."
            )
        check_choice(self.label, "restart", self.restart, get_args(Restart))
        check_seconds(self.label, "shutdown", self.shutdown, zero=True)
        check_seconds(self.label, "start_timeout", self.start_timeout)
        if self.significant not in (True, False):
            raise SpecError(f"{self.label}: significant is {self.significant!r}. Use True or False.")
        if self.significant and self.restart == "permanent":
            raise SpecError(
                f"{self.label}: a permanent child always restarts, so it cannot be significant. "
                "Add restart='transient' or restart='temporary'."
            )

    @property
    def label(self) -> str:
        """How errors name this spec, as in `Worker 'poller'`."""
        return f"{type(self).__name__} {self.name!r}"

    @property
    def labels(self) -> Mapping[str, int]:
        """Fields to put on every event of this child and of those below it."""
        return {}

    @property
    def stop_bound(self) -> float:
        """How long a supervisor waits for this child to stop before it goes on to the next."""
        return self.shutdown

    def _set(self, **fields: object) -> None:
        """Set fields of this frozen spec: for a constructor that takes *args, or converts an argument."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def make_handle(self, node: Node) -> Handle:
        """The handle that `tree[path]` gives. It is made once and outlives restarts."""
        return Handle(node)

    @abstractmethod
    async def run(self, context: Context) -> Exit:
        """Run one attempt, calling `context.started()` once it is up. Cancellation tells it to stop."""

"""How a child ended, and the errors that a tree raises."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from otptorch.journal.causes import Cause, Party, cause_of
from otptorch.journal.events import Reason


@dataclass(frozen=True, eq=False)
class Exit:
    """The end of one attempt of a child. `decide=` and monitors receive these.

    Attributes:
        path: The child's path.
        name: The last part of that path.
        attempt: Which start of the child has ended, counted from 1.
        reason: `normal`, `shutdown`, `crash` or `gave_up`.
        failed: Whether the reason is `crash` or `gave_up`.
        error: For a worker that crashed, the exception itself. The variables of its traceback's frames are
            cleared, so that a crashed attempt's tensors do not stay in memory.
    """

    path: str
    attempt: int
    reason: Reason
    # A Worker's exception is described only when someone asks, which keeps a restart cheap.
    error: Cause | BaseException | None = None
    # Which process of the child is to blame, where the child has several.
    culprit: Party | None = None
    # Set by a supervisor that gave up: why, and the failures that began and ended it.
    why: str = ""
    first: "Exit | None" = field(default=None, repr=False)
    last: "Exit | None" = field(default=None, repr=False)
    # True until the exit has passed the supervisor whose allocation it spoils.
    spoils_allocation: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def failed(self) -> bool:
        return self.reason in ("crash", "gave_up")

    @cached_property
    def cause(self) -> Cause | None:
        """What went wrong; for a supervisor, in the failure that ended it."""
        if isinstance(self.error, BaseException):
            return cause_of(self.error)
        if self.error is None and self.last:
            return self.last.cause
        return self.error

    @property
    def chain(self) -> list["Exit"]:
        """This exit, and those below it down to the first failure."""
        if self.first:
            return [self, *self.first.chain]
        return [self]

    @property
    def origin(self) -> "Exit":
        """The failure at the bottom of the latest escalation."""
        if self.last:
            return self.last.origin
        return self

    def __str__(self) -> str:
        if self.why:
            return f"{self.path} gave up: {self.why}"
        what_happened = self.cause or f"ended ({self.reason})"
        return f"{self.culprit or self.path} {what_happened}"

    def explain(self) -> str:
        """The chain, a line each, then the traceback or stack. What ended the run comes last."""
        chain = self.chain
        paragraphs = ["\n".join(f"{'  ' * depth}{link}" for depth, link in enumerate(chain))]
        shown = {"The first failure": chain[-1]}
        if str(self.origin.cause) != str(chain[-1].cause):
            shown["The last failure"] = self.origin
        for label, failure in shown.items():
            detail = failure.cause.detail.rstrip() if failure.cause else ""
            if detail or failure is not chain[-1]:
                paragraphs.append(f"{label}: {failure}\n{detail}".rstrip())
        return "\n\n".join(paragraphs)


class SpecError(ValueError, TypeError):
    """A spec that cannot work. The message says what to change. It is both a ValueError and a TypeError."""


class Shutdown(Exception):
    """Raise this in a child to end it with the reason `shutdown`, which is no failure.

    Example:
        ```python
        async def poll():
            if await is_finished():
                raise otp.Shutdown
        ```
    """


class _ExitError(Exception):
    """An error that reports an `Exit`. A worker's own exception, if one began it, is the `__cause__`."""

    def __init__(self, exit: Exit) -> None:
        super().__init__(exit)
        self.exit = exit
        self.chain = exit.chain
        self.cause = self.chain[-1].cause
        error = self.chain[-1].error
        if isinstance(error, BaseException):
            self.__cause__ = error

    def __str__(self) -> str:
        return self.exit.explain()


class StartFailed(_ExitError):
    """A tree did not start, or the child of a `start_child` or `restart_child` did not.

    Attributes:
        chain: The exits from the top down to the child that failed.
        cause: Why that child failed.
    """


class GaveUp(_ExitError):
    """The root gave up or crashed. `run` also raises it for a lower supervisor that gave up and stayed down.

    Its message shows the chain and the traceback.

    Attributes:
        chain: The exits from the top down to the first failure that was still in the budget's window.
        cause: The cause of that failure.
    """


ChildErrorCode = Literal["not_found", "running", "already_started", "already_present"]


class ChildError(Exception):
    """A supervisor refused a request about one of its children.

    Attributes:
        code: `not_found`, `running`, `already_started` or `already_present`.
    """

    def __init__(self, code: ChildErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])

"""A child that is a Trio task."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Unpack

import trio

from otptorch.journal.causes import Party
from otptorch.journal.events import Incident
from otptorch.tree.child import Child, ChildOptions, check_options
from otptorch.tree.exceptions import is_own_exit
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context


def is_async(fn: Callable[..., object]) -> bool:
    """Whether `fn` is an async function, even behind a partial, a decorator or an object's `__call__`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn), type(fn).__call__)))


def check_call(owner: str, fn: Callable[..., object], args: tuple[object, ...], **keywords: object) -> None:
    """Refuse a function that cannot be called with these arguments."""
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise SpecError(
            f"{owner}: {getattr(fn, '__name__', fn)}{signature} cannot be called with {len(args)} "
            f"arguments ({error}). Its arguments go after it; use functools.partial for keywords."
        ) from None


class _TaskStatus:
    """What a worker gets as `task_status`. As under `nursery.start`, it reports that the task is up."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @trio.lowlevel.enable_ki_protection
    def started(self, value: object = None) -> None:
        self._context.started()


@dataclass(frozen=True, eq=False, init=False)
class Worker(Child):
    """Runs `await fn(*args)` as a Trio task in the controller, and stops it by cancellation.

    It also takes the options of every `Child`.

    Args:
        fn: An async function. If it takes `task_status`, the worker has started once it calls
            `task_status.started()`. Otherwise it has started at once.
        *args: Its arguments. For keywords, use `functools.partial`.

    Raises:
        SpecError: `fn` is not async, or cannot take `args`.

    Example:
        ```python
        otp.Worker("poller", poll, "status.json", restart="transient")
        ```
    """

    fn: Callable[..., Awaitable[object]]
    args: tuple[Any, ...]
    _reports_start: bool

    def __init__(
        self, name: str, fn: Callable[..., Awaitable[object]], *args: Any, **options: Unpack[ChildOptions]
    ) -> None:
        check_options(f"Worker {name!r}", options)
        super().__init__(name, **options)
        if not callable(fn):
            raise SpecError(f"{self.label}: pass the function and its arguments, as in Worker(name, fn, x).")
        if not is_async(fn):
            raise SpecError(
                f"{self.label}: {getattr(fn, '__name__', fn)} is not an async function, and would block the "
                "whole tree. Define it with `async def`, or run it in its own process with otp.Process."
            )
        reports_start = "task_status" in inspect.signature(fn).parameters
        keywords = {"task_status": None} if reports_start else {}
        check_call(self.label, fn, args, **keywords)
        self._set(fn=fn, args=args, _reports_start=reports_start)

    async def run(self, context: Context) -> Exit:
        try:
            if self._reports_start:
                await self._call(task_status=_TaskStatus(context))
                if not context.has_started and not context.scope.cancel_called:
                    raise RuntimeError(f"{self.label} returned without calling task_status.started().")
            else:
                context.started()
                await self._call()
        except BaseException as error:
            if not is_own_exit(error):
                raise
            outcome = context.exit_by(error)
            if context.shared.journal.subscribers and outcome.cause:
                context.emit(Incident(Party(context.path), [], outcome.cause, 0))
            return outcome
        return context.exit("shutdown" if context.scope.cancel_called else "normal")

    # Ctrl-C must be able to break a worker's endless loop.
    @trio.lowlevel.disable_ki_protection
    async def _call(self, **keywords: object) -> None:
        await self.fn(*self.args, **keywords)

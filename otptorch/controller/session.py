"""The three ways to run a tree: `open_tree`, `start_tree` and `run`.

Each gives the tree a journal and, if it has a run folder, a control socket. Only `run` handles signals.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from otptorch.actors.background import BackgroundTree
from otptorch.cluster.claims import reap_claims
from otptorch.controller.alerts import OnEvent, check_on_event, subscribed
from otptorch.controller.control import serve_control
from otptorch.controller.debugging import serve_terminal
from otptorch.controller.detached import make_way_for_foreground_run
from otptorch.controller.guarded import GuardedController
from otptorch.controller.guardian import Word
from otptorch.journal.events import RunFinished, RunStarted, Status
from otptorch.journal.folder import record
from otptorch.journal.journal import Journal
from otptorch.runtime.debuggers import debuggers_of
from otptorch.runtime.host import dismiss_all_agents
from otptorch.runtime.placement import Machine
from otptorch.runtime.takeover.term import Fence
from otptorch.tree.child import Child
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import GaveUp, StartFailed
from otptorch.tree.node import Shared
from otptorch.tree.root import Tree, check_root, open_root, wait_until_done
from otptorch.views.console import Console
from otptorch.views.display.terminal import Terminal
from otptorch.views.echo import Echo

RunDir = str | os.PathLike[str]

_USUAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# How long a request to stop waits for a new controller to adopt the tree.
_ADOPTION_SECONDS = 30.0


@dataclass(frozen=True)
class Display:
    """Where the console's own lines go, if anywhere, and whether a process's lines carry its path."""

    fd: int | None
    prefix: bool = True


@dataclass
class _RecordedRun:
    """A run in progress. `status` is what its last event will say."""

    journal: Journal
    terminal: Terminal
    status: Status = "finished"


@contextmanager
def _recorded(
    spec: Child,
    run_dir: RunDir | None,
    display: Display,
    on_event: OnEvent | None,
    guarded: GuardedController | None = None,
) -> Iterator[_RecordedRun]:
    """A journal with all its subscribers. The run's first and last events are written round the block."""
    check_root(spec)
    check_on_event(on_event)
    journal = Journal()
    if guarded:
        guarded.continue_journal(journal)
    with ExitStack() as stack:
        terminal = Terminal()
        stack.callback(terminal.close)
        run = _RecordedRun(journal, terminal)
        if run_dir is not None:
            stack.enter_context(record(journal, Path(run_dir)))
            if not guarded:
                make_way_for_foreground_run(Path(run_dir))
            journal.folder = Path(run_dir).absolute()
        journal.output_subscribers.append(Echo(journal, terminal, prefix=display.prefix))
        if display.fd:
            shown_folder = None if run_dir is None else str(run_dir)
            journal.subscribers.append(Console(terminal, display.fd, shown_folder))
        if on_event:
            stack.enter_context(subscribed(journal, on_event))
        if guarded:
            guarded.mark_in_charge()
        if not (guarded and guarded.is_successor):
            journal.emit(RunStarted(sys.argv, path=spec.name, host=socket.gethostname(), pid=os.getpid()))
        try:
            yield run
        except BaseException as error:
            run.status = "gave_up" if isinstance(error, GaveUp | StartFailed) else "stopped"
            raise
        finally:
            journal.emit(RunFinished(run.status, path=spec.name))


async def _reap_earlier_runs(spec: Child, journal: Journal) -> None:
    """Release the allocations that a killed controller of this run folder left with a scheduler."""
    if journal.folder:
        for outcome in await reap_claims(journal.folder):
            outcome.path = spec.name
            journal.emit(outcome)


@asynccontextmanager
async def open_tree(
    spec: Child, *, run_dir: RunDir | None = None, console: bool = False, on_event: OnEvent | None = None
) -> AsyncIterator[Tree]:
    """Start a tree, enter the block once every child has started, and stop the tree on leaving it.

    Args:
        spec: The root of the tree.
        run_dir: The folder for the journal and the processes' output. Without one, nothing is written.
        console: Whether to print a line for each notable event.
        on_event: As for `run`.

    Raises:
        StartFailed: The tree did not start.
        GaveUp: Its root gave up. The block is cancelled first.

    Example:
        ```python
        async with otp.open_tree(otp.Supervisor("root", [feeder])) as tree:
            await tree["root/feeder"].wait()
        ```
    """
    with _recorded(spec, run_dir, Display(1 if console else None), on_event) as run:
        await _reap_earlier_runs(spec, run.journal)
        async with open_root(spec, run.journal) as tree:
            if run.journal.folder:
                serve_control(tree._root.shared, run.journal.folder, [tree], None)
            yield tree


def start_tree(
    spec: Child, *, run_dir: RunDir | None = None, console: bool = False, on_event: OnEvent | None = None
) -> BackgroundTree:
    """`open_tree` for blocking code: run the tree on another thread, and return once it has started.

    It takes the arguments of `open_tree`.

    Raises:
        StartFailed: The tree did not start.

    Example:
        ```python
        with otp.start_tree(otp.Supervisor("root", [feeder])) as tree:
            print(tree["root/feeder"].pid)
        ```
    """
    return BackgroundTree(open_tree(spec, run_dir=run_dir, console=console, on_event=on_event))


def default_run_dir(name: str) -> Path:
    """A new folder's name, which has the pid so that two runs that start together get one each."""
    return Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def run(
    spec: Child, *, run_dir: RunDir | None = None, console: bool = True, on_event: OnEvent | None = None
) -> None:
    """Run a tree until its root ends or nothing in it is left running.

    Ctrl-C, SIGTERM and SIGUSR1 stop the tree in order. A second Ctrl-C does not wait for that.

    Args:
        spec: The root of the tree.
        run_dir: The folder for the journal and the processes' output. The default is a new one in `runs/`.
        console: Whether to print a line for each notable event.
        on_event: It is called with each event, in order, on a thread of its own.

    Raises:
        StartFailed: The tree did not start.
        GaveUp: A supervisor gave up, and was never restarted.
        SystemExit: A signal stopped the tree. The status is 128 plus the signal's number.

    Example:
        ```python
        otp.run(TrainingJob("job", train, replicas=2), run_dir="runs/first")
        ```
    """
    run_shown(spec, run_dir, Display(1 if console else None), on_event)


def run_shown(
    spec: Child,
    run_dir: RunDir | None,
    display: Display,
    on_event: OnEvent | None = None,
    stop_signals: Collection[int] = _USUAL_SIGNALS,
    guarded: GuardedController | None = None,
) -> None:
    """`run`, for commands that choose where the console's lines go, and which signals stop the tree."""
    check_root(spec)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("otp.run() blocks. Inside Trio, use `async with otp.open_tree(spec) as tree:`.")
    folder = default_run_dir(spec.name) if run_dir is None else Path(run_dir)
    if guarded:
        folder = guarded.folder
    with _recorded(spec, folder, display, on_event, guarded) as run:
        fences = [Fence(guarded.term)] if guarded else []
        signum = trio.run(_supervise, spec, run, folder, stop_signals, guarded, instruments=fences)
        if signum:
            raise SystemExit(128 + signum)


def to_heed(signals: Collection[int]) -> set[int]:
    """Those signals, less SIGHUP under nohup, where a hang-up must stay ignored."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return set(signals) - {signal.SIGHUP}
    return set(signals)


async def _supervise(
    spec: Child,
    run: _RecordedRun,
    folder: Path,
    stop_signals: Collection[int],
    guarded: GuardedController | None,
) -> int | None:
    """Run the tree, with the control socket and the signals. Returns the signal that stopped it, if any."""
    stopped_by = None
    scope = trio.CancelScope()
    # It gets the tree once that has started, for the control socket and the signals, which begin sooner.
    trees: list[Tree] = []
    failures: list[GaveUp] = []

    def stop() -> None:
        if guarded and not scope.cancel_called:
            guarded.note_stop()
        run.status = "stopped"
        scope.cancel()

    def give_up(error: GaveUp) -> None:
        failures.append(error)
        scope.cancel()

    async def watch(signals: AsyncIterator[int]) -> None:
        nonlocal stopped_by
        interrupts = 0
        async for signum in signals:
            if signum == signal.SIGINT:
                interrupts += 1
            if interrupts > 1:  # The user will not wait for an orderly stop.
                dismiss_all_agents()
                if guarded:
                    guarded.end(128 + signum)
                os._exit(128 + signum)
            if guarded and not scope.cancel_called:
                guarded.leave_if_requeued(signum)
            stopped_by = stopped_by or signum
            for tree in trees:
                tree._root.shared.service(Machine).stopped_by = stopped_by
            stop()

    with ExitStack() as stack, unwrapped():
        async with trio.open_nursery() as nursery:
            if threading.current_thread() is threading.main_thread():
                signals = stack.enter_context(trio.open_signal_receiver(*to_heed(stop_signals)))
                nursery.start_soon(watch, signals)
            # The control socket answers before the tree starts, so it cannot be one of the tree's services.
            services = Shared(run.journal, nursery, spec.name)
            services.give_up = give_up
            serve_control(services, folder, trees, stop)
            services.supervise("debugger", serve_terminal, debuggers_of(run.journal), run.terminal, folder)
            if guarded:
                services.supervise("line to the guardian", guarded.keep_in_touch, stop)
                stack.callback(guarded.say, Word.ENDING)
                await _run_guarded(spec, run.journal, guarded, scope, trees)
            else:
                with scope:
                    await _reap_earlier_runs(spec, run.journal)
                    async with open_root(spec, run.journal) as tree:
                        trees.append(tree)
                        await wait_until_done(tree)
            nursery.cancel_scope.cancel()
    if failures:
        raise failures[0]
    return stopped_by


async def _run_guarded(
    spec: Child, journal: Journal, guarded: GuardedController, scope: trio.CancelScope, trees: list[Tree]
) -> None:
    """Run the tree of a detached run, until it is done or `scope` is cancelled."""
    if not guarded.is_successor:
        await _reap_earlier_runs(spec, journal)
    async with guarded.succession.adopting(guarded.term, guarded.past, journal):
        if guarded.is_successor:
            journal.emit(guarded.replacement(spec.name))
        # A stop must find the adopted ranks in the tree, to drain them. So it waits a while for the start.
        with scope, trio.CancelScope(shield=guarded.is_successor) as starting, unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_unshield_later, starting)
                async with open_root(spec, journal, guarded.prepare) as tree:
                    trees.append(tree)
                    guarded.started()
                    starting.shield = False
                    await wait_until_done(tree)
                nursery.cancel_scope.cancel()
        guarded.succession.settle()
    if guarded.is_successor:  # An earlier controller may have used a scheduler that this one has not.
        await _reap_earlier_runs(spec, journal)


async def _unshield_later(scope: trio.CancelScope) -> None:
    """Let a stop through at last, if the adoption of a tree takes too long."""
    await trio.sleep(_ADOPTION_SECONDS)
    scope.shield = False

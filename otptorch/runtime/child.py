"""The first and last moments of a supervised process.

A fork server calls `become` in each fork. That sets the process up, and then executes a program, executes a
new interpreter for a cold start, or goes straight on. Both kinds of Python process end up in `main`.
"""

import faulthandler
import io
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NamedTuple, NoReturn

from otptorch.journal.causes import cause_of
from otptorch.native import linux
from otptorch.runtime import binding, interfaces, link, stop_signal, wire
from otptorch.runtime.records import stamp_records
from otptorch.runtime.remote_pdb import RemotePdb
from otptorch.tree.exits import Shutdown

# What terminals and schedulers send to warn of an end.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
# faulthandler answers it in C, so a stack arrives even when the GIL is held.
STACK_SIGNAL = signal.SIGRTMIN + 7
# To an agent it means the same as wire.Dismiss, but it cannot be held up behind other messages.
DISMISS_SIGNAL = signal.SIGRTMIN + 8


class Descriptors(NamedTuple):
    """What an agent passes to a new process. Stack dumps are written to the file `stacks`."""

    stdout: int
    stderr: int
    link: int
    stacks: int


class Terminated(BaseException):
    """SIGTERM, as an exception, so that `finally` blocks run."""


def python_argv(function: str, *args: object) -> list[str]:
    """A command that calls `module:name` in a new interpreter, without the working folder on its path."""
    module, name = function.split(":")
    # Not -P, which the user's code would see in sys.flags and pass on to its own children.
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import {name}; {name}{args!r}"
    return [sys.executable, "-c", code]


def ignore_stop_signals() -> None:
    """Schedulers signal every process of a job, and those that ranks depend on must outlast their drain."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


def signal_name(signum: int) -> str:
    """Such as "SIGKILL", or "signal 40" for one that has no name."""
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def limit_files(count: int | None) -> int:
    """Set the soft limit on open files, with None to the most allowed. Returns what it was."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # A hard limit above fs.nr_open makes the kernel refuse any change.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if count is None else count, hard))
    return soft


def become(launch: wire.LaunchSpec, fds: Descriptors, parent: int) -> NoReturn:
    """Turn a fork of the warm parent into the process that `launch` describes.

    `parent` is the fork server's pid. The process is killed if that server dies.
    """
    linux.set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != parent:  # The server died before the line above, so no signal will come.
        os._exit(1)
    linux.become_subreaper()
    os.setsid()
    # The server ignores and blocks these signals. One that was sent to us meanwhile takes effect now.
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for source, target in ((fds.stdout, 1), (fds.stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.environ.update(launch.env)
    interfaces.apply_guess()
    try:
        os.chdir(launch.cwd)
        if launch.binding:
            binding.bind(launch.binding)
        if launch.argv is not None:
            # These close at the exec. The link's closing is how the controller learns that the exec worked.
            for fd in (fds.link, fds.stacks):
                os.set_inheritable(fd, False)
            for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
                signal.signal(signum, signal.SIG_DFL)
            _exec(launch.argv)
        if launch.cold:
            _exec(python_argv(f"{__name__}:main", launch.name, fds.link, fds.stacks))
    except (OSError, ValueError) as error:
        link.Link(socket.socket(fileno=fds.link)).send(link.Failed(cause_of(error)))
        os._exit(127)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _reseed()
    main(launch.name, fds.link, fds.stacks)


def _exec(argv: list[str]) -> NoReturn:
    """Like `os.execvp`, whose error would not name the program."""
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise type(error)(f"cannot run {argv[0]!r}: {error.strerror}. Check its path, or PATH.") from None


def _reseed() -> None:
    """Give torch and NumPy new seeds, as a new interpreter would have. Python reseeds its own at a fork."""
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.seed()
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        numpy_random.seed()


def main(name: str, link_fd: int, stacks_fd: int) -> NoReturn:
    """Run the function that the controller sends, then end as Python does: threads joined, atexit run."""
    linux.set_name(name.encode())
    for fd in (link_fd, stacks_fd):
        os.set_inheritable(fd, False)
    faulthandler.enable(stacks_fd)
    # faulthandler restores this handler as Python exits. With the default one, a late request would kill us.
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)
    faulthandler.register(STACK_SIGNAL, stacks_fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output is flushed line by line, or a process that is killed would lose its last lines.
        sys.stdout.reconfigure(line_buffering=True)
    channel = link.open_link(link_fd)
    pid = os.getpid()
    RemotePdb(channel).install()
    channel.on(link.StopWith, lambda order: os.kill(pid, stop_signal.for_this_process(order.signum)))
    try:
        order = channel.expect(link.Run, timeout=link.ORDER_SECONDS)
        sys.path[:] = order.sys_path
        channel.identity = order.identity
        stamp_records(channel)
        try:
            pickle.loads(order.function)()
        except BaseExceptionGroup as group:
            # Shutdown comes in a group if a task in the function's own nursery raised it.
            if group.split(Shutdown)[1] is None:
                raise Shutdown from None
            raise
    except Shutdown:
        channel.send(link.ShuttingDown())
    except Terminated:  # The function has unwound. Die of the signal, so that the exit status shows it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        raise
    except BaseException as error:
        error = error.with_traceback(_without_our_frames(error))
        sys.excepthook(type(error), error, error.__traceback__)
        # A fork that the user's code made also exits through here, and must not report for its parent.
        if os.getpid() == pid:
            channel.fail(cause_of(error))
        sys.exit(1)
    sys.exit(0)


def _without_our_frames(error: BaseException) -> TracebackType | None:
    """The error's traceback from the user's first frame on, or all of it if there is no such frame."""
    package = __name__.partition(".")[0]
    entry = error.__traceback__
    for frame, _ in traceback.walk_tb(entry):
        its_package = frame.f_globals.get("__name__", "").partition(".")[0]
        if entry is None or its_package not in (package, "runpy"):
            return entry
        entry = entry.tb_next
    return error.__traceback__

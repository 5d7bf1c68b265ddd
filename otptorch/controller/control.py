"""Talking to a live controller, through a Unix socket in its run folder that only its user can open."""

import errno
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import trio

from otptorch.controller.debugging import serve_client
from otptorch.journal.causes import Party
from otptorch.journal.events import FaultInjected
from otptorch.runtime.debuggers import debuggers_of
from otptorch.runtime.stacks import Stacks
from otptorch.runtime.takeover.succession import Succession
from otptorch.training.control.job import JobHandle
from otptorch.tree.exits import ChildError, SpecError
from otptorch.tree.node import Handle, Shared
from otptorch.tree.root import Tree
from otptorch.tree.supervisor import SupervisorHandle
from otptorch.views.formatting import count

_SOCKET = "control.sock"
_REQUEST_LIMIT = 1 << 16
_ANSWER_SECONDS = 10.0
# The faults that strike a detached run's controller itself, whatever its tree.
CONTROLLER_FAULTS = {"controller": signal.SIGKILL, "controller-freeze": signal.SIGSTOP}
# Time for the reply to be sent, and for the fault's event to be written.
_FAULT_DELAY_SECONDS = 0.25


class Stop(msgspec.Struct, tag=True):
    """Stop the run in order, as SIGTERM would."""


class InjectFault(msgspec.Struct, tag=True):
    """Cause a fault in a training job. `job` may be None if the run has only one."""

    kind: str
    job: str | None
    replica: int | None
    rank: int


class Scale(msgspec.Struct, tag=True):
    """Change the number of a training job's replicas. `job` is as for `InjectFault`."""

    replicas: int
    job: str | None = None


class TakeStacks(msgspec.Struct, tag=True):
    """Ask where each Python process is."""


class Debug(msgspec.Struct, tag=True):
    """Attach to the processes that are in pdb and match. From then on the connection carries plain text."""

    replica: int | None
    rank: int | None
    path: str | None

    def matches(self, party: Party) -> bool:
        is_beneath = self.path is None or f"{party.path}/".startswith(f"{self.path.rstrip('/')}/")
        return is_beneath and self.replica in (None, party.replica) and self.rank in (None, party.rank)


_Request = Stop | InjectFault | Scale | TakeStacks | Debug


class _ControlReply(msgspec.Struct):
    """The controller's answer. If it is not `ok`, `text` says why the request was refused."""

    ok: bool
    text: str = ""
    # Each stack with the paths that share it, as thousands of ranks may.
    stacks: dict[str, list[str]] = {}


class ControlError(Exception):
    """No controller answered, or it refused."""


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A short path for the socket, through the folder's descriptor.

    A socket's path may have 107 bytes at most, and a run folder's may well be longer.
    """
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{_SOCKET}"
    finally:
        os.close(fd)


@contextmanager
def connected(folder: Path, request: _Request) -> Iterator[socket.socket]:
    """A connection on which `request` has been sent. Raises ControlError if it fails, in the block too."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_ANSWER_SECONDS)
        try:
            with _address(folder) as address:
                sock.connect(address)
            sock.sendall(msgspec.json.encode(request))
            yield sock
        except (OSError, msgspec.DecodeError):
            raise ControlError(
                f"No controller answers in {folder}. Name the folder of a live run, on the controller's host "
                "and as its user."
            ) from None


def _ask(folder: Path, request: _Request) -> _ControlReply:
    with connected(folder, request) as sock, sock.makefile("rb") as stream:
        answer = msgspec.json.decode(stream.read(), type=_ControlReply)
    if not answer.ok:
        raise ControlError(answer.text)
    return answer


def ask(folder: Path, request: Stop | InjectFault | Scale) -> str:
    """Send a request to the controller of the run in `folder`, and return its answer in words.

    Raises ControlError if none answers, or if it refuses.
    """
    return _ask(folder, request).text


def stacks(folder: Path) -> dict[str, str]:
    """Where each Python process is now, by path."""
    return {path: stack for stack, paths in _ask(folder, TakeStacks()).stacks.items() for path in paths}


def is_served(folder: Path) -> bool:
    """Whether a live controller listens in `folder`."""
    with socket.socket(socket.AF_UNIX) as sock, _address(folder) as address:
        sock.setblocking(False)
        return sock.connect_ex(address) in (0, errno.EAGAIN)


def _jobs(handle: Handle) -> Iterator[JobHandle]:
    """The training jobs at or beneath this child."""
    if isinstance(handle, JobHandle):
        yield handle
    elif isinstance(handle, SupervisorHandle):
        for child in handle.children():
            yield from _jobs(child)


def _job_named(trees: Sequence[Tree], name: str | None) -> JobHandle:
    """The job with this path, or with None the only one. Raises LookupError."""
    jobs = {job.path: job for tree in trees for job in _jobs(tree._root.handle)}
    chosen = [job for path, job in jobs.items() if name in (None, path)]
    if len(chosen) != 1:
        raise LookupError(f"Name one training job with --job. This run has: {', '.join(jobs) or 'none'}.")
    return chosen[0]


def _inject_into_controller(trees: Sequence[Tree], kind: str) -> str:
    """Have this controller kill or freeze itself in a moment. Raises LookupError."""
    if not trees:
        raise LookupError("The tree has not started yet.")
    root = trees[0]._root
    if root.shared.service(Succession).term is None:
        raise LookupError(f"Nothing would replace this controller. {kind} needs a run started with --detach.")

    async def strike() -> None:
        await trio.sleep(_FAULT_DELAY_SECONDS)
        os.kill(os.getpid(), CONTROLLER_FAULTS[kind])

    root.shared.journal.emit(FaultInjected(kind, path=root.path, host=socket.gethostname(), pid=os.getpid()))
    root.shared.spawn(strike)
    return f"injected {kind} into the controller, pid {os.getpid()}"


def _inject(trees: Sequence[Tree], request: InjectFault) -> str:
    if request.kind in CONTROLLER_FAULTS:
        return _inject_into_controller(trees, request.kind)
    target = _job_named(trees, request.job).inject(request.kind, replica=request.replica, rank=request.rank)
    return f"injected {request.kind} into {target}"


def _scale(trees: Sequence[Tree], request: Scale) -> str:
    """Check the request, begin the change in the background, and say so."""
    job = _job_named(trees, request.job)
    job.check_scale(request.replicas)

    async def scale() -> None:
        with suppress(LookupError, SpecError, ChildError):  # The job has begun to end meanwhile.
            await job.scale(request.replicas)

    # A replica leaves only at its next sync, and other requests must not wait for that.
    trees[0]._root.shared.spawn(scale)
    return f"scaling {job.path} to {count(request.replicas, 'replica')}"


async def _stacks(trees: Sequence[Tree]) -> dict[str, list[str]]:
    """Each stack that a Python process has now, with the paths of all that have it."""
    paths_of: dict[str, list[str]] = {}
    for tree in trees:
        taken = await tree._root.shared.service(Stacks).take()
        for path, stack in taken.items():
            paths_of.setdefault(stack, []).append(path)
    return paths_of


def serve_control(
    shared: Shared, folder: Path, trees: Sequence[Tree], stop: Callable[[], None] | None
) -> None:
    """Answer requests on the run folder's socket, as a service of `shared`. It listens when this returns.

    `trees` holds the tree once it has started. `stop` stops it, or is None if the tree is not ours to stop.
    """
    with ExitStack() as unless_served:
        sock = unless_served.enter_context(socket.socket(socket.AF_UNIX))
        try:
            (folder / _SOCKET).unlink(missing_ok=True)  # A killed controller's; we hold the lock now.
            with _address(folder) as address:
                sock.bind(address)
            (folder / _SOCKET).chmod(0o600)
        except OSError:  # Some file systems have no sockets. Signals still stop the run.
            return
        sock.listen()
        unless_served.pop_all()
    listener = trio.socket.from_stdlib_socket(sock)

    def close() -> None:
        listener.close()
        with suppress(OSError):
            (folder / _SOCKET).unlink()

    shared.supervise("control socket", _serve, shared, listener, trees, stop, clean_up=close)
    shared.supervise("watch on debuggers", debuggers_of(shared.journal).quit_unattended)


async def _serve(
    shared: Shared, listener: trio.socket.SocketType, trees: Sequence[Tree], stop: Callable[[], None] | None
) -> None:
    """Answer one client at a time, with one request each."""
    while True:
        try:
            client, _ = await listener.accept()
        except OSError:  # As when file descriptors have run out, which may pass.
            await trio.sleep(1)
            continue
        # Others wait meanwhile, so a client gets only a second in which to send its request.
        with client, trio.move_on_after(1) as timeout, suppress(OSError, trio.BrokenResourceError):
            packet = await client.recv(_REQUEST_LIMIT)
            timeout.deadline += _ANSWER_SECONDS
            answer = await _perform(packet, trees, stop)
            if isinstance(answer, Debug):  # It lasts, so it gets a task and a socket of its own.
                shared.spawn(serve_client, debuggers_of(shared.journal), client.dup(), answer.matches)
            else:
                await trio.SocketStream(client).send_all(msgspec.json.encode(answer))


async def _perform(
    packet: bytes, trees: Sequence[Tree], stop: Callable[[], None] | None
) -> _ControlReply | Debug:
    """Carry out a request, and return the reply. A `Debug` is returned itself, for the caller to serve."""
    try:
        request = msgspec.json.decode(packet, type=_Request)
        match request:
            case InjectFault():
                return _ControlReply(True, _inject(trees, request))
            case Scale():
                return _ControlReply(True, _scale(trees, request))
            case Debug():
                return request
            case TakeStacks():
                return _ControlReply(True, stacks=await _stacks(trees))
    except (LookupError, SpecError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return _ControlReply(False, str(error))
    if stop is None:
        return _ControlReply(False, "This tree belongs to the program that opened it. Stop that program.")
    stop()
    return _ControlReply(True, "stopping")

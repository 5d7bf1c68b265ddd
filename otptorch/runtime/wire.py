"""What the controller and an agent say to each other. It is msgpack: an agent never unpickles."""

from typing import Annotated

import msgspec

from otptorch.journal.causes import Cause

# An agent and its controller must have the same. Raise it when one could misread the other.
PROTOCOL = 6


class Message(msgspec.Struct, tag=True, array_like=True):
    """A message's tag is the name of its class. An `id` pairs it with its answer, or names a process."""


class Ping(Message):
    """Renews the lease."""


class Welcome(Message):
    """The answer to Hello. The agent pings often enough to renew a lease of `lease` seconds."""

    lease: Annotated[float, msgspec.Meta(gt=0)] | None
    # False if the agent is to wait for a silent controller however long it takes.
    is_mutual: bool = True
    # The most seconds between two pings, in either direction.
    longest_tick: Annotated[float, msgspec.Meta(gt=0)] = 1.0


class Dismiss(Message):
    """The controller is ending the connection on purpose, so no process gets its orphan grace."""


class Warm(Message):
    """Have a fork server ready with these imports. The answer is Warmed."""

    id: int
    preload: tuple[str, ...]
    env: dict[str, str]
    sys_path: list[str]
    # If there is no such server yet, start none, and answer with no address.
    only_existing: bool = False
    # The address of a server on the same machine that has these imports. A new server is a fork of that one.
    branch_from: str = ""


class OutputCopy(msgspec.Struct, frozen=True):
    """The agent appends what a process writes to `fd` to this file, or with no file to its own `fd`."""

    fd: int
    file: str
    # What begins each line.
    prefix: str = ""
    # If there are any, only the lines that have one of these are copied.
    needles: list[str] = []


class Binding(msgspec.Struct, frozen=True):
    """How a process is tied to the GPU with this number on its host. See binding.py."""

    gpu: int
    hides_other_gpus: bool
    numa_mode: str | None


class LaunchSpec(msgspec.Struct):
    """One process, as a fork server is asked for it."""

    name: str
    cwd: str
    env: dict[str, str]
    # A program to exec. Without one, the process stays Python and takes its orders from its link.
    argv: list[str] | None
    cold: bool
    orphan_grace: float = 0.0
    # These three are as in Program.
    copies: list[OutputCopy] = []
    folders: list[str] = []
    binding: Binding | None = None


class Label(msgspec.Struct, frozen=True, array_like=True):
    """A process's place in the tree, which its agent tells a controller that takes over."""

    # The child that it belongs to, that child's attempt, and its own path and rank.
    child: str
    attempt: int
    path: str
    rank: int | None
    # How many processes that attempt has, or 0 if another controller cannot adopt them.
    group_size: int


class Spawn(Message):
    """Have the fork server at the address `parent` start a process. Spawned follows if it can, and Ended
    always.
    """

    id: int
    parent: str
    launch: LaunchSpec
    label: Label | None = None


class Relabel(Message):
    """The process now belongs to another child."""

    id: int
    label: Label


class StopReason(Message):
    """Why the process is about to be stopped. A later controller could not tell that from how it ends."""

    id: int
    # How it has failed, as by a hang, or None if it has not. The Cause is pickled, since it may quote a
    # file name that is not UTF-8.
    cause: bytes | None


class Outlive(Message):
    """If the controller is lost, keep all running, and wait for another. The answer is Listening."""

    id: int
    # Of this controller. Each later one has a higher term, and proves itself with this certificate.
    term: int
    certificate: str
    # The seconds without any controller, after which the processes save and end.
    patience: float
    # The ledger's folder, which this host may not have.
    ledger: str


class Acknowledge(Message):
    """The run folder has so many of this connection's Wrote and Data, counting those in its Hello first."""

    count: int


class RenewElsewhere(Message):
    """Renew the lease with these credentials, and under this name, from now on."""

    credentials: bytes
    agent: str


class Disown(Message):
    """No controller will want these processes. They get their orphan grace, to save and end."""


class Signal(Message):
    """Send a signal to a process, or to its whole process group."""

    id: int
    signum: int
    whole_group: bool = False


class StopProgram(Message):
    """Send a program's process group this signal, or SIGTERM if it handles only that. See stop_signal.py."""

    id: int
    signum: int


class Inspect(Message):
    """The answer is Inspected. Taking the stack of a frozen process lets it run again."""

    id: int
    process: int
    stack: bool


class Data(Message):
    """Opaque bytes from a process's link. An empty payload says that the link has closed."""

    id: int
    payload: bytes
    # In a detached run: a random name for the process, and this message's number among those that it has
    # sent. An event keeps it in the journal, where a later controller sees which events are there already.
    receipt: tuple[str, int] | None = None


class Tell(Message):
    """Opaque bytes for the link of each of these processes."""

    ids: list[int]
    payload: bytes


class AnswerIdent(Message):
    """Tell this store's gate which of this host's connections are ours. See net/tunnels/ident.py."""

    gate: tuple[str, int]
    key: bytes


class Die(Message):
    """A fault injection: the agent sends itself SIGKILL."""


class CompareFiles(Message):
    """Which of these folders differ here, given their files' digests? The answer is FilesDone."""

    id: int
    roots: dict[str, dict[str, bytes]]


class File(msgspec.Struct, array_like=True):
    """A file of the controller's, under its absolute path there."""

    path: str
    data: bytes
    is_executable: bool


class CopyFiles(Message):
    """Keep a copy of these. The answer is FilesDone, with the place."""

    id: int
    files: list[File]
    folders: list[str]


class SendWritten(Message):
    """Send more of the files that have been written into the copy. The answer is WrittenPart."""

    id: int


class WrittenPart(Message):
    """The next bytes of the file that the controller would have at `path`. The last answer has no path."""

    id: int
    path: bytes = b""
    data: bytes = b""
    error: str = ""


class MarkFolders(Message):
    """The answer is FilesDone, with the mark that each of these folders has here."""

    id: int
    folders: list[str]


class KeeperAddress(msgspec.Struct, frozen=True, array_like=True):
    """Where a job's blocks of memory are kept: an abstract Unix address, and one for other hosts."""

    local: str
    host: str
    port: int


class AskKeeper(Message):
    """The answer is KeeperState. With an `address` to listen on, a job that has no keeper here gets one."""

    id: int
    key: bytes
    address: str = ""


class CopyBlocks(Message):
    """Send so many bytes of each of these blocks to another keeper. The answer is KeeperState."""

    id: int
    key: bytes
    sizes: dict[str, int]
    to: KeeperAddress


class ForgetBlocks(Message):
    """Free the job's blocks of generations `before` this one. With None, close its keeper."""

    key: bytes
    before: int | None


class KeeperState(Message):
    """The label of each block that a job's keeper has. See keeper/."""

    id: int
    address: KeeperAddress | None = None
    labels: dict[str, bytes] = {}
    error: str = ""


class FilesDone(Message):
    """The answer to CompareFiles, CopyFiles and MarkFolders."""

    id: int
    paths: list[str] = []
    error: str = ""


class Warmed(Message):
    """The fork server's address, or the error that it met."""

    id: int
    address: str = ""
    # Why children of this server have to start cold.
    fork_hazard: str = ""
    error: Cause | None = None


class Spawned(Message):
    """The process exists, with this pid on its host."""

    id: int
    pid: int


class Wrote(Message):
    """Output of a process, after this many lines were dropped because the connection was behind."""

    id: int
    fd: int
    data: bytes
    lines_dropped: int


class Ended(Message):
    """The process and all its descendants are gone. No cause means exit code 0."""

    id: int
    cause: Cause | None


class Survivor(msgspec.Struct, array_like=True):
    """A process that an earlier controller has started. It may have ended since."""

    id: int
    label: Label
    pid: int = 0
    # The payloads that it has sent or been told, compacted as takeover/transcript.py describes.
    transcript: list[bytes] = []
    # What it has said and written that no controller has acknowledged.
    unheard: list[Wrote | Data] = []
    has_link_closed: bool = False
    end: Ended | None = None
    # By its host's clock.
    ended_at: float = 0.0
    # Set if a controller had begun to stop it before it ended.
    stop_reason: StopReason | None = None

    @property
    def is_innocent(self) -> bool:
        """Whether a controller has stopped it although it had not failed."""
        return self.stop_reason is not None and self.stop_reason.cause is None


class Hello(Message):
    """An agent's first message to each controller. The answer is Welcome."""

    protocol: int
    host: str
    pid: int
    has_gpu: bool
    address: str
    # Set for each process, so that collectives use the network of `address`, and tunnels find this agent.
    env: dict[str, str]
    sys_path: list[str]
    survivors: list[Survivor] = []


class Listening(Message):
    """Where a new controller finds this agent. With no port, `address` is an abstract Unix address."""

    id: int
    address: str = ""
    port: int = 0
    token: str = ""
    error: str = ""


class Superseded(Message):
    """A later controller has taken over, so this one must give no more orders to anyone."""


class Inspected(Message):
    """The answer to Inspect. `frozen` says that the process is stopped, as by SIGSTOP."""

    id: int
    frozen: bool = False
    stack: str = ""


class Preempt(Message):
    """The agent has been told that its host is about to be taken away, by this signal."""

    signum: int = 0


ToAgent = (
    Ping
    | Welcome
    | Dismiss
    | Warm
    | Spawn
    | Signal
    | StopProgram
    | Inspect
    | Die
    | AnswerIdent
    | Tell
    | CompareFiles
    | CopyFiles
    | MarkFolders
    | SendWritten
    | AskKeeper
    | CopyBlocks
    | ForgetBlocks
    | Relabel
    | StopReason
    | Outlive
    | Acknowledge
    | RenewElsewhere
    | Disown
)
ToController = (
    Ping
    | Hello
    | Warmed
    | Spawned
    | Wrote
    | Ended
    | Inspected
    | Preempt
    | Data
    | FilesDone
    | WrittenPart
    | KeeperState
    | Listening
    | Superseded
)

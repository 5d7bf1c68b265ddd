"""What the GPU modules raise, on either platform."""

import errno
import os

_NETWORK_ERRNOS = (
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.EPIPE,
    errno.ETIMEDOUT,
)


def names_network_fault(text: str) -> bool:
    """Whether the text of an `ncclSystemError` is about a connection, so that a peer may be its cause.

    NCCL gives that code for any system call that fails: for a peer that died while we connected, but also
    for a limit on locked memory or a full /dev/shm. Only the call's own error, in the text, tells which.
    """
    return any(os.strerror(code) in text for code in _NETWORK_ERRNOS)


class GpuError(RuntimeError):
    """A call failed, and the process may go on using the GPU. `code` is the library's own, if it gave one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class FatalGpuError(GpuError):
    """Every later call in this process will fail too."""


class GpuOutOfMemory(GpuError):
    """The device has no room for an allocation, or for a context."""


class Unavailable(GpuError):
    """There is no such library here, or it is too old for this call."""


class TimedOut(GpuError, TimeoutError):
    """A wait for the device, or for the other ranks, has run out of time."""


class CollectiveError(GpuError):
    """The communicator is of no more use. Abort it, and connect a new one."""


class PeerLost(CollectiveError, ConnectionError):
    """Another rank of the communicator has died, or cannot be reached."""


class Aborted(CollectiveError, ConnectionError):
    """This process has aborted the communicator."""

"""What the GPU modules raise, on either platform."""


class GpuError(RuntimeError):
    """A call failed, and the process may go on using the GPU. `code` is the library's own, if it gave one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class FatalGpuError(GpuError):
    """Every later call in this process will fail too."""


class GpuOutOfMemory(GpuError):
    pass


class Unavailable(GpuError):
    """There is no such library here, or it is too old for this call."""


class TimedOut(GpuError, TimeoutError):
    pass


class CollectiveError(GpuError):
    """The communicator is of no more use. Abort it, and connect a new one."""


class PeerLost(CollectiveError, ConnectionError):
    pass


class Aborted(CollectiveError, ConnectionError):
    pass

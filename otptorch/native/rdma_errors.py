"""What RDMA can raise. The compiled module imports these, so they exist where it was not built."""

import errno
import os


class RdmaError(Exception):
    """RDMA did not work. Another way to the peer still may."""


class RdmaUnavailable(RdmaError):
    """This host cannot use RDMA. The message says why, and what to do."""


class VerbsCallFailed(RdmaError):
    """A call into libibverbs failed with `.errno`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message, code)
        self.errno = code

    def __str__(self) -> str:
        return str(self.args[0])


class Stalled(RdmaError, TimeoutError):
    """A transfer ran out of time."""


class TransferFailed(RdmaError):
    """A read or write completed with an error, which ends its connection."""

    advice = "Look for the device's own report in dmesg."

    def __str__(self) -> str:
        return f"An RDMA transfer failed: {self.args[0]} (vendor code {self.args[1]:#x}). {self.advice}"


class AccessDenied(TransferFailed):
    """The peer's NIC has refused the access."""

    advice = "The key is wrong, or the peer's region is closed, too small or not open to this operation."


class PeerUnreachable(TransferFailed):
    """The peer's NIC has acknowledged nothing, through all the retries."""

    advice = "The peer has died or cannot be reached. If it lives, compare `otptorch doctor` on both hosts."


_LOCKED_MEMORY = "Raise the limit on locked memory: `ulimit -l unlimited`, or IPC_LOCK in a container."
_PERMISSION = "Give this user, or this container, access to /dev/infiniband."
_CURES = {
    errno.ENOMEM: _LOCKED_MEMORY,
    errno.EPERM: f"{_LOCKED_MEMORY} {_PERMISSION}",
    errno.EACCES: _PERMISSION,
    errno.ENOENT: _PERMISSION,
    errno.ENODEV: "`otptorch doctor` lists the devices.",
    errno.EFAULT: "The device cannot pin this memory. GPU memory needs dmabuf or a peermem kernel module.",
    errno.EOPNOTSUPP: "The device or its driver lacks this feature.",
    errno.EMFILE: "Raise `ulimit -n`.",
}
_OTHERWISE = "Check the port and its GID with `otptorch doctor`."


def refusal(call: str, code: int) -> VerbsCallFailed:
    """The error for a libibverbs `call` that has failed with the errno `code`, with the likely cure."""
    return VerbsCallFailed(f"{call} failed: {os.strerror(code)}. {_CURES.get(code, _OTHERWISE)}", code)

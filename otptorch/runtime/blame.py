"""Telling the rank that failed from the ranks that failed because of it."""

import re

from otptorch.journal.causes import Cause, Exited, Raised
from otptorch.native.gpu.errors import names_network_fault

# Searched for in the whole traceback, since a script may catch such an error and raise its own.
_PEER_ERROR = re.compile(
    r"^(torch\.distributed\.)?Dist(Backend|Network|Store)Error"
    r"|^RuntimeError: .*(Connection (closed|reset) by|Broken pipe|gloo/|NCCL (error|communicator))"
    r"|^RuntimeError: status: (Unknown|Unavailable)",  # TorchFT, when the rank with its Manager has gone.
    re.MULTILINE,
)


def is_secondhand(cause: Cause | None) -> bool:
    """Whether this is what a rank sees when another has left a collective."""
    if isinstance(cause, Exited):  # It printed the error in its own way, and chose its own exit code.
        found = re.search(r"gloo/transport|Connection closed by peer|NCCL error", cause.stderr)
        return bool(found) and not _is_local_nccl_fault(cause.stderr)
    if isinstance(cause, Raised):
        return bool(_PEER_ERROR.search(cause.traceback)) and not _is_local_nccl_fault(cause.traceback)
    return False


def _is_local_nccl_fault(text: str) -> bool:
    """torch raises the same type for a lost peer and for a fault of this host, such as a full /dev/shm."""
    return "ncclSystemError" in text and not names_network_fault(text)

"""Telling the rank that failed from the ranks that failed because of it."""

import re

from otptorch.journal.causes import Cause, Exited, Raised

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
        return bool(re.search(r"gloo/transport|Connection closed by peer|NCCL error", cause.stderr))
    return isinstance(cause, Raised) and bool(_PEER_ERROR.search(cause.traceback))

"""Telling the rank that failed from the ranks that failed because of it."""

import re

from otptorch.journal.causes import Cause, Raised

_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by|Broken pipe|gloo/|\[/\S*gloo|NCCL (error|communicator)|nccl\w+Error", re.I
)


def is_secondhand(cause: Cause | None) -> bool:
    """Whether this is what a rank sees when another has left a collective."""
    return isinstance(cause, Raised) and (
        cause.type in ("DistBackendError", "DistNetworkError", "DistStoreError")
        or (cause.base == "RuntimeError" and bool(_PEER_ERROR.search(cause.message)))
    )

"""torch 2.13: under torchrun's variables, every TCP rendezvous is taken to be the launcher's store.

A script that picks its own port would wait for a server that nobody starts. Here it gets its own, as it
does under plain Python.
"""

import os
import sys
from typing import Any

_FLAG = "TORCHELASTIC_USE_AGENT_STORE"


def apply(our_port: int) -> None:
    """From now on, only a rendezvous on `our_port` is taken to be with the replica's store."""
    module: Any = sys.modules["torch.distributed.rendezvous"]  # The package's own name for it is a function.
    create = module._create_c10d_store

    def create_ours_or_theirs(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        flag = None if port == our_port else os.environ.pop(_FLAG, None)
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            if flag:
                os.environ[_FLAG] = flag

    module._create_c10d_store = create_ours_or_theirs

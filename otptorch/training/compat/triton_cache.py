"""torch 2.11 to 2.16: Inductor keeps Triton's cache inside its own, unless TRITON_CACHE_DIR is set.

Inductor's cache is safe on a shared file system, and holds the kernels that a new host needs. Triton's is
not: ranks that compile the same kernel replace files that another has open. So it stays on the host.
"""

import os
import tempfile
from pathlib import Path


def keep_on_host() -> None:
    """Give this rank a folder of its own on this host for Triton's cache, unless the user has named one."""
    folder = Path(tempfile.gettempdir(), f"otptorch-triton-{os.getuid()}")
    if "TRITON_CACHE_DIR" not in os.environ:
        # It holds code that we will load, so it must not be a folder that another user made for us.
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(
                f"{folder} belongs to another user. Set TRITON_CACHE_DIR to a local folder."
            )
        os.environ["TRITON_CACHE_DIR"] = str(folder / os.environ["LOCAL_RANK"])

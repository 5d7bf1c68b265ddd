"""NCCL's and RCCL's settings, found where those libraries find them.

A site tunes its fabric once, for NCCL. Whatever else of ours uses that fabric must read the same values.
"""

import os
import pwd
from contextlib import suppress
from pathlib import Path

from otptorch.native.gpu import discovery

SITE_FOLDER = Path("/etc")


def lookup(name: str) -> str | None:
    """The value of a setting such as "NCCL_IB_HCA", or None if it is unset or empty.

    The environment comes first, then the user's file, then the site's.
    """
    if name in os.environ:
        return os.environ[name] or None
    for path in _files():
        try:
            lines = path.read_text(errors="replace").splitlines()
        except OSError:  # The libraries pass over a file that they cannot read, too.
            continue
        for line in lines:
            if line.startswith(f"{name}="):
                return line.removeprefix(f"{name}=") or None
    return None


def _files() -> list[Path]:
    """The files that NCCL or RCCL would read settings from, the user's before the site's."""
    name = "nccl.conf"
    if discovery.torch_platform() == "hip":
        name = "rccl.conf"
    chosen = os.environ.get("NCCL_CONF_FILE")
    if chosen:
        return [Path(chosen), SITE_FOLDER / name]
    # NCCL 2.30 takes the home folder from HOME, and older versions from the user's account.
    homes = [os.environ.get("HOME")]
    with suppress(KeyError):  # A container's user may have no account.
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return [*(Path(home, f".{name}") for home in homes if home), SITE_FOLDER / name]

"""Which network interface Gloo and NCCL (or RCCL) use in a supervised process.

Best first: the libraries' own variables, an interface that the user chose, NCCL's configuration files,
and the interface of the host's address.
"""

import os
import pwd
from contextlib import suppress
from pathlib import Path

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
# Carries our guess to a new process, since only there is it known whether the job sets NCCL_CONF_FILE.
_GUESS = "OTPTORCH_NCCL_IFNAME_GUESS"
_SITE_FOLDER = Path("/etc")


def variables(interface: str, *, is_guess: bool) -> dict[str, str]:
    """What an agent adds to the environment of each of its processes."""
    exact_name = f"={interface}"  # Without the "=", NCCL takes it for a prefix.
    ours = {_GLOO: interface}
    if is_guess:
        ours[_GUESS] = exact_name
    else:
        ours[_NCCL] = exact_name
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def apply_guess() -> None:
    """In a new process, give NCCL the agent's guess, unless one of NCCL's files names an interface.

    NCCL lets a variable outrank its files, so setting one would override the site's choice.
    """
    guess = os.environ.pop(_GUESS, None)
    if guess and not any(_names_an_interface(path) for path in _configuration_files()):
        os.environ.setdefault(_NCCL, guess)


def _configuration_files() -> list[Path]:
    files = [_SITE_FOLDER / "nccl.conf", _SITE_FOLDER / "rccl.conf"]
    if os.environ.get("NCCL_CONF_FILE"):
        return [*files, Path(os.environ["NCCL_CONF_FILE"])]
    with suppress(KeyError):  # A container's user may have no entry.
        home = Path(pwd.getpwuid(os.getuid()).pw_dir)  # NCCL does not look at $HOME.
        files += [home / ".nccl.conf", home / ".rccl.conf"]
    return files


def _names_an_interface(path: Path) -> bool:
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return False  # NCCL too passes over a file that it cannot read.
    return any(line.startswith(f"{_NCCL}=") for line in lines)

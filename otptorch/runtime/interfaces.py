"""Which network interface Gloo and NCCL (or RCCL) use in a supervised process.

Best first: the libraries' own variables, an interface that the user chose, NCCL's configuration files,
and the interface of the host's address.
"""

import os

from otptorch.native import nccl_settings

_GLOO = "GLOO_SOCKET_IFNAME"
_NCCL = "NCCL_SOCKET_IFNAME"
# Carries our guess to a new process, since only there is it known whether the job sets NCCL_CONF_FILE.
_GUESS = "OTPTORCH_NCCL_IFNAME_GUESS"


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
    if guess and nccl_settings.lookup(_NCCL) is None:
        os.environ.setdefault(_NCCL, guess)

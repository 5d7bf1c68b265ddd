"""Giving a part a network of its own, as `make bench` does. A limit on its link then slows nothing else."""

import subprocess
from collections.abc import Sequence

from benchmarks.sitting import IS_ISOLATED, ISOLATED, NO_TELEMETRY, tc_command

PROBE_SECONDS = 20


def closed_off(argv: Sequence[object]) -> list[object]:
    """The command that runs `argv` with only a loopback link, and with telemetry switched off."""
    variables = NO_TELEMETRY | {IS_ISOLATED: "1"}
    return [*ISOLATED, "env", *(f"{name}={value}" for name, value in variables.items()), *argv]


def _complaint(argv: Sequence[str]) -> str:
    """What goes wrong when `argv` runs closed off, or "" if nothing does."""
    try:
        ended = subprocess.run([*ISOLATED, *argv], capture_output=True, text=True, timeout=PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (ended.stderr.strip() or f"status {ended.returncode}") if ended.returncode else ""


def why_no_namespaces() -> str:
    """The reason to skip the parts that must be closed off, or "" if they can run."""
    complaint = _complaint(["true"])
    return complaint and f"it needs `unshare`, `ip` and user namespaces ({complaint})"


def why_no_link_limit() -> str:
    """The reason to skip the parts that limit their link, or "" if they can run."""
    complaint = _complaint(tc_command(1000))
    return complaint and f"it needs `unshare`, `ip`, `tc` and user namespaces ({complaint})"

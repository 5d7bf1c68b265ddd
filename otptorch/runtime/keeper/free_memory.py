"""How much more memory this process could use: what its host has free, within the limits of its cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """In bytes. Cached files count as free, since the kernel gives them up on demand."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be on any cgroup above ours: Slurm's is on the job, and Kubernetes has one on the pod."""
    try:
        lines = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # In a container, the mount may begin further down, so that only the top of this path exists.
        ours = Path(path.lstrip("/"))
        for each in (ours, *ours.parents):
            if not controllers:
                yield from _room(_CGROUPS / each, ["memory.max", "memory.high"], "memory.current", "")
            elif "memory" in controllers.split(","):
                folder = _CGROUPS / "memory" / each
                yield from _room(folder, ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")


def _room(folder: Path, limits: list[str], usage: str, prefix: str) -> Iterator[int]:
    """What is left under each limit of one cgroup. The other arguments are its version's names for things."""
    for name in limits:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limit = int((folder / name).read_text())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield limit - int((folder / usage).read_text()) + cached

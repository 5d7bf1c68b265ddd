"""Fetching what a job has written into a host's temporary copy of the code, before that host is given back.

A script that saves to "model.pt" does not know that its working folder is such a copy. The files go to a new
folder of the run's, since in their own places they could overwrite the user's, which the host never had.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import trio

from otptorch.journal.events import FilesFetched
from otptorch.journal.folder import unused_path
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.tree.node import Context

# How long a host may take over one part of a file.
_PART_SECONDS = 120.0


def _new_folder(parent: Path, host: str) -> Path:
    """Make a folder for this host's files. A host may serve a run several times, and gets one for each."""
    folder = unused_path(parent, host.replace("/", "-").lstrip("."))
    folder.mkdir(parents=True)
    return folder


def _place_of(original: Path) -> Path:
    """Where a file goes within that folder: by its path from the working folder, or else from the root."""
    original = Path(os.path.normpath("/" / original))
    if original.is_relative_to(Path.cwd()):
        return original.relative_to(Path.cwd())
    return original.relative_to("/")


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


async def fetch_results(host: Host, parent: Path) -> FilesFetched | None:
    """Copy the host's new and changed files to a folder beneath `parent`. None if there were none."""
    folder = None
    files = set()
    size = 0
    error = ""
    try:
        while True:
            with trio.fail_after(_PART_SECONDS):
                part = await host.ask(wire.SendWritten(0), wire.WrittenPart)
            error = error or part.error
            if not part.path:
                break
            folder = folder or _new_folder(parent, host.name)
            path = folder / _place_of(Path(os.fsdecode(part.path)))
            await trio.to_thread.run_sync(_append, path, part.data)
            files.add(path)
            size += len(part.data)
    except trio.TooSlowError:
        error = f"the host sent nothing for {_PART_SECONDS:g} s"
    except (CannotStart, OSError) as failure:
        error = str(failure)
    if not (files or error):
        return None
    return FilesFetched(str(folder or parent), len(files), size, error, host=host.name)


async def keep_results(context: Context, hosts: Sequence[Host]) -> None:
    """Fetch what a supervisor's attempt has written where it would be deleted with its hosts.

    If that fails, the files may have been the run's result, so the run must not end with status 0. An attempt
    that has itself failed is excused: its hosts may be dying, and its successor writes the files again. So
    is one that was stopped, if the host went with it.
    """
    parent = (context.shared.journal.folder or Path.cwd()) / "from-hosts"

    async def fetch(host: Host) -> None:
        fetched = await fetch_results(host, parent)
        if fetched is None:
            return
        context.emit(fetched)
        is_excused = context.outcome.failed if context.outcome else bool(host.lost)
        if fetched.error and not is_excused:
            why = (
                f"files that it wrote on {host.name} could not be fetched, and are lost ({fetched.error}). "
                "Write results to an absolute path on a shared file system"
            )
            context.shared.unmended.add(replace(context.exit("gave_up"), why=why), is_final=True)

    async with trio.open_nursery() as nursery:
        for host in hosts:
            if host.moved and not host.lost:
                nursery.start_soon(fetch, host)

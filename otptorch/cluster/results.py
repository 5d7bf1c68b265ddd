"""Fetching what a job has written into a host's temporary copy of the code, before that host is given back.

A script that saves to "model.pt" does not know that its working folder is such a copy. The files go to a new
folder of the run's, since in their own places they could overwrite the user's, which the host never had.
"""

import itertools
import os
from pathlib import Path

import trio

from otptorch.journal.events import FilesFetched
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host

# How long a host may take over one part of a file.
_PART_SECONDS = 120.0


def _new_folder(parent: Path, host: str) -> Path:
    """A host may serve a run several times, and each of those gets a folder."""
    name = host.replace("/", "-").lstrip(".")
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    folder = next(parent / each for each in names if not (parent / each).exists())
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

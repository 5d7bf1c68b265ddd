"""Accelerate's own checkpoints. Each gets a note of the job's step, for a replay that begins there."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_NOTE = "otptorch.json"


class SaveNote(NamedTuple):
    """Which run has made a checkpoint, and at which step. `is_whole` is set once all of it is written."""

    run: str = ""
    step: int = 0
    is_whole: bool = False


def read_note(folder: str | Path) -> SaveNote:
    """A checkpoint that was made without otptorch counts as step 0."""
    try:
        return SaveNote(**json.loads((Path(folder) / _NOTE).read_text()))
    except (OSError, ValueError, TypeError):
        return SaveNote()


def _write_note(folder: str | Path, note: SaveNote) -> None:
    (Path(folder) / _NOTE).write_text(json.dumps(note._asdict()))


def _find_number(accelerator: Any, note: SaveNote) -> bool:
    """Sets the number of the next automatically named checkpoint. False if this step is saved already.

    Other replicas may have saved some of this run's, so the number comes from the folder, and not from our
    own count.
    """
    folders = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    ours = {}
    for folder in folders:
        if read_note(folder).run == note.run:
            ours[int(folder.name.rpartition("_")[2])] = folder
    if not ours:
        return True
    number = max(ours)
    last = read_note(ours[number])
    accelerator.wait_for_everyone()
    if not last.is_whole and accelerator.state.is_main_process:  # Its writer has died.
        shutil.rmtree(ours[number])
    accelerator.wait_for_everyone()
    accelerator.project_configuration.iteration = number + last.is_whole
    return not (last.is_whole and last.step == note.step)


def save_with_note(accelerator: Any, note: SaveNote, save: Callable[[], Any]) -> None:
    """Calls `save`, which is Accelerate's `save_state`, and puts the note in the folder that it makes."""
    if accelerator.project_configuration.automatic_checkpoint_naming and not _find_number(accelerator, note):
        return
    if not accelerator.state.is_main_process:
        save()
        return
    with accelerator.register_save_state_pre_hook(lambda _, __, folder: _write_note(folder, note)):
        folder = save()
    _write_note(folder, note._replace(is_whole=True))

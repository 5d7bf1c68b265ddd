"""Accelerate's own checkpoints. Each gets a note of the job's step, for a replay that begins there."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_NOTE = "otptorch.json"


class SaveNote(NamedTuple):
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
    """With automatic names, go on from what any replica has saved. False if this step is among that."""
    folders = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    ours = {int(each.name.rpartition("_")[2]): each for each in folders if read_note(each).run == note.run}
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
    if accelerator.project_configuration.automatic_checkpoint_naming and not _find_number(accelerator, note):
        return
    if not accelerator.state.is_main_process:
        save()
        return
    with accelerator.register_save_state_pre_hook(lambda _, __, folder: _write_note(folder, note)):
        folder = save()
    _write_note(folder, note._replace(is_whole=True))

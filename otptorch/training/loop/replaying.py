"""A joiner runs a turn from its top, although its donor may have been in the middle of that turn.

Whatever the loop does to the state on its way there, such as updating a moving average, would then be done
twice. So a donor finds out whether its loop does such things, and if so, the joiner keeps a copy of what it
was given, and goes back to that once its own loop has caught up.
"""

import zlib
from contextlib import suppress

from torch.utils._pytree import tree_map

from otptorch.training.loop.averaging.likeness import settings_of, take_settings
from otptorch.training.protocol.progress import Progress
from otptorch.training.state.state import State
from otptorch.training.state.tensors import copy_of, fill, flatten, local, mark_of, sample

# A close look waits for the GPU, so only an attempt's first turns get one, and those that lend the state.
_TURNS_WATCHED = 3


class EditWatch:
    """The donor's side: whether the loop changes the state between the top of a turn and its average."""

    def __init__(self, state: State) -> None:
        self.has_seen_edits = False
        self._state = state
        self._close_looks = _TURNS_WATCHED
        self._is_close = False
        self._marks: object = None

    def look_closely(self) -> None:
        """Give one more turn a close look, which also sees changes to settings and managed objects."""
        self._close_looks += 1

    def begin_turn(self) -> None:
        self._is_close = self._close_looks > 0 and not self.has_seen_edits
        self._close_looks -= self._is_close
        self._marks = self._take_marks()

    def before_average(self) -> None:
        if self._marks is not None:
            self.has_seen_edits |= self._marks != self._take_marks()
        self._marks = None

    def _take_marks(self) -> object:
        """Something that changes if the state does. Without a close look, it is the parameters' versions."""
        state = self._state
        if not self._is_close:
            return sum(each._version for each in state.parameters)
        marks: list[object] = [*map(mark_of, state.parameters), settings_of(state)]
        for name in state.object_names:
            with suppress(Exception):  # What cannot be pickled cannot be healed either.
                skeleton, tensors = flatten(state.export_object(name))
                marks += [zlib.crc32(skeleton), *map(sample, tensors)]
        return marks


class MidTurnCopy:
    """The parameters, the optimizers' settings and the managed objects, as they are now."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._parameters = [local(each).to("cpu", copy=True) for each in state.parameters]
        self._settings = settings_of(state)
        self._objects = {name: tree_map(copy_of, state.export_object(name)) for name in state.object_names}

    def restore(self) -> None:
        state = self._state
        # Through `.data`, so that a graph which the loop has kept for another backward pass stays valid.
        fill([local(each).data for each in state.parameters], self._parameters)
        take_settings(state, self._settings)
        for name, exported in self._objects.items():
            state.load_object(name, tree_map(copy_of, exported))


class TurnReplay:
    """The joiner's side: it has a copy of a state from the middle of a turn, until its loop has caught up."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._is_loaded_mid_turn = False
        self._copy: MidTurnCopy | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether the state has had a part of this turn already, which the loop is running again."""
        return self._copy is not None

    def loaded(self, *, is_mid_turn: bool) -> None:
        """A heal has loaded a state here. It counts only once it has on all ranks, and is `adopted`."""
        self._is_loaded_mid_turn = is_mid_turn

    def adopted(self, progress: Progress) -> None:
        """Begin a replay if the new state is from the middle of a turn, and end any earlier one."""
        is_mid_turn = self._is_loaded_mid_turn or bool(progress.updates)
        self._is_loaded_mid_turn = False
        self._copy = MidTurnCopy(self._state) if is_mid_turn else None

    def undo_repeats(self) -> None:
        """Go back to the state as it was given, if a replay is under way."""
        if self._copy:
            self._copy.restore()

    def end(self) -> None:
        self._copy = None

"""One rank's share of a snapshot, as the bytes of a slot.

    label | where the pickles begin | tensors, each at a multiple of 64 bytes | pickles

The pickles are the tensors' specs, the model, and the objects with the progress. A snapshot is read only by
the run that took it, with the same sharding, so the format need not last. It is written so often that the
work for each tensor counts, which is why this does not go through a heal's or a checkpoint's packing.
"""

import io
import math
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from otptorch.runtime.keeper.requests import LABEL_BYTES, NO_LABEL
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.snapshots import SlotLabel
from otptorch.training.state.state import OUTER, State
from otptorch.training.state.tensors import fill, is_plain, local

_Spec = tuple[torch.Size, torch.dtype, torch.device]
# Where in the slot the pickles begin.
_START = struct.Struct("<Q")
_ALIGNMENT = 64


class _SlotTensor:
    """In a pickle, a call of this stands for the tensor at that place. The reader puts its own in."""


class _SlotShard:
    """The same for a DTensor, given what `State.unwrap` makes of it."""


class _SharePickler(pickle.Pickler):
    """Leaves the tensors out of the pickle, and lists them in `tensors`."""

    def __init__(self, file: io.BytesIO, state: State) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self._state = state

    # Unlike `persistent_id`, this is not called for every number and string.
    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            self.tensors.append(value)
            return _SlotTensor, (len(self.tensors) - 1,)
        if self._state.layout_of(value):
            return _SlotShard, (self._state.unwrap(value),)
        return NotImplemented


class _ShareUnpickler(pickle.Unpickler):
    """Reads what `_SharePickler` wrote. `tensor_at` gives the tensor for each place."""

    def __init__(self, file: io.BytesIO, state: State, tensor_at: Callable[[int], torch.Tensor]) -> None:
        super().__init__(file)
        self._readers = {_SlotTensor: tensor_at, _SlotShard: state.wrap}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._readers[found] if module == __name__ else found


class _SlotLayout:
    """Where each tensor lies in a slot."""

    def __init__(self, specs: Sequence[_Spec]) -> None:
        self.specs = specs
        self.pickled = pickle.dumps(specs, protocol=5)
        self._sizes = [shape.numel() * dtype.itemsize for shape, dtype, _ in specs]
        padded = (math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in self._sizes)
        *self._starts, self.end = accumulate(padded, initial=LABEL_BYTES + _ALIGNMENT)
        # For each of the two slots: its memory when we last wrote to it, and the tensors that lie in that.
        self._known: dict[int, tuple[memoryview, list[torch.Tensor]]] = {}

    def tensors_in(self, slot: int, memory: memoryview) -> list[torch.Tensor]:
        """Tensors that lie in the slot's memory. They are kept for the later snapshots in that slot."""
        if slot not in self._known or self._known[slot][0] is not memory:
            flat = torch.frombuffer(memory, dtype=torch.uint8)
            places = zip(self.specs, self._starts, self._sizes, strict=True)
            views = []
            for (shape, dtype, _), start, size in places:
                views.append(flat[start : start + size].view(dtype).view(shape))
            self._known[slot] = memory, views
        return self._known[slot][1]


class PackedShare(NamedTuple):
    """A state that is ready to be written. Its tensors are the live ones."""

    layout: _SlotLayout
    tensors: list[torch.Tensor]
    pickles: bytes

    @property
    def size(self) -> int:
        return self.layout.end + len(self.pickles)

    def write(self, label: SlotLabel, memory: memoryview, halfway: Callable[[], None]) -> None:
        """Fill a slot. `halfway` is called when half of the tensors have been copied.

        The label is erased first and written last, so a slot whose writer dies is never taken for a whole
        one.
        """
        memory[:LABEL_BYTES] = NO_LABEL
        pairs = zip(self.layout.tensors_in(label.snapshot.slot, memory), self.tensors, strict=True)
        middle = len(self.tensors) // 2
        with torch.no_grad():
            for place, (view, tensor) in enumerate(pairs):
                if place == middle:
                    halfway()
                view.copy_(tensor)
        _START.pack_into(memory, LABEL_BYTES, self.layout.end)
        memory[self.layout.end : self.size] = self.pickles
        memory[:LABEL_BYTES] = label.encode()


def _weights(state: State) -> list[torch.Tensor]:
    """The parameters and, in a job with rounds, the last synced weights and DiLoCo's momentum."""
    synced = state.algorithm.last_synced() if state.has_rounds else []
    return [*map(local, state.parameters), *synced]


def _with_extra_state(state: State) -> Iterator[torch.nn.Module]:
    """The modules that define `get_extra_state`."""
    for part in state.parts:
        for module in part.modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield module


class SharePacker:
    """Packs a rank's state. It keeps the last layout, which seldom changes once the optimizer has a state."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._layout = _SlotLayout([])
        self._with_extra_state = list(_with_extra_state(state))

    def pack(self, progress: Progress) -> PackedShare:
        """The model is pickled apart from the rest, since a reader copies only the rest out of the slot."""
        state = self._state
        objects = {name: each.state_dict() for name, each in state.stateful.items() if name != OUTER}
        extras = [module.get_extra_state() for module in self._with_extra_state]
        body = io.BytesIO()
        pickler = _SharePickler(body, state)
        pickler.dump((_weights(state), state.buffers))
        pickler.clear_memo()
        pickler.dump((objects, extras, progress))
        specs = [(each.shape, each.dtype, each.device) for each in pickler.tensors]
        if specs != self._layout.specs:
            self._layout = _SlotLayout(specs)
        return PackedShare(self._layout, pickler.tensors, self._layout.pickled + body.getvalue())

    def forget_slots(self) -> None:
        """Drop the tensors that lie in the slots, which would keep that memory mapped."""
        self._layout = _SlotLayout([])


class UnpackedShare:
    """A share that has been read, and has not touched the state yet. The model still lies in `memory`."""

    def __init__(self, state: State, memory: memoryview) -> None:
        self._state = state
        (start,) = _START.unpack_from(memory, LABEL_BYTES)
        pickles = io.BytesIO(memory[start:])
        specs = pickle.load(pickles)
        views = _SlotLayout(specs).tensors_in(0, memory)

        def copy_at(place: int) -> torch.Tensor:
            """An object may keep what it is given, and the slot will be written again."""
            device = specs[place][2]
            return views[place].to(device.type, copy=True)

        self._weights, self._buffers = _ShareUnpickler(pickles, state, views.__getitem__).load()
        self._objects, self._extras, progress = _ShareUnpickler(pickles, state, copy_at).load()
        self.progress: Progress = progress

    def load(self) -> None:
        """Overwrite the live state with this share."""
        state = self._state
        state.reshard()
        fill(_weights(state), self._weights)
        if OUTER in state.stateful:  # It has come with the weights.
            self._objects[OUTER] = state.export_object(OUTER)
        state.load_objects(self._objects)
        fill(state.buffers, self._buffers)
        for module, extra in zip(_with_extra_state(state), self._extras, strict=True):
            module.set_extra_state(extra)

"""Keeping alike what the loop's own code may change in another way on each replica.

A scheduler that is fed a replica's own loss gives it a learning rate of its own, and under LocalSGD and
DiLoCo a moving average follows a replica's own weights. So all take the leader's optimizer settings at every
sync, and the leader's other objects at the last.
"""

import hmac
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from otptorch.training.loop.averaging.exchange import Exchange
from otptorch.training.loop.averaging.finite import are_finite, total_of
from otptorch.training.protocol.sync import Agreement
from otptorch.training.state.state import State
from otptorch.training.state.tensors import TensorSpec, checksum, empty, flatten, local, spec_of, unflatten

_PROOF_BYTES = 32


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, tuple) and all(map(_is_number, value)))


def _groups(state: State) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = state.stateful["optimizer"].param_groups
    return groups


def settings_of(state: State) -> bytes:
    """The numbers in the optimizers' parameter groups."""
    numbers = [{key: value for key, value in group.items() if _is_number(value)} for group in _groups(state)]
    return json.dumps(numbers, default=float, sort_keys=True).encode()


def follows_own_loss(state: State) -> bool:
    """Whether a scheduler is managed that may be fed a replica's own loss."""
    return any(isinstance(each, ReduceLROnPlateau) for each in state.stateful.values())


def tensor_settings(state: State) -> list[torch.Tensor]:
    """A learning rate that is a tensor travels with the buffers, so that nobody waits to read it."""
    return [value for group in _groups(state) for value in group.values() if isinstance(value, torch.Tensor)]


def take_settings(state: State, settings: bytes) -> None:
    """Put what `settings_of` gave into the optimizers. Values that are equal keep their own types."""
    for group, numbers in zip(_groups(state), json.loads(settings), strict=True):
        theirs = {key: tuple(each) if isinstance(each, list) else each for key, each in numbers.items()}
        group.update({key: each for key, each in theirs.items() if group.get(key) != each})


class _FlatObject(NamedTuple):
    """A managed object's state, as `flatten` gives it: a pickle, and the tensors that were taken out."""

    skeleton: bytes
    tensors: list[torch.Tensor]


class LeadersCopy:
    """What we are to take from the leader of a sync. Making it takes part in the sync, and may raise."""

    def __init__(self, state: State, exchange: Exchange, agreement: Agreement, replica: int, secret: bytes):
        self._state = state
        self._exchange = exchange
        self._leader = agreement.leader
        self._is_leader = replica == self._leader
        self._secret = secret
        self._settings = b""
        self._objects: dict[str, _FlatObject] = {}
        self._edited_weights: dict[int, torch.Tensor] = {}
        # Whether the loop has yet to run the rest of a turn, which may change what is equal now.
        self._is_mid_turn = not agreement.headers[replica].finishes
        if agreement.ending == "finished" and not (agreement.is_every_step or agreement.contributors):
            self._edited_weights = self._leaders_edits()
        is_last = agreement.ending == "finished" and len(agreement.headers) > 1
        if is_last or len({header.settings for header in agreement.headers.values()}) > 1:
            self._settings = self._from_leader(settings_of(state))
        if is_last:
            self._objects = dict(self._objects_to_end_with())

    def _from_leader(self, ours: bytes) -> bytes:
        return self._exchange.share(ours if self._is_leader else b"")[self._leader]

    def _leaders_tensor(self, ours: torch.Tensor) -> torch.Tensor:
        """The leader's counterpart of this tensor, on the CPU."""
        return self._exchange.broadcast([ours], self._leader)[0].cpu()

    def _leaders_edits(self) -> dict[int, torch.Tensor]:
        """The weights that the leader's loop has changed since the last round's sync, as by pruning them."""
        weights = [local(each) for each in self._state.trained]
        pairs = zip(weights, self._state.algorithm.last_synced(), strict=False) if self._is_leader else ()
        edited = [place for place, (now, synced) in enumerate(pairs) if not torch.equal(now, synced.to(now))]
        if not are_finite([total_of(weights[place]) for place in edited]):
            edited = []
        places = json.loads(self._from_leader(json.dumps(edited).encode()))
        return {place: self._leaders_tensor(weights[place]) for place in places}

    def take_edited_weights(self) -> None:
        """Make the weights that the leader has edited the synced ones."""
        for place, weights in self._edited_weights.items():
            self._state.algorithm.last_synced()[place].copy_(weights)

    def _objects_to_end_with(self) -> Iterator[tuple[str, _FlatObject]]:
        """Each managed object that we must load after the last turn, so that all replicas end alike.

        That is the leader's if they differ now. If they are equal, it is a copy of our own, in case the rest
        of our turn changes it.
        """
        for name in sorted(self._state.object_names):
            skeleton = mark = b""
            tensors: list[torch.Tensor] = []
            with suppress(Exception):  # What cannot be pickled cannot be healed or saved either.
                skeleton, tensors = flatten(self._state.export_object(name))
                mark = str((zlib.crc32(skeleton), [*map(checksum, tensors)])).encode()
            marks = set(self._exchange.share(mark).values())
            if b"" in marks:
                continue
            if len(marks) == 1:
                if self._is_mid_turn:
                    copies = [each.detach().to("cpu", copy=True) for each in tensors]
                    yield name, _FlatObject(skeleton, copies)
                continue
            # Nothing is unpickled that does not come from a holder of the job's secret.
            signed = self._from_leader(self._proof(skeleton) + skeleton)
            proof, skeleton = signed[:_PROOF_BYTES], signed[_PROOF_BYTES:]
            if not hmac.compare_digest(proof, self._proof(skeleton)):
                raise ConnectionError(f"the leader's {name} came without the job's proof")
            specs = json.loads(self._from_leader(json.dumps([*map(spec_of, tensors)]).encode()))
            sent = tensors if self._is_leader else map(empty, specs)
            yield name, _FlatObject(skeleton, [self._leaders_tensor(each) for each in sent])

    def _proof(self, skeleton: bytes) -> bytes:
        return hmac.digest(self._secret, b"objects " + skeleton, "sha256")

    def take_settings(self) -> None:
        if self._settings:
            take_settings(self._state, self._settings)

    def take_all(self) -> None:
        """Take the leader's settings and objects. The loop must have finished with its last turn."""
        self.take_settings()
        while self._objects:
            self._take_object(*self._objects.popitem())

    def _take_object(self, name: str, flattened: _FlatObject) -> None:
        skeleton, tensors = flattened

        def on_their_devices(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
            return [each.to(device) for each, (_, _, device) in zip(tensors, specs, strict=True)]

        self._state.load_object(name, unflatten(skeleton, on_their_devices))

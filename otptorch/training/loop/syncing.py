"""Carrying out the actions of a sync: what is offered, averaged and applied, and what went wrong."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec import structs

from otptorch.training.loop.accumulation import Accumulation
from otptorch.training.loop.exchange import Exchange
from otptorch.training.loop.finite import is_finite
from otptorch.training.protocol import messages
from otptorch.training.protocol.place import UnfitData
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.rank.peers import Peers
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill


class Syncer:
    """The methods that talk to peers give None or False on failure. `report_failure` then says why."""

    def __init__(self, replica: int, ranks: int, state: State, peers: Peers) -> None:
        # The microbatches of the step under way, if it has any.
        self.accumulation: Accumulation | None = None
        self._ranks = ranks
        self._replica = replica
        self._state = state
        self._peers = peers
        self._exchange = Exchange(peers, replica)
        # It is kept from one try to the next, since DiLoCo's takes a pass over the model to make.
        self._offered: list[torch.Tensor] | None = None
        self._mean: list[torch.Tensor] | None = None
        # In place of that, under `exact`: the sum, its scales, and what it is to be divided by.
        self._exact_total: tuple[torch.Tensor, bytes, float] | None = None
        self._buffers: list[torch.Tensor] = []
        self._error: Exception | None = None

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error

    def offer(self) -> bool:
        """Returns whether this round's work is finite."""
        self._offered = self._state.algorithm.offer()
        return is_finite(self._offered)

    def share_headers(self, quorum: messages.Train, header: Header) -> dict[int, Header] | None:
        self._mean = self._exact_total = None
        if self.accumulation and self.accumulation.is_exact:
            header = structs.replace(header, scales=self.accumulation.scales())
        with self._keeping_error():
            self._peers.enter(quorum)
            return self._exchange.headers(header)
        return None

    def average(self, agreement: Agreement) -> bool:
        objection = agreement.objection(self._replica, self._state.progress.place)
        if objection:
            raise UnfitData(objection)
        with self._keeping_error():
            if agreement.contributors:
                self._average(agreement)
                self._buffers = self._exchange.broadcast(self._state.buffers, agreement.buffer_source)
            return True
        return False

    def _average(self, agreement: Agreement) -> None:
        weights = {replica: agreement.headers[replica].weight for replica in agreement.contributors}
        if agreement.is_dealt:  # A weight is a sum over the replica's ranks, whose gradients are their mean.
            factor = float(self._replica in weights)
            divisor = sum(weights.values()) / self._ranks
        else:
            factor = weights.get(self._replica, 0) / max(weights.values())
            divisor = sum(weights.values()) / max(weights.values())
        if self.accumulation and self.accumulation.is_exact:
            scales = bytes(map(max, zip(*(each.scales for each in agreement.headers.values()), strict=True)))
            self._exact_total = self._peers.sum(self.accumulation.offer(scales)), scales, divisor
        else:
            self._mean = self._exchange.mean(self._offered or self._state.algorithm.offer(), factor, divisor)

    def confirm(self) -> bool:
        with self._keeping_error():
            self._exchange.confirm()
            return True
        return False

    def report_failure(self) -> None:
        error, self._error = self._error, None
        assert error is not None
        self._mean = self._exact_total = None
        self._peers.report(error)
        # The process group keeps the error, whose frames would keep this try's copy of the model.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None

    def apply(self) -> None:
        """Put the confirmed average into the gradients or the weights."""
        if self.accumulation and self._exact_total:
            self.accumulation.take(*self._exact_total)
        elif self._mean is not None:
            self._state.algorithm.apply(self._mean)
        else:  # Nobody had finite work, so all go back to where the round began.
            self._state.algorithm.resume()
            self._state.undo_forward_pass()
        if self._buffers:
            fill(self._state.buffers, self._buffers)
        self.forget()

    def forget(self) -> None:
        """Drop the copies of a sync that is over, or that a heal has made pointless."""
        self._offered = None
        self._mean = self._exact_total = None
        self._buffers = []

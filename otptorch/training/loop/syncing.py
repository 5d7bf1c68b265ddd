"""Carrying out the actions of a sync: what is offered, averaged and applied, and what went wrong."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

import torch
from msgspec import structs

from otptorch.training.loop.accumulation import Accumulation
from otptorch.training.loop.exact import ExactSum
from otptorch.training.loop.exchange import Exchange
from otptorch.training.loop.finite import are_finite, total_of
from otptorch.training.loop.means import ExactTotals, Means, Measures, Rooms
from otptorch.training.loop.overlap import Overlap, SumPlan
from otptorch.training.protocol import messages
from otptorch.training.protocol.place import UnfitData
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.rank.peers import Peers
from otptorch.training.settings import EveryStep, Sync
from otptorch.training.state.gradients import zero_gradients
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill, local


def _as_bits(flags: list[bool]) -> bytes:
    return sum(flag << place for place, flag in enumerate(flags)).to_bytes((len(flags) + 7) // 8, "little")


def _used_by_any(headers: Iterable[Header]) -> list[int]:
    bits = reduce(or_, (int.from_bytes(header.used, "little") for header in headers))
    return [place for place in range(bits.bit_length()) if bits >> place & 1]


class Syncer:
    """The methods that talk to peers give None or False on failure. `report_failure` then says why."""

    def __init__(self, replica: int, ranks: int, sync: Sync, state: State, peers: Peers) -> None:
        # The microbatches of the step under way, if it has any.
        self.accumulation: Accumulation | None = None
        self._ranks = ranks
        self._replica = replica
        self._sync = sync
        self._state = state
        self._peers = peers
        self._exchange = Exchange(peers, replica)
        self._rooms = Rooms(peers.device)
        self._overlap = Overlap(state.trained)
        self._can_overlap = isinstance(sync, EveryStep)
        # The order in which this quorum sends gradients early, and what it will do at its next sync.
        self._order: Iterable[int] = ()
        self._next_plan: SumPlan | None = None
        # What this try at a sync has averaged, and the places of the parameters that any replica has used.
        self._means: Means | None = None
        self._used: list[int] | None = None
        self._measures = Measures(1)
        self._buffers: list[torch.Tensor] = []
        self._error: Exception | None = None

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error

    def _new_means(self, measures: Measures) -> Means:
        like = self._state.algorithm.like()
        if measures.scales:
            # A replica that has finished has no sum of its own, and sends zeros.
            exact = self.accumulation and self.accumulation.exact
            self._means = ExactTotals(self._peers, self._rooms, exact or ExactSum(like, 1), measures.scales)
        else:  # Microbatches can be computed again, so their gradients need no copy.
            in_place = self.accumulation is not None
            self._means = Means(self._peers, self._rooms, like, self._sync.wire_dtype, in_place=in_place)
        return self._means

    # While a step is computed.

    def before_last_backward(self, quorum: int | None) -> None:
        """What follows are the last backward passes before a sync in that quorum."""
        if not self._can_overlap:
            return
        self._start_early_sums(quorum)
        self._overlap.begin(in_place=self.accumulation is not None and not self.accumulation.is_exact)

    def after_microbatch(self) -> None:
        self._overlap.end()

    def _start_early_sums(self, quorum: int | None) -> None:
        plan = self._overlap.plan
        if plan and plan.quorum == quorum:
            self._overlap.start(plan, self._new_means(plan.guess))

    def has_finite_gradients(self, loss: float | None) -> bool:
        return are_finite([*self._overlap.inspect(), torch.tensor(loss or 0.0)])

    # A sync.

    def offer(self) -> bool:
        """Returns whether this round's work is finite."""
        self._state.spent_gradients.drop()
        return are_finite([total_of(local(each)) for each in self._state.trained])

    def _counts(self, header: Header) -> bool:
        """Microbatches count even if their weight is 0, or the sum would depend on who was dealt them."""
        return bool(header.weight or self.accumulation)

    def share_headers(self, quorum: messages.Train, header: Header) -> dict[int, Header] | None:
        overlap = self._overlap
        if self._counts(header):
            header = structs.replace(header, used=_as_bits(self._state.algorithm.used()))
        if self.accumulation and self.accumulation.is_exact:
            header = structs.replace(header, scales=self.accumulation.scales())
        with self._keeping_error():
            self._peers.enter(quorum)
            self._start_early_sums(quorum.quorum)
            overlap.finish(is_wanted=not header.finishes)
            # A loop that has no microbatches cannot take back gradients that turn out not to be finite.
            has_sent_in_vain = overlap.sums is not None and not (self._counts(header) or header.finishes)
            header = structs.replace(
                header,
                misses=overlap.has_missed or has_sent_in_vain,
                overlaps=self._can_overlap and overlap.is_possible,
                order=() if overlap.sums else overlap.order,
            )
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
            factor = float(self._counts(agreement.headers[self._replica]))
            divisor = sum(weights.values()) / self._ranks
        else:
            factor = weights.get(self._replica, 0) / max(weights.values())
            divisor = sum(weights.values()) / max(weights.values())
        headers = agreement.headers.values()
        scales = bytes(map(max, zip(*(header.scales for header in headers), strict=True)))
        self._measures = measures = Measures(divisor, scales)
        self._used = (
            [place for place, scale in enumerate(scales) if scale] if scales else _used_by_any(headers)
        )

        early = self._overlap.sums
        if early and agreement.keeps_early_sums:
            means = early.means
            means.correct(early.plan.guess, measures)
        else:
            if early:
                early.means.results.clear()
            means = self._new_means(measures)
        for bucket in means.buckets([place for place in self._used if place not in means.results]):
            terms = {place: self._state.algorithm.offer(place) if factor else None for place in bucket}
            means.average(terms, factor or 1, divisor)
        self._next_plan = self._plan_early_sums(agreement, self._used)

    def _plan_early_sums(self, agreement: Agreement, used: list[int]) -> SumPlan | None:
        """All members work this out alike, from the headers."""
        headers = agreement.headers
        if len(headers) == 1 or not all(header.overlaps for header in headers.values()):
            return None
        if self._overlap.sums is None:
            self._order = headers[agreement.contributors[0]].order
        # A backward pass mostly reaches the layers in the reverse of the order in which they were made.
        order = dict.fromkeys([*self._order, *reversed(used)])
        wanted = set(used)
        return SumPlan(
            self._peers.quorum.number, [place for place in order if place in wanted], self._measures
        )

    def confirm(self) -> bool:
        with self._keeping_error():
            self._exchange.confirm()
            return True
        return False

    def report_failure(self) -> None:
        error, self._error = self._error, None
        assert error is not None
        self._peers.report(error)
        # The process group keeps the error, whose frames would keep this try's copy of the model.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None

    def stop_averaging(self) -> bool:
        """Give up this try at a sync. Returns whether our own work is still intact."""
        early = self._overlap.sums
        if early and early.is_running:
            self._peers.quorum.dissolve()
            early.wait()
        is_intact = not (self._means and self._means.has_overwritten)
        self._forget()
        return is_intact

    def apply(self) -> None:
        """Put the confirmed average into the gradients or the weights."""
        if self._means and self._used is not None:
            self._take(self._means.results, self._used)
        else:  # Nobody had finite work, so all go back to where the round began.
            self._state.algorithm.resume()
            self._state.undo_forward_pass()
            if self._means and self._means.has_overwritten:  # The loop must not meet another's NaN.
                zero_gradients(self._state.trained)
        if self._buffers:
            fill(self._state.buffers, self._buffers)
        plan = self._next_plan
        self._forget()
        self._overlap.plan = plan
        self._state.spent_gradients.release()

    def _take(self, results: dict[int, torch.Tensor], used: list[int]) -> None:
        divisor, scales = self._measures
        if self.accumulation and scales:
            self.accumulation.take(results, scales, divisor)
        else:
            self._state.algorithm.apply({place: results[place] for place in used})

    def _forget(self) -> None:
        self._overlap.forget()
        self._means = self._used = self._next_plan = None
        self._buffers = []

"""Carrying out the actions of a sync: what is offered, averaged and applied, and what went wrong."""

import traceback
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_

import torch
from msgspec import structs

from otptorch.journal.events import SettingsOverruled
from otptorch.runtime.link import current_link
from otptorch.training.loop.averaging.accumulation import Accumulation
from otptorch.training.loop.averaging.comparing import compare
from otptorch.training.loop.averaging.exact import ExactSum
from otptorch.training.loop.averaging.exchange import Exchange
from otptorch.training.loop.averaging.finite import are_finite, total_of
from otptorch.training.loop.averaging.likeness import (
    LeadersCopy,
    follows_own_loss,
    settings_of,
    tensor_settings,
)
from otptorch.training.loop.averaging.means import BucketMemory, ExactTotals, Means, Measures
from otptorch.training.loop.averaging.overlap import Overlap, SumPlan
from otptorch.training.loop.averaging.sparse import has_sparse_rows, sparse_mean
from otptorch.training.protocol import messages
from otptorch.training.protocol.drift import Drift
from otptorch.training.protocol.place import UnfitData
from otptorch.training.protocol.progress import Optimizers
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.rank.peers import Peers
from otptorch.training.settings import DiLoCo, EveryStep, RankSettings
from otptorch.training.state.algorithms import StreamedOuterOptimizer
from otptorch.training.state.checksums import StateChecksums
from otptorch.training.state.gradients import zero_gradients
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill, local


def _as_bits(places: Iterable[int]) -> bytes:
    """A set of places as a header carries it, with a bit for each."""
    bits = sum(1 << place for place in set(places))
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def _number(bits: bytes) -> int:
    return int.from_bytes(bits, "little")


def _in_any(numbers: Iterable[int]) -> list[int]:
    """The places whose bit is set in any of these."""
    bits = reduce(or_, numbers)
    return [place for place in range(bits.bit_length()) if bits >> place & 1]


def _sparse_places(headers: Iterable[Header]) -> set[int]:
    """The places where some replica has a sparse gradient, and none has a dense one."""
    sparse = dense = 0
    for header in headers:
        sparse |= _number(header.sparse)
        dense |= _number(header.used) & ~_number(header.sparse)
    return set(_in_any([sparse & ~dense]))


def _factor(weights: Mapping[int, int], replica: int) -> float:
    """What a replica's terms are multiplied by. With equal weights it is 1, which costs no arithmetic."""
    return weights.get(replica, 0) / max(weights.values())


class Syncer:
    """One rank's side of its syncs. It owns the early sums, and all that one try at a sync has made.

    A try is `share_headers`, perhaps `compare`, `average` and `confirm`, and then either `apply` or
    `stop_averaging`. The first four give None or False on failure, and `report_failure` then says why.
    """

    def __init__(self, settings: RankSettings, ranks: int, state: State, peers: Peers) -> None:
        # The microbatches of the step under way, if it has any.
        self.accumulation: Accumulation | None = None
        # Whether the loop can compute a microbatch again, should a sum that has overwritten it fail.
        self.can_recompute = True
        # Whether the last sync found that some replica's gradients were not finite.
        self.was_spoilt = False
        # Whether the state must equal the other replicas'.
        self.is_compared = settings.check_drift
        # An exact job must not take even one gradient from weights that are wrong.
        self.checksums = StateChecksums(state, has_all_weights=settings.sync == EveryStep(exact=True))
        self._has_own_schedule = follows_own_loss(state)
        self._ranks = ranks
        self._replica = settings.replica
        self._sync = settings.sync
        self._secret = settings.secret
        self._state = state
        self._peers = peers
        self._exchange = Exchange(peers, settings.replica)
        self._memory = BucketMemory(peers.device)
        self._overlap = Overlap(state.trained)
        self._is_every_step = isinstance(settings.sync, EveryStep)
        # Under Streaming DiLoCo, its outer optimizer.
        self._stream = state.algorithm if isinstance(state.algorithm, StreamedOuterOptimizer) else None
        # As in a `Header`.
        self._last_settings: int | None = None
        # The order in which this quorum sends gradients early, and what it will do at its next sync.
        self._order: Iterable[int] = ()
        self._next_plan: SumPlan | None = None
        # This try at a sync: the places that it is for, those of them that any replica has used, and those
        # whose means are sparse.
        self._agreement: Agreement | None = None
        self._places: Sequence[int] = ()
        self._used: list[int] | None = None
        self._sparse: set[int] = set()
        self._means: Means | None = None
        self._leaders_copy: LeadersCopy | None = None
        # The leader's copy from the job's last sync, which waits until the loop has finished with its turn.
        self._last_copy: LeadersCopy | None = None
        self._measures = Measures(1)
        self._buffers: list[torch.Tensor] = []
        self._error: Exception | None = None

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        """Swallow an error for `report_failure`, so that the code after the block runs only on failure."""
        try:
            yield
        except Exception as error:
            self._error = error

    def _new_means(self, measures: Measures) -> Means:
        """Begin the means of this try at a sync, in place of any earlier ones."""
        like = self._state.algorithm.like()
        if measures.scales:
            # A replica that has finished has no sum of its own, and sends zeros.
            exact = self.accumulation and self.accumulation.exact
            self._means = ExactTotals(self._peers, self._memory, exact or ExactSum(like, 1), measures.scales)
        else:  # Microbatches can be computed again, so their gradients need no copy.
            in_place = self.accumulation is not None and self.can_recompute
            room = self._state.algorithm.room_for_means
            self._means = Means(
                self._peers, self._memory, like, self._sync.wire_dtype, in_place=in_place, room=room
            )
        return self._means

    # While a step is computed.

    def before_last_backward(self, quorum: int | None) -> None:
        """What follows are the last backward passes before a sync in that quorum."""
        if not self._is_every_step:
            return
        self._start_early_sums(quorum)
        in_place = self.accumulation is not None and not self.accumulation.is_exact
        self._overlap.begin(in_place=in_place and self.can_recompute)

    def after_microbatch(self) -> None:
        self._overlap.end()

    def _start_early_sums(self, quorum: int | None) -> None:
        plan = self._overlap.plan
        if plan and plan.quorum == quorum:
            self._overlap.start(plan, self._new_means(plan.guess))

    def has_finite_gradients(self, loss: float | None, optimizers: Optimizers | None) -> bool:
        """Whether the loss and this rank's own gradients for these optimizers are finite."""
        totals = self._overlap.inspect(self._state.places_of(optimizers))
        return are_finite([*totals, torch.tensor(loss or 0.0)])

    def note_update(self, *, is_taken: bool) -> None:
        """Call it before the optimizers step. The loop may have changed their settings since the sync."""
        is_shared = is_taken and self._is_every_step
        self._last_settings = zlib.crc32(settings_of(self._state)) if is_shared else None

    def after_update(self) -> None:
        """One of several optimizers has stepped. The next sync will be of other gradients than the last."""
        if self._is_every_step:
            self._overlap.forget()

    def after_inner_step(self, quorum: int | None) -> None:
        """Under Streaming DiLoCo, a fragment's change sets off some steps before its sync in that quorum."""
        if self._stream and self._stream.set_aside_if_due(self._state.progress):
            self._start_early_sums(quorum)
            if self._overlap.sums:
                self._overlap.sums.start_rest(self._early_term)

    def _early_term(self, place: int) -> torch.Tensor | None:
        """What we send for that place in an early sum that no backward pass has set off."""
        assert self._overlap.sums is not None
        weights, term = self._overlap.sums.plan.weights, self._state.algorithm.offer(place)
        factor = _factor(weights, self._replica) if weights else 1
        if term is None or not factor:
            return None
        return term if factor == 1 else term * factor

    # A sync.

    def offer(self) -> bool:
        """Returns whether this round's work is finite."""
        return are_finite([total_of(local(each)) for each in self._state.trained])

    def _counts(self, header: Header) -> bool:
        """Microbatches count even if their weight is 0, or the sum would depend on who was dealt them."""
        return bool(header.weight or self.accumulation)

    def _described(self, header: Header) -> Header:
        """The header, with what only the rank knows of its work."""
        state = self._state
        settings = zlib.crc32(settings_of(state))
        header = structs.replace(
            header,
            settings=settings,
            last_settings=self._last_settings,
            has_own_schedule=self._has_own_schedule,
        )
        if self._counts(header):
            is_used = state.algorithm.used()
            used = [place for place in state.places_of(header.optimizers) if is_used[place]]
            header = structs.replace(header, used=_as_bits(used))
            if self._is_every_step:
                sparse = [place for place in used if has_sparse_rows(state.trained[place])]
                earlier = self.accumulation.sparse if self.accumulation else ()
                header = structs.replace(header, sparse=_as_bits([*sparse, *earlier]))
        if self.accumulation and self.accumulation.is_exact:
            header = structs.replace(header, scales=self.accumulation.scales())
        return header

    def share_headers(self, quorum: messages.Train, header: Header) -> dict[int, Header] | None:
        """Finish the early sums, which every member does first, and then exchange headers."""
        overlap = self._overlap
        header = self._described(header)
        version = self._state.progress.version
        if self.is_compared and version and len(quorum.replicas) > 1:
            header = structs.replace(header, checksum=self.checksums.of_slice(version.syncs))
        with self._keeping_error():
            self._peers.enter(quorum)
            self._start_early_sums(quorum.quorum)
            overlap.finish(self._early_term, is_wanted=not header.finishes)
            # A loop that has no microbatches cannot take back gradients that turn out not to be finite.
            has_sent_in_vain = overlap.sums is not None and not (self._counts(header) or header.finishes)
            header = structs.replace(
                header,
                misses=overlap.has_missed or has_sent_in_vain,
                overlaps=self._is_every_step and overlap.is_possible,
                order=() if overlap.sums else overlap.order,
            )
            return self._exchange.headers(header)
        return None

    def compare(self, agreement: Agreement) -> Drift | bool:
        """Compare whole states. Gives the drift, True if there is none, or False on failure."""
        with self._keeping_error():
            drift = compare(
                self.checksums,
                self._exchange,
                agreement,
                quorum=self._peers.quorum.number,
                replica=self._replica,
                rank=current_link().identity.rank or 0,
            )
            return drift or True
        return False

    def average(self, agreement: Agreement) -> bool:
        """Average the work, and fetch the buffers and the leader's settings. All of it waits for `apply`.

        Raises UnfitLoop or UnfitData if the headers show that this replica must not go on.
        """
        state = self._state
        agreement.check_loops(self._replica, state.progress.place)
        objection = agreement.objection(self._replica, state.progress.place)
        if objection:
            raise UnfitData(objection)
        self._agreement = agreement
        with self._keeping_error():
            if agreement.contributors:
                self._average(agreement)
                small = [*state.buffers, *tensor_settings(state)]
                self._buffers = self._exchange.broadcast(small, agreement.buffer_source)
            self._leaders_copy = LeadersCopy(state, self._exchange, agreement, self._replica, self._secret)
            return True
        return False

    def _average(self, agreement: Agreement) -> None:
        """Average whatever the early sums have not, and plan those of the next sync."""
        state = self._state
        weights = agreement.weights
        headers = agreement.headers.values()
        ours = agreement.headers[self._replica]
        if agreement.is_dealt:  # A weight is a sum over the replica's ranks, whose gradients are their mean.
            factor = float(self._counts(ours))
            divisor = sum(weights.values()) / self._ranks
        else:
            factor = _factor(weights, self._replica)
            divisor = sum(weights.values()) / max(weights.values())
        scales = bytes(map(max, zip(*(header.scales for header in headers), strict=True)))
        self._measures = Measures(divisor, scales)
        used = _in_any(_number(header.used) for header in headers)
        if scales:
            used = [place for place, scale in enumerate(scales) if scale]
        self._places = self._places_of(agreement)
        self._used = sorted({*used} & {*self._places})
        self._sparse = _sparse_places(headers)

        means = self._means_so_far(agreement)
        # An exact sum is of whole tensors, whose empty rows are left out afterwards.
        by_rows = set() if scales else self._sparse
        for place in sorted(by_rows.intersection(self._used)):
            means.results[place] = sparse_mean(self._peers, state.trained[place], factor, divisor)
        for bucket in means.buckets([place for place in self._used if place not in means.results]):
            terms = {place: state.algorithm.offer(place) if factor else None for place in bucket}
            means.average(terms, factor or 1, divisor)
        if self._stream:
            self._next_plan = self._plan_next_fragment(agreement, used)
        else:
            self._next_plan = self._plan_early_sums(agreement, [each for each in used if each not in by_rows])

    def _places_of(self, agreement: Agreement) -> Sequence[int]:
        """The places that this sync averages: one fragment's, some optimizers', or all."""
        if self._stream and agreement.is_whole:
            self._stream.take_back()
        elif self._stream:
            return self._stream.fragment(self._state.progress.round)
        return self._state.places_of(agreement.headers[agreement.leader].optimizers)

    def _means_so_far(self, agreement: Agreement) -> Means:
        """The means to go on with. They begin with the results of the early sums, if those are right."""
        early = self._overlap.sums
        if early is None:
            return self._new_means(self._measures)
        is_right = agreement.keeps_early_sums
        if self._stream:
            is_right = early.plan.weights == agreement.weights and not agreement.is_whole
        if not is_right:
            early.means.results.clear()
            return self._new_means(self._measures)
        early.means.correct(early.plan.guess, self._measures)
        return early.means

    def _plan_next_fragment(self, agreement: Agreement, used: list[int]) -> SumPlan | None:
        """Under Streaming DiLoCo with a delay: the early sums of the fragment whose turn is next."""
        assert self._stream is not None and isinstance(self._sync, DiLoCo)
        if len(agreement.headers) == 1 or not self._sync.delay:
            return None
        places = sorted({*used} & {*self._stream.fragment(self._state.progress.round + 1)})
        return SumPlan(self._peers.quorum.number, places, self._measures, agreement.weights)

    def _plan_early_sums(self, agreement: Agreement, used: list[int]) -> SumPlan | None:
        """The early sums of the next sync, if it can have any. All members plan alike, from the headers."""
        headers = agreement.headers
        if len(headers) == 1 or not all(header.overlaps for header in headers.values()):
            return None
        if self._overlap.sums is None:
            self._order = headers[agreement.contributors[0]].order
        # A backward pass mostly reaches the layers in the reverse of the order in which they were made.
        order = dict.fromkeys([*self._order, *reversed(used)])
        wanted = set(used)
        places = [place for place in order if place in wanted]
        return SumPlan(self._peers.quorum.number, places, self._measures)

    def confirm(self) -> bool:
        with self._keeping_error():
            self._exchange.confirm()
            return True
        return False

    def report_failure(self) -> None:
        """Tell the roster of the error that was kept, and wait until the quorum has been dissolved."""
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
        state, agreement = self._state, self._agreement
        assert agreement is not None and self._leaders_copy is not None
        if self._means and self._used is not None:
            self._take(self._means.results, self._used)
            if self._stream and self._replica not in agreement.contributors:  # Its weights may not be finite.
                state.algorithm.resume()
        else:  # Nobody had finite work, so all go back to where the round began.
            self._leaders_copy.take_edited_weights()
            state.algorithm.resume()
            state.undo_forward_pass()
            if self._means and self._means.has_overwritten:  # The loop must not meet another's NaN.
                zero_gradients(state.trained)
        if self._buffers:
            fill([*state.buffers, *tensor_settings(state)], self._buffers)
        self._leaders_copy.take_settings()
        self._note_unequal_settings(agreement)
        if agreement.ending == "finished":
            self._last_copy = self._leaders_copy
        self.was_spoilt = agreement.is_spoilt
        plan = self._next_plan
        self._forget()
        self._overlap.plan = plan

    def _note_unequal_settings(self, agreement: Agreement) -> None:
        """Journal that the leader's optimizer settings have overruled ours, the first time only.

        Once is an accident. If they differ again, the loop does that, and a vote would undo its work.
        """
        if self._has_own_schedule or agreement.ending or not agreement.dissenters:
            return
        self._has_own_schedule = True
        if self._replica in agreement.dissenters and not current_link().identity.rank:
            current_link().send(SettingsOverruled(agreement.step, agreement.leader))

    def _take(self, results: dict[int, torch.Tensor], used: list[int]) -> None:
        """Hand the means to the sync algorithm, or an exact sum's totals to its accumulation."""
        divisor, scales = self._measures
        if self.accumulation and scales:
            self.accumulation.take(results, scales, divisor, self._sparse)
        else:
            self._state.algorithm.apply({place: results[place] for place in used}, self._places)

    def take_leaders_objects(self) -> None:
        """The loop has finished with a turn. If that was its last, we end with what the leader has."""
        copy, self._last_copy = self._last_copy, None
        if copy:
            copy.take_all()

    def _forget(self) -> None:
        self._overlap.forget()
        self._agreement = self._means = self._used = self._leaders_copy = self._next_plan = None
        self._buffers = []

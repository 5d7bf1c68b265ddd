"""Summing gradients over the replicas while the backward pass is still computing others.

Streaming DiLoCo sums a fragment's change in the same way, beside the steps before its sync.

Each sync plans the *early sums* of the next one in its quorum: which gradients, in which order, and a guess
at the divisor. So a quorum's first sync has none. They run on two threads, so that one bucket is packed or
unpacked while another is on the wire.

Invariants:

1. Every member does all the planned sums, in order, before it shares its header. What its backward pass has
   not set off by then is sent then, as zeros if it has no such gradient.
2. If a gradient changes after it has been sent, or is read while a sum may overwrite it, that is a *miss*,
   and the header says so.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from otptorch.training.loop.averaging.arrivals import Arrival, Arrivals
from otptorch.training.loop.averaging.finite import are_equal, total_of
from otptorch.training.loop.averaging.means import Means, Measures, Terms
from otptorch.training.rank.devices import finished_in, mark_stream, new_stream, on_this_gpu
from otptorch.training.rank.vitals import vitals
from otptorch.training.state.tensors import local


class SumPlan(NamedTuple):
    """The early sums of the next sync in that quorum: the places in the order in which they are sent."""

    quorum: int
    places: Sequence[int]
    guess: Measures
    # Under Streaming DiLoCo: what each replica is expected to count for.
    weights: Mapping[int, int] = {}


class EarlySums:
    """The planned sums of one sync. Their results go to `means`."""

    def __init__(self, plan: SumPlan, means: Means, threads: ThreadPoolExecutor, stream: Any) -> None:
        self.plan = plan
        self.means = means
        # False if this replica has finished, so that no step will come of them.
        self.is_wanted = True
        # The gradients that the backward pass has set off.
        self.sent: dict[int, Arrival] = {}
        self._threads = threads
        self._stream = stream
        # The buckets that have yet to set off, and the gradients that the backward pass has completed.
        self._unsent = deque(means.buckets(plan.places))
        self._complete: dict[int, Arrival] = {}
        self._tasks: list[Future[None]] = []
        # It is set once the last bucket that was started has been summed, or has failed.
        self._wire_is_free = threading.Event()
        self._wire_is_free.set()
        self._error: Exception | None = None

    def complete(self, place: int, arrival: Arrival) -> None:
        """A gradient is ready. Start each bucket that now has all of its own, in the planned order."""
        self._complete[place] = arrival
        while self._unsent and all(each in self._complete for each in reversed(self._unsent[0])):
            arrivals = {each: self._complete[each] for each in self._unsent[0]}
            terms = {each: arrival.values for each, arrival in arrivals.items()}
            self._start_next(terms, [each.mark for each in arrivals.values()])
            self.sent |= arrivals

    def _start_next(self, terms: Terms, marks: list[Any]) -> None:
        """Hand the first unsent bucket to a thread, which waits for the GPU to reach these `marks`.

        The bucket leaves `_unsent` last, so that it is still sent if the loop survives running out of memory.
        """
        if self.is_wanted:
            self.means.reserve(terms)
        marks.append(mark_stream())  # Until then, the memory of the results may be in other use.
        turn, next_turn = self._wire_is_free, threading.Event()
        self._tasks.append(self._threads.submit(on_this_gpu(self._sum), terms, marks, turn, next_turn))
        self._wire_is_free = next_turn
        self._unsent.popleft()

    def _sum(
        self, terms: Terms, marks: Iterable[Any], turn: threading.Event, next_turn: threading.Event
    ) -> None:
        """On a thread: pack a bucket, sum it once `turn` says that the wire is free, and unpack it."""
        try:
            with finished_in(self._stream, marks), self.means.bucket_for(terms) as flat:
                self.means.pack(terms, flat)
                turn.wait()
                if self._error:
                    return
                self.means.sum(flat)
                next_turn.set()
                if self.is_wanted:
                    self.means.reserve(dict.fromkeys(self._shared(terms)))
                    self.means.keep(terms, flat, self.plan.guess.divisor)
        except Exception as error:
            self._error = self._error or error
        finally:
            next_turn.set()

    def _shared(self, terms: Terms) -> list[int]:
        """The places whose terms the backward pass may still need, and which must not be overwritten."""
        arrivals = {place: self._complete[place] for place in terms if place in self._complete}
        return [place for place, each in arrivals.items() if each.values is terms[place] and each.is_shared]

    @property
    def is_running(self) -> bool:
        return not all(task.done() for task in self._tasks)

    def wait(self) -> None:
        """Wait for the sums under way. Each ends within a collective's timeout, or soon after its quorum."""
        with vitals.waiting():
            wait(self._tasks)

    def start_rest(self, term_at: Callable[[int], torch.Tensor | None]) -> None:
        """Start all buckets that are still unsent, with the terms that `term_at` gives."""
        while self._unsent:
            self._start_next({place: term_at(place) for place in self._unsent[0]}, [])

    def finish(self, term_at: Callable[[int], torch.Tensor | None]) -> None:
        """Do the rest, and raise if any has failed here."""
        self.start_rest(term_at)
        self.wait()
        error, self._error = self._error, None
        if error:
            raise error


class Overlap:
    """Feeds each sync's early sums from the backward pass, and finds out whether they have missed.

    Call `begin` before a step's last backward passes, `inspect` after them, and `finish` at its sync.
    """

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        # The plan for the next sync, until its `sums` have been started.
        self.plan: SumPlan | None = None
        self.sums: EarlySums | None = None
        self.has_missed = False
        # The places whose gradients came in the last backward pass, first to last.
        self.order: tuple[int, ...] = ()
        self._parameters = parameters
        self._arrivals = Arrivals(parameters)
        self._threads = ThreadPoolExecutor(2, "otptorch-sums")
        # torch's allocator keeps freed memory for the stream that used it, so all buckets go through one.
        self._stream = new_stream()

    @property
    def is_possible(self) -> bool:
        """Whether this loop's gradients can be sent during its backward pass."""
        return self._arrivals.is_trusted

    def start(self, plan: SumPlan, means: Means) -> None:
        self.sums = EarlySums(plan, means, self._threads, self._stream)
        self.plan = None

    def begin(self, *, in_place: bool) -> None:
        self._arrivals.begin(self.sums.complete if self.sums else None, in_place=in_place)

    def end(self) -> None:
        """Call it before we ourselves use gradients that may be summed in place."""
        self._arrivals.end()

    def inspect(self, places: Collection[int]) -> list[torch.Tensor]:
        """Set `has_missed` and `order` from the backward passes that have just ended.

        Returns the sum of the elements of this rank's own gradient at each of these places, for a check that
        they are finite. A gradient that a sum has overwritten counts as it was when it arrived.
        """
        self._arrivals.end()
        latest, parameters = self._arrivals.latest, self._parameters
        sent = self.sums.sent if self.sums else {}
        overwritten = sent if self.sums and self.sums.means.in_place else {}
        totals = {
            place: total_of(local(parameter.grad))
            for place, parameter in enumerate(parameters)
            if parameter.grad is not None and place not in overwritten
        }
        is_untouched = all(arrival.stands(parameters[place]) for place, arrival in latest.items())
        pairs = [(latest[place].total, totals[place]) for place in latest if place in totals]
        if not (is_untouched and are_equal(pairs)):
            self._arrivals.distrust()
        self.order = tuple(latest) if self.is_possible else ()
        # A gradient that has come once more than it ever did is a miss too, but the next guess allows for it.
        has_come_again = any(latest.get(place) is not arrival for place, arrival in sent.items())
        self.has_missed = bool(sent) and (has_come_again or not self.is_possible)
        if overwritten and self.has_missed:  # What we have is of no use, and will be computed again.
            return []
        totals |= {place: arrival.total for place, arrival in overwritten.items()}
        return [totals[place] for place in places if place in totals]

    def finish(self, term_at: Callable[[int], torch.Tensor | None], *, is_wanted: bool) -> None:
        """Send what is left of the early sums, and wait for all. Raises if one has failed here."""
        if self.sums:
            self.sums.is_wanted = is_wanted
            self.sums.finish(term_at)

    def forget(self) -> None:
        """No sum is running any more. Let go of the gradients."""
        self._arrivals.end()
        self._arrivals.latest = {}
        self.plan = self.sums = None
        self.has_missed = False

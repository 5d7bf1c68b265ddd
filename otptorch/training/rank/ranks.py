"""Keeping the ranks of one replica in step with each other."""

import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from otptorch.journal.causes import cause_of
from otptorch.runtime.link import current_link
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import Timeouts

T = TypeVar("T")

# How long a rank on which the user's code has raised waits for the others to get through that code.
_ERROR_PATIENCE = timedelta(seconds=30)


def _picklable(error: Exception) -> Exception:
    """A copy of the error that can go to another rank, or else a RuntimeError with its text."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Another rank of this replica raised {error!r}.")
    return copy


class Ranks:
    """Collectives on the CPU among one replica's ranks. A replica of one rank needs no process group.

    Every rank must call the same methods in the same order, so each thread needs a `Ranks` of its own. Make
    them all on the main thread. What a group `in_background` does is no sign that training moves.
    """

    def __init__(self, timeouts: Timeouts, *, in_background: bool = False) -> None:
        identity = current_link().identity
        self.rank = identity.rank
        self.size = identity.size
        self.group: Any = None
        self._timeout = timedelta(seconds=timeouts.for_quorum)
        if self.size > 1:
            # The others wait here while rank 0 waits for a quorum. The tree finds a rank that hangs.
            self.group = dist.new_group(backend="gloo", timeout=self._timeout)
            vitals.default_timeouts.add(timeouts.for_quorum)
            if in_background:
                vitals.background_groups.add(self.group.group_name)

    @property
    def is_leader(self) -> bool:
        """Rank 0 speaks for the replica."""
        return self.rank == 0

    def tally(self, *numbers: float) -> list[float]:
        """The sum of each number over the ranks."""
        return self._reduce(numbers, dist.ReduceOp.SUM)

    def greatest(self, *numbers: float) -> list[float]:
        """The greatest of each number over the ranks."""
        return self._reduce(numbers, dist.ReduceOp.MAX)

    def _reduce(self, numbers: Sequence[float], operation: Any) -> list[float]:
        if self.group is None:
            return list(numbers)
        results = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(results, operation, group=self.group)
        return results.tolist()

    def all(self, claim: bool) -> bool:
        """Whether the claim holds on every rank."""
        return not self.tally(not claim)[0]

    def together(self, work: Callable[[], T]) -> T:
        """Run the user's code. If it raises on any rank, it raises on all, so they stay in step."""
        if self.group is None:
            return work()
        error: Exception | None = None
        try:
            result = work()
        except Exception as its_error:
            error = its_error
        failures = torch.tensor([error is not None], dtype=torch.int64, device="cpu")
        tally = dist.all_reduce(failures, group=self.group, async_op=True)
        try:
            tally.wait(self._timeout if error is None else _ERROR_PATIENCE)
        except RuntimeError:
            if error is None:
                raise
            # The others are stuck in a collective of the user's, which this rank will never come to.
            current_link().fail(cause_of(error))
            raise error from None
        if not failures.item():
            return result
        # We compare with None, because an exception that has a length, or a __bool__, may itself be false.
        if error is not None:
            self.gather(_picklable(error))
            raise error
        errors: list[Exception | None] = self.gather(None)
        raise next(each for each in errors if each is not None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if self.group is None:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_leader(self, value: T) -> T:
        """Rank 0's value. If that is None, as it usually is, this costs a single small collective."""
        if self.group is None:
            return value
        payload = b""
        if self.is_leader and value is not None:
            payload = pickle.dumps(value)
        size = int(self.tally(len(payload))[0])
        if not size:
            return None  # type: ignore[return-value]
        # Rank 0's bytes, or on the other ranks room for them.
        buffer = bytearray(payload or size)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), group_src=0, group=self.group)
        shared: T = pickle.loads(buffer)
        return shared

"""Adding up the gradients of one step's microbatches on one rank, so that it matters not who computes which.

Every microbatch starts from the buffers that the step began with, and the step ends with those that its
first microbatch left. An ordinary sum grows in the parameters' `.grad`. An exact one is kept
beside them, apart from its latest term.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from otptorch.training.loop.averaging.exact import MOST_TERMS, ExactSum
from otptorch.training.loop.averaging.finite import are_zero
from otptorch.training.loop.averaging.sparse import has_sparse_rows
from otptorch.training.protocol.place import UnfitData
from otptorch.training.state.gradients import gradient_of, separate_gradients, set_gradients, zero_gradients
from otptorch.training.state.optimizers import parameters_of
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill, local


class Wrappers:
    """The DDP modules that reduce gradients among a replica's own ranks.

    FSDP is left to reduce in every microbatch. Otherwise each rank would hold the whole model's gradients,
    and those of a module that the last microbatch does not use would never be reduced.
    """

    def __init__(self, state: State, ranks: int) -> None:
        modules = {module for part in state.parts for module in part.modules()}
        candidates: Iterable[Any] = modules
        if ranks > 1 and not any(isinstance(each, DistributedDataParallel | FSDPModule) for each in modules):
            candidates = gc.get_objects()  # The loop may have given us the model from inside its wrapper.
        wrappers = [each for each in candidates if issubclass(type(each), DistributedDataParallel)]
        self._ddp = [each for each in wrappers if not modules.isdisjoint(each.modules())]
        self._parameters = state.trained
        self.ddp_group = self._ddp[0].process_group if self._ddp else None
        # With a static graph, DDP fails if its first backward pass reduces nothing.
        self.always_reduces = any(each.static_graph for each in self._ddp)

    def before_microbatch(self, *, reduces: bool) -> None:
        """Tell DDP whether the next backward pass reduces, as `no_sync` would."""
        for ddp in self._ddp:
            ddp.require_backward_grad_sync = reduces or self.always_reduces
            # It would otherwise share its buffers only after a microbatch that it has reduced.
            ddp.require_forward_param_sync = True

    def reduce_now(self) -> None:
        """Do DDP's reduction, in case the loop has accumulated under `no_sync`. Reduced gradients stay."""
        if self.ddp_group is None:
            return
        for parameter in self._parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            is_used = torch.tensor(int(parameter.grad is not None), device=parameter.device)
            dist.all_reduce(is_used, group=self.ddp_group)
            dist.all_reduce(gradient, group=self.ddp_group)
            parameter.grad = gradient.div_(self.ddp_group.size()) if is_used else None


def _has_gradients(parameters: Iterable[torch.Tensor]) -> bool:
    gradients = [local(each.grad) for each in parameters if each.grad is not None]
    return not are_zero((each._values() if each.is_sparse else each).any() for each in gradients)


class Accumulation:
    """The sum of this rank's microbatches in one step, or in one update of it.

    `wrappers` is None for a trainer that tends its own, and clears `.grad` before each microbatch. We then
    never replace a `.grad` that is there already, since a CUDA graph may go on writing to it.
    """

    def __init__(
        self, state: State, wrappers: Wrappers | None, per_step: int, *, is_exact: bool, is_in_turn: bool
    ) -> None:
        # What the microbatches so far count for, and whether all that an exact sum has taken was finite.
        self.weight = 0
        self.is_finite = True
        # Whether a trainer, and not a hand-written loop, tends the gradients.
        self.is_trainers = wrappers is None
        # For an exact sum, which takes whole tensors: the places whose gradients were sparse.
        self.sparse: set[int] = set()
        # For such a trainer, the sum of the microbatches before the present one.
        self._earlier: dict[torch.nn.Parameter, torch.Tensor] = {}
        self._state = state
        self._wrappers = wrappers
        # The buffers as the first microbatch left them, and as the step began with them.
        self._first_buffers = self._start_buffers = [buffer.clone() for buffer in state.buffers]
        self._has_computed = False
        self.exact: ExactSum | None = None
        # DDP adds in an order that changes after its first pass, so an exact sum does DDP's work too.
        self._group = wrappers.ddp_group if wrappers else None
        self._group_size = self._group.size() if self._group else 1
        if is_exact:
            if wrappers and wrappers.always_reduces:
                raise UnfitData("an exact sum must do DDP's reduction for it. Leave out static_graph=True")
            if per_step * self._group_size > MOST_TERMS:
                raise UnfitData(f"an exact sum takes {MOST_TERMS} batches at most. Lower per_step")
            self.exact = ExactSum(state.algorithm.like(), per_step * self._group_size)
        if wrappers:
            self._require_no_gradients(is_in_turn)

    @property
    def is_exact(self) -> bool:
        return self.exact is not None

    @property
    def has_set_aside(self) -> bool:
        """Whether `.grad` will lack the earlier microbatches until `pause`."""
        return bool(self._earlier)

    def _require_no_gradients(self, is_in_turn: bool) -> None:
        """Refuse gradients from before the microbatches, which would be counted once for each replica.

        A loop that steps its optimizers in turn clears only the gradients of the one whose turn it is.
        """
        is_uncleared = [_has_gradients(parameters_of(each)) for each in self._state.optimizers]
        if all(is_uncleared) if is_in_turn else any(is_uncleared):
            raise RuntimeError(
                "There are gradients from before replica.microbatches(). Call optimizer.zero_grad() "
                "first, and call backward() on any other term inside that loop or after it."
            )
        for parameter in self._state.trained:
            if self.exact or is_in_turn or parameter not in self._state.optimized:
                parameter.grad = None

    def before_microbatch(self, *, is_last: bool) -> None:
        """Put the step's buffers back, and let DDP reduce only in the last microbatch."""
        if self._has_computed:
            fill(self._state.buffers, self._start_buffers)
            self._set_aside()
        self._has_computed = True
        if self._wrappers:
            self._wrappers.before_microbatch(reduces=is_last and not self.is_exact)

    def _gradients(self) -> list[torch.Tensor | None]:
        return [gradient_of(each) for each in self._state.trained]

    def _set_aside(self) -> None:
        """Make way for the next microbatch's gradients, unless autograd is to add them to ours."""
        if self.exact:
            if self.is_finite:
                self.exact.add(self._gradients())
            if not self.is_trainers:
                self._state.drop_gradients()
        elif self.is_trainers:
            self._add_to_earlier()

    def _add_to_earlier(self) -> None:
        for parameter in self._state.trained:
            if parameter.grad is None:
                continue
            if parameter in self._earlier:
                self._earlier[parameter] += parameter.grad
            else:
                self._earlier[parameter] = parameter.grad.clone()

    def after_microbatch(self, weight: int, *, is_first: bool) -> None:
        """Count a microbatch that has been computed. An exact sum measures it now, and adds it later."""
        self.weight += weight
        if is_first:
            self._first_buffers = [buffer.clone() for buffer in self._state.buffers]
        if self.exact is None:
            separate_gradients(self._state.trained)
            return
        self._state.complete_gradients()
        self.sparse |= {place for place, each in enumerate(self._state.trained) if has_sparse_rows(each)}
        self.is_finite &= self.exact.measure(self._gradients())

    def pause(self) -> None:
        """Our share has been computed, or the loop has been left. More may follow."""
        if self._has_computed:
            fill(self._state.buffers, self._first_buffers)
        elif self.is_trainers:  # It has had no occasion to clear the last step's.
            zero_gradients(self._state.trained)
        while self._earlier:
            parameter, earlier = self._earlier.popitem()
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        if self._wrappers:
            self._wrappers.before_microbatch(reduces=True)

    def start_again(self) -> None:
        """An average has overwritten our sum, and failed."""
        self.weight = 0
        zero_gradients(self._state.trained)

    def divide(self, divisor: float) -> None:
        """Under LocalSGD and DiLoCo, the step takes the mean of our own microbatches."""
        for parameter in self._state.trained:
            if parameter.grad is not None:
                local(parameter.grad).div_(divisor)

    # An exact sum's part in a sync. All ranks of the replica call `scales` and `take` alike.

    def scales(self) -> bytes:
        """The highest scale at each place, over the ranks whose gradients DDP would have reduced."""
        assert self.exact is not None
        if self._group is None:
            return bytes(self.exact.scales)
        scales = torch.tensor([*self.exact.scales], device=local(self._state.trained[0]).device)
        dist.all_reduce(scales, dist.ReduceOp.MAX, group=self._group)
        return bytes(scales.tolist())

    def take(self, totals: dict[int, torch.Tensor], scales: bytes, divisor: float, sparse: set[int]) -> None:
        """Make the sums of all replicas' integers, divided, the gradients. It empties `totals`."""

        def mean(place: int) -> torch.Tensor | None:
            assert self.exact is not None
            if not scales[place]:
                return None
            total = totals.pop(place)
            if self._group is not None:
                dist.all_reduce(total, group=self._group)
            quotient = self.exact.quotient(place, scales[place], total, divisor * self._group_size)
            return quotient.to_sparse(1) if place in sparse else quotient

        set_gradients(self._state.trained, map(mean, range(len(scales))))

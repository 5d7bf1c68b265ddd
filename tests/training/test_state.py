"""What a heal or a sync does to a state, in one process."""

import gc
import threading
import weakref
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchft
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map

from otptorch.training import DiLoCo, EveryStep
from otptorch.training.compat import titan_bf16_states, torchft_nccl
from otptorch.training.state.algorithms import OuterOptimizer
from otptorch.training.state.checksums import StateChecksums
from otptorch.training.state.heal.parts import DonatedState, load
from otptorch.training.state.state import State
from otptorch.training.state.tensors import flatten, local, unflatten


def test_rounding_to_half_precision_is_not_taken_for_training():
    outer = OuterOptimizer([torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))], DiLoCo())
    outer.apply({0: torch.tensor([-0.002])}, [0])
    assert 1 < outer.last_synced()[0].item() < 1.003 and outer.offer(0).item() == 0


@pytest.mark.parametrize(
    ("dtype", "memory_format", "make_optimizer"),
    [
        (torch.bfloat16, torch.contiguous_format, torch.optim.NAdam),
        (torch.float32, torch.channels_last, lambda weights: torch.optim.AdamW(weights, fused=True)),
    ],
    ids=["a state wider than the weights", "channels last"],
)
def test_a_loaded_optimizer_computes_as_the_one_that_it_was_copied_from(dtype, memory_format, make_optimizer):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 3).to(dtype=dtype, memory_format=memory_format)
        return State([model], {"optimizer": make_optimizer(model.parameters())}, EveryStep())

    def step(state, seed):
        torch.manual_seed(seed)
        for each in state.parameters:
            each.grad = torch.empty_like(each).copy_(torch.randn(each.shape))
        state.optimizers[0].step()

    def as_it_arrives(leaf):
        return leaf.clone(memory_format=torch.contiguous_format) if isinstance(leaf, torch.Tensor) else leaf

    donor, joiner = make(), make()
    step(donor, 1)
    joiner.parts[0].load_state_dict(donor.parts[0].state_dict())
    joiner.load_objects(tree_map(as_it_arrives, donor.export_objects()))
    for state in (donor, joiner):
        step(state, 2)
    marks = [StateChecksums(state, has_all_weights=False).marks() for state in (donor, joiner)]
    assert marks[0] == marks[1]


def test_a_state_that_has_crossed_is_freed_without_a_garbage_collection():
    gc.disable()
    try:
        skeleton, tensors = flatten({"weights": torch.ones(2)})
        state = unflatten(skeleton, lambda specs: [torch.ones(spec[0]) for spec in specs])
        alive = [weakref.ref(tensors[0]), weakref.ref(state["weights"])]
        del tensors, state
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_a_heal_reaches_weights_that_an_evaluation_left_gathered(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(torch.nn.Linear(1, 1), mesh=dist.init_device_mesh("cpu", (1,)))
        state = State([model], {"optimizer": torch.optim.SGD(model.parameters())}, EveryStep())
        donated = DonatedState(state, trains_on=False)
        bulk = donated.bulk()["bulk"] | {"synced": [torch.ones_like(local(each)) for each in state.trained]}
        rest = donated.rest(trains_on=False)["rest"]
        with torch.no_grad():
            model(torch.ones(1))
            load(state, bulk, rest)
            assert model(torch.ones(1)).item() == 2
    finally:
        dist.destroy_process_group()


def test_moments_in_half_precision_stay_so_when_they_are_loaded():
    optimizer = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(1))], amsgrad=True)
    config = SimpleNamespace(implementation="fused_opt_states_bf16")
    titan_bf16_states.adapt(config, SimpleNamespace(optimizers=[optimizer]))
    weight.sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    kinds = {name: value.dtype for name, value in optimizer.state[weight].items()}
    assert kinds.pop("step") == torch.float32 and [*kinds.values()] == [torch.bfloat16] * 3


def test_a_call_that_failed_leaves_no_timer_to_abort_a_later_group():
    torchft_nccl.apply()
    stale, later = threading.Event(), threading.Event()
    with pytest.raises(ValueError), torchft.process_group.context_timeout(stale.set, timedelta(seconds=1)):
        raise ValueError
    with torchft.process_group.context_timeout(later.set, timedelta(seconds=1.01)):
        assert later.wait(30) and not stale.is_set()

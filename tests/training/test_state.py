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

from otptorch.training import DiLoCo, EveryStep
from otptorch.training.compat import titan_bf16_states, torchft_nccl
from otptorch.training.state.algorithms import OuterOptimizer
from otptorch.training.state.heal.snapshot import Snapshot, load
from otptorch.training.state.state import State
from otptorch.training.state.tensors import flatten, local, unflatten


def test_rounding_to_half_precision_is_not_taken_for_training():
    outer = OuterOptimizer([torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))], DiLoCo())
    outer.apply({0: torch.tensor([-0.002])}, [0])
    assert 1 < outer.last_synced()[0].item() < 1.003 and outer.offer(0).item() == 0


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
        snapshot = Snapshot(state, trains_on=False)
        bulk = snapshot.bulk()["bulk"] | {"synced": [torch.ones_like(local(each)) for each in state.trained]}
        rest = snapshot.rest(trains_on=False)["rest"]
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

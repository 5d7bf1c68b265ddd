"""Gradients are summed beside the backward pass, and the model is right whatever the loop then does."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import otptorch as otp
from otptorch.training import DiLoCo, EveryStep, LocalSGD, TrainingJob
from otptorch.training.loop.averaging.means import BucketMemory, Means
from otptorch.training.loop.averaging.tripwire import Tripwire
from otptorch.training.state.algorithms import algorithm_for
from otptorch.training.state.tensors import local
from tests.training import probes
from tests.training.data.loops import differences, together
from tests.training.overlap_loops import STEPS, WIDTH, Habit, job, plain_pytorch

EXACT = EveryStep(exact=True)
# Of the layers that are not frozen.
TRAINED = 3 * WIDTH * (WIDTH + 1)


def train(otptorch, habits, tolerance=1e-6):
    """Each job's replicas must end alike, and as plain PyTorch does. Returns what each has computed."""
    run = otptorch(together(*map(job, habits)))
    run.wait()
    computed = {}
    for habit in habits:
        (first, count), (second, _) = (torch.load(run.folder / f"{habit.label} {n}.pt") for n in range(2))
        weights, losses = plain_pytorch(habit)
        assert differences(first, second) == [], habit
        assert differences(first, weights, tolerance) == [], habit
        assert all(each.isfinite().all() for each in first.values()), habit
        if habit.name != "nan":
            events = run.events("numbers_logged", path=f"all/{habit.label}")
            assert [event.numbers["loss"] for event in events] == pytest.approx(losses, abs=tolerance), habit
        computed[habit.label] = count
    return run, computed


def sent(run, label):
    return {note["sent"] for note in probes.notes(run.folder, f"{label} bytes")}


def test_sums_run_during_the_backward_pass_and_a_wrong_guess_or_a_death_in_one_changes_nothing(otptorch):
    habits = [
        Habit(name, has_microbatches) for name in ("steady", "again") for has_microbatches in (False, True)
    ]
    run, computed = train(otptorch, [*habits, Habit("die", True), Habit("read", True), Habit("view", True)])
    for label in ("steady-plain", "steady-dealt", "die-dealt"):
        assert {note["has_overlapped"] for note in probes.notes(run.folder, label)} == {True}
    assert sent(run, "steady-plain") == sent(run, "steady-dealt") == {4 * TRAINED}
    # The second backward pass surprises only once, and only microbatches are computed again.
    assert (computed["again-plain"], computed["again-dealt"]) == (STEPS, STEPS + 1)
    assert len(run.events("incident")) == 1
    assert len(run.events("quorum_changed", path="all/steady-dealt")) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("has_microbatches", [False, True])
def test_whatever_else_a_loop_does_to_its_gradients(otptorch, has_microbatches):
    names = ["mask", "twins", "unused", "unfreeze", "nan", "stale"]
    run, _ = train(otptorch, [Habit(name, has_microbatches) for name in names])
    assert not run.events("incident") and run.events("sync_failed")


@pytest.mark.thorough
def test_the_same_with_exact_sums_hot_spares_and_several_microbatches_each(otptorch):
    habits = [Habit(name, True, EXACT) for name in ("steady", "grow", "die", "again")]
    habits += [Habit("twins", True, per_step=5), Habit("unused", True, per_step=1)]
    run, _ = train(otptorch, habits)
    assert {note["has_overlapped"] for note in probes.notes(run.folder, "steady-dealt-exact")} == {True}
    assert sent(run, "steady-dealt-exact") == {8 * TRAINED}


@pytest.mark.thorough
def test_bfloat16_on_the_wire_halves_the_bytes_and_replicas_stay_equal(otptorch):
    habit = Habit("steady", True, EveryStep(wire_dtype=torch.bfloat16))
    run, _ = train(otptorch, [habit], tolerance=1e-3)
    assert sent(run, habit.label) == {2 * TRAINED}


@pytest.mark.parametrize("sync", [LocalSGD(wire_dtype="bfloat16"), DiLoCo(lr=1, momentum=0)], ids=repr)
def test_a_round_sends_only_what_has_changed_and_small_steps_outlast_rounding(sync):
    moved, frozen = parameters = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    algorithm = algorithm_for(sync, parameters)
    moved.data += 1e-4
    assert algorithm.used() == [True, False]
    algorithm.apply({0: algorithm.offer(0).bfloat16().float()}, [0, 1])
    assert moved.tolist() == pytest.approx([1.0001] * 2, abs=1e-6) and frozen.tolist() == [1, 1]


@pytest.mark.thorough
def test_fsdp_inside_a_replica_overlaps_too(otptorch):
    def train(replica):
        from torch.distributed.fsdp import fully_shard

        from otptorch.training.loop.averaging.overlap import Overlap

        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", (2,))
        model = torch.nn.Sequential(*(fully_shard(torch.nn.Linear(4, 4), mesh=mesh) for _ in range(2)))
        optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters())
        replica.manage(model, optimizer)
        probes.after(
            Overlap,
            "inspect",
            lambda each: probes.note("sent", early=len(each.sums.sent if each.sums else ())),
        )
        loader = replica.loader(torch.ones(64, 4), 1)
        for _ in replica.steps(4):
            optimizer.zero_grad()
            for x in replica.microbatches(loader, per_step=4):
                model(x).sum().backward()
            replica.step()

    run = otptorch(TrainingJob("job", train, replicas=2, procs_per_host=2))
    run.wait()
    assert Counter(note["early"] for note in probes.notes(run.folder, "sent")) == {0: 4, 4: 12}


def test_a_gradient_of_a_wider_type_than_its_parameter_keeps_it():
    parameter = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    parameter.grad_dtype = torch.float32
    algorithm = algorithm_for(EveryStep(), [parameter])
    algorithm.apply({0: torch.empty_like(algorithm.like()[0]).fill_(1.001)}, [0])
    assert parameter.grad.tolist() == pytest.approx([1.001] * 2)


@pytest.mark.parametrize(("sync", "weight"), [(LocalSGD(), 1.5), (DiLoCo(lr=1, momentum=0), 2.0)], ids=str)
def test_a_rounds_average_goes_into_memory_that_was_made_at_set_up(sync, weight):
    parameter = torch.nn.Parameter(torch.ones(2))
    algorithm = algorithm_for(sync, [parameter])
    (room,) = algorithm.room_for_means
    parameter.data.fill_(3)
    stand_in_peers = SimpleNamespace(device=parameter.device, sum=lambda flat: flat)
    memory = BucketMemory(parameter.device)
    means = Means(stand_in_peers, memory, algorithm.like(), None, in_place=False, room=[room])
    means.average({0: algorithm.offer(0)}, factor=1, divisor=2)
    assert means.results[0] is room and algorithm.last_synced()[0].tolist() == [1, 1]
    algorithm.apply(means.results, [0])
    assert parameter.tolist() == [weight] * 2


@pytest.mark.parametrize("is_sharded", [False, True])
def test_any_use_of_a_watched_gradient_is_noticed_and_works_as_usual(is_sharded, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parameter = torch.nn.Parameter(torch.ones(2))
        if is_sharded:
            parameter = distribute_tensor(parameter, dist.init_device_mesh("cpu", (1,)), [Shard(0)])
        parameter.square().sum().backward()
        kind = type(parameter.grad)
        uses = [lambda: parameter.grad.data, lambda: torch.nn.utils.clip_grad_norm_([parameter], 100)]
        for use in uses:
            tripwire = Tripwire()
            tripwire.watch(parameter.grad)
            parameter.square().sum().backward()
            use()
            assert tripwire.is_tripped and type(parameter.grad) is kind
        assert local(parameter.grad).tolist() == [6, 6]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"wire_dtype": torch.float16}, "Use torch.bfloat16"),
        ({"wire_dtype": "bfloat16", "exact": True}, "Leave out"),
    ],
)
def test_a_wire_dtype_that_would_go_wrong_is_refused(options, cure):
    with pytest.raises(otp.SpecError, match=cure):
        EveryStep(**options)

"""Replicas that come to differ are found, told of and healed."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from otptorch.journal import causes
from otptorch.training import Checkpoints, DiLoCo, EveryStep, LocalSGD, TrainingJob
from otptorch.training.protocol.drift import SLICES, TensorMark, judge
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.state.algorithms import algorithm_for
from otptorch.training.state.checkpoint.folder import complete
from otptorch.training.state.checksums import StateChecksums
from tests.soak.episode import tensors_in
from tests.training import probes
from tests.training.data.loops import together
from tests.training.loops import finish, loop_job

STEPS = 12


def marks(**tensors):
    return {name: TensorMark(*mark) for name, mark in tensors.items()}


def test_the_majority_is_kept_although_its_numbers_are_larger():
    found = judge(1, 0, [[0], [1, 2]], {0: marks(a=(1, 1), b=(2, 1)), 1: marks(a=(1, 1), b=(3, 9))}, int)
    assert (found.kept, found.culprits, found.is_guess) == ((1, 2), {0: "b"}, False)


def test_a_donor_and_its_new_copies_are_no_majority():
    headers = {0: Header(5, origin=1), 1: Header(5), 2: Header(5), 3: Header(5, origin=1)}
    agreement = Agreement(headers, True)
    found = judge(1, 0, [[0, 1, 3], [2]], {0: marks(a=(1, 1e38)), 2: marks(a=(2, 1))}, agreement.origin)
    assert (found.kept, found.is_guess) == ((2,), True)


@pytest.mark.parametrize("ruined", [1e38, math.inf, math.nan])
def test_without_a_majority_the_guess_falls_on_the_state_that_is_not_ruined(ruined):
    found = judge(1, 0, [[0], [1]], {0: marks(a=(1, ruined)), 1: marks(a=(2, 0.5))}, int)
    assert (found.kept, found.culprits, found.is_guess) == ((1,), {0: "a"}, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_any_flipped_bit_shows_in_one_turn_of_the_slices(dtype):
    shapes = [(), (3,), (700, 1000), (0,), (5, 2), (300, 200, 9)]
    parameters = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in shapes]
    parameters.append(torch.nn.Parameter(torch.ones(400, 300, dtype=dtype).t()))
    optimizer = torch.optim.Adam(parameters)
    for each in parameters:
        each.grad = torch.ones_like(each)
    optimizer.step()
    stand_in = SimpleNamespace(
        algorithm=algorithm_for(EveryStep(), parameters),
        parameters=parameters,
        optimizers=[optimizer],
        name_of={each: f"p{place}" for place, each in enumerate(parameters)},
    )
    checksums = StateChecksums(stand_in, has_all_weights=False)

    def one_turn():
        return [checksums.of_slice(syncs) for syncs in range(SLICES)]

    before = one_turn()
    named = dict(checksums.tensors())
    for name in ("p0", "p2", "the optimizer's exp_avg_sq of p5", "p6", "the optimizer's step of p1"):
        memory = torch.empty(0, dtype=torch.uint8).set_(named[name].untyped_storage())
        for place in (0, len(memory) // 3, -1):
            memory[place] ^= 1
            assert one_turn() != before, (name, place)
            memory[place] ^= 1
    assert one_turn() == before


def test_under_local_sgd_a_flipped_bit_shows_before_the_next_sync_overwrites_it():
    parameters = [torch.nn.Parameter(torch.ones(700, 1000)) for _ in range(3)]
    algorithm = algorithm_for(LocalSGD(5), parameters)
    names = {each: f"p{place}" for place, each in enumerate(parameters)}
    stand_in = SimpleNamespace(algorithm=algorithm, trained=parameters, optimizers=[], name_of=names)
    checksums = StateChecksums(stand_in, has_all_weights=False)
    before = [checksums.of_slice(syncs) for syncs in range(SLICES)]
    algorithm.last_synced()[1][300, 0].neg_()
    assert all(checksums.of_slice(syncs) != before[syncs] for syncs in range(SLICES))


def drifting(name, damage, replica):
    """`damage` is called at the top of each step."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 1 << 16), torch.nn.Linear(1 << 16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    replica.manage(model, optimizer)
    loader = replica.loader(torch.randn(64, 4), 2)
    for step in replica.steps(STEPS):
        damage(replica, step, model, optimizer)
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=3):
            model(x).square().mean().backward()
        replica.step()
    probes.note(name, weights=probes.digest([*model.parameters()]))


def is_struck(replica, step):
    return (replica.index, replica.attempt, step) == (0, 1, 4)


def flip_in_momentum(replica, step, model, optimizer):
    if is_struck(replica, step):
        optimizer.state[model[1].weight]["exp_avg"].view(torch.int32)[0, -1] ^= 1 << 31


def ruin_a_weight(replica, step, model, optimizer):
    if is_struck(replica, step):
        model[1].weight.data.view(torch.int32)[0, -1] ^= 1 << 30


def own_learning_rate(replica, step, model, optimizer):
    if is_struck(replica, step):
        optimizer.param_groups[0]["lr"] *= 5


def by_own_number(replica, step, model, optimizer):
    model[0].bias.data += replica.index


def drifting_job(name, damage, replicas, **options):
    options = {"sync": EveryStep(exact=True), "min_replicas": replicas} | options
    return TrainingJob(name, partial(drifting, name, damage), replicas=replicas, **options)


@pytest.mark.long
def test_drift_is_named_and_changes_neither_the_model_nor_any_checkpoint(otptorch):
    def saves(name):
        return Checkpoints(otptorch.folder / name, every=5, keep=9)

    run = otptorch(
        together(
            drifting_job("clean", lambda *_: None, 1, checkpoints=saves("clean")),
            drifting_job("outvoted", flip_in_momentum, 3, checkpoints=saves("outvoted")),
            drifting_job("tied", ruin_a_weight, 2),
            drifting_job("rate", own_learning_rate, 3),
        )
    )
    run.wait()
    models = [
        note["weights"]
        for name in ("clean", "outvoted", "tied", "rate")
        for note in probes.notes(run.folder, name)
    ]
    assert len(models) == 9 and len(set(models)) == 1
    clean, saved = complete(run.folder / "clean"), complete(run.folder / "outvoted")
    assert {5, STEPS} <= saved.keys() & clean.keys()
    assert all(tensors_in(saved[step]) == tensors_in(clean[step]) for step in saved.keys() & clean.keys())

    found = {each.path.split("/")[1]: (each.replica, each.cause) for each in run.events("incident")}
    assert found.keys() == {"outvoted", "tied"} and len(run.events("incident")) == 2
    assert found["tied"] == (0, causes.Drifted("1.weight", 1, 1, is_guess=True))
    replica, cause = found["outvoted"]
    assert (replica, cause.witnesses, cause.is_guess) == (0, 2, False) and cause.tensor.endswith("1.weight")
    story = " ".join(run.command("why").stdout.split())
    for words in (
        "1.weight from 2 replicas that agree",
        "is a guess",
        "replica-0 had other optimizer settings",
    ):
        assert words in story


@pytest.mark.thorough
@pytest.mark.parametrize(("sync", "ranks"), [(DiLoCo(3), 1), (EveryStep(), 2)])
def test_a_replica_that_drifts_again_gets_new_hosts(otptorch, sync, ranks):
    run = otptorch(loop_job(sync=sync, procs_per_host=ranks))
    mark = run.wait_for("step_committed", replica=1)
    drifted = []
    for new_allocations in (0, 1):
        for replica in range(3):
            run.wait_for("step_committed", replica=replica, after=mark)
        fault = run.inject("drift", replica=1, rank=ranks - 1)
        drifted.append(fault.pid)
        incident = run.wait_for("incident", after=fault)
        assert (incident.culprit.pid, incident.cause.tensor) == (fault.pid, "0.weight")
        mark = run.wait_for("heal_finished", replica=1, after=incident)
        assert len(run.events("allocation_granted", replica=1)) == 1 + new_allocations
    if ranks == 1:
        finish(run)
    probes.assert_synced_is_bit_equal(run.folder, inner=sync == EveryStep(), drifted=drifted)


@pytest.mark.thorough
@pytest.mark.parametrize("check_drift", [True, False])
def test_a_loop_that_makes_replicas_differ_fails_unless_the_job_allows_it(otptorch, check_drift):
    run = otptorch(drifting_job("job", by_own_number, 2, check_drift=check_drift))
    console = run.wait(1 if check_drift else 0)
    assert ("last in 0.bias" in console) == check_drift
    assert (run.folder / "job.jsonl").exists() != check_drift

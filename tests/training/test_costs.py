"""What a step waits for, and what goes on beside it: a fragment's sum, and a joiner's copy."""

import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import otptorch as otp
from otptorch.runtime.link import Link
from otptorch.training import Checkpoints, DiLoCo, TrainingJob
from otptorch.training.loop.averaging.overlap import EarlySums
from otptorch.training.rank.peers import Peers
from otptorch.training.state.algorithms import algorithm_for
from otptorch.training.state.heal.joiner import Joiner
from tests.support import wait_for
from tests.training import probes
from tests.training.data.loops import differences, together
from tests.training.everyday_loops import die

# Each of these makes the host wait for a GPU.
READS = {"item", "tolist", "cpu", "equal", "__bool__", "__float__", "__int__", "__index__", "nonzero"}
STREAMING = DiLoCo(every=4, fragments=2, delay=1)
STEPS = 14


def layers(count):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))


def counted(count, replica):
    counts = Counter()

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts["reads"] += function.__name__ in READS
            return function(*args, **kwargs or {})

    def count_calls(kind, name, key):
        method = getattr(kind, name)

        def counting(self, first):
            counts[key(first)] += threading.current_thread() is threading.main_thread()
            return method(self, first)

        setattr(kind, name, counting)

    count_calls(Link, "send", lambda message: type(message).__name__)
    count_calls(Peers, "sum", lambda _: "collectives")
    model = layers(count)
    optimizer = torch.optim.SGD(model.parameters())
    replica.manage(model, optimizer)
    loader = replica.loader(torch.ones(64, 4), 1)
    with Reads():
        for step in replica.steps(6):
            if step > 2:
                probes.note("counts", counts=+counts)
            counts.clear()
            optimizer.zero_grad()
            for x in replica.microbatches(loader, per_step=2 * count):
                loss = model(x).sum()
                loss.backward()
                replica.log(loss=loss)
            replica.step()


def backward(model, index, step):
    x = torch.randn(2, 4, generator=torch.Generator().manual_seed(100 * index + step))
    model.zero_grad()
    (model(x) - 1).square().mean().backward()


def streaming(name, replica):
    probes.after(EarlySums, "start_rest", lambda _: probes.note(name, step=replica.steps_done))
    model = layers(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    replica.manage(model, optimizer)
    for step in replica.steps(STEPS):
        backward(model, replica.index, step)
        replica.step()
        die(replica, name, where=name == "killed" and step == 6)  # A fragment is on its way.
    torch.save(model.state_dict(), f"{name} {replica.index}.pt")


def streaming_by_hand():
    """Each layer is a fragment. Its change is taken a step before its sync, and the last sync is of both."""
    models, synced = [layers(2), layers(2)], layers(2)
    outer = [torch.optim.SGD(each.parameters(), 0.7, 0.9, nesterov=True) for each in synced]
    sent = {}
    for step in range(1, STEPS + 1):
        for index, model in enumerate(models):
            backward(model, index, step - 1)
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        if step % 2 or step == STEPS:
            sent = {each: each.detach().clone() for model in models for each in model.parameters()}
        for fragment in [0, 1] if step == STEPS else [] if step % 2 else [(step // 2 - 1) % 2]:
            groups = list(zip(*(each[fragment].parameters() for each in [synced, *models]), strict=True))
            for common, *own in groups:
                common.grad = common.detach() - sum(sent[each] for each in own) / 2
            outer[fragment].step()
            for common, *own in groups:
                for each in own:
                    each.data += common.data - sent[each]
    return synced.state_dict()


def lending(replica):
    """The joiner's copy cannot end before the survivor has computed the step that it is to join."""
    fetch = Joiner.fetch_bulk

    def fetch_late(joiner, **options):
        if replica.attempt > 1:
            wait_for(lambda: Path("lent").exists(), 30)
        return fetch(joiner, **options)

    Joiner.fetch_bulk = fetch_late
    model = torch.nn.Sequential(layers(2), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    replica.manage(model, optimizer)
    loader = replica.loader(torch.randn(64, 4), 2)
    for step in replica.steps(10**9):
        model[0][0].bias.data += 0.01  # The joiner must get this once, although the bulk may lack it.
        optimizer.zero_grad()
        for x in replica.microbatches(loader, per_step=4):
            model(x).square().sum().backward()
            probes.note("computed", step=step, attempt=replica.attempt)
            if replica._driver._donor._donations:
                Path("lent").touch()
        replica.step()
        die(replica, "lending", where=step == 2)
        if replica.mean(replica.attempt) > 1 and any(
            n["attempt"] > 1 for n in probes.notes(Path(), "computed")
        ):
            break
    replica.finish()
    torch.save(model.state_dict(), f"lending {replica.index}.pt")


def final(run, name):
    first, second = (torch.load(run.folder / f"{name} {number}.pt") for number in range(2))
    assert differences(first, second) == []
    return first


@pytest.mark.long
def test_a_step_waits_for_little_and_fragments_and_heals_travel_beside_it(otptorch):
    two = {"replicas": 2, "min_replicas": 2}
    saves = Checkpoints(otptorch.folder / "saves", every=4)
    run = otptorch(
        together(
            TrainingJob("small", lambda replica: counted(1, replica), **two),
            TrainingJob("large", lambda replica: counted(8, replica), **two),
            TrainingJob("calm", lambda replica: streaming("calm", replica), sync=STREAMING, **two),
            TrainingJob(
                "killed",
                lambda replica: streaming("killed", replica),
                sync=STREAMING,
                checkpoints=saves,
                **two,
            ),
            TrainingJob("lending", lending, replicas=2),
        )
    )
    run.wait()
    # Whatever the numbers of parameters and microbatches: a header, a confirmation, and no question.
    counts = [note["counts"] for note in probes.notes(run.folder, "counts")]
    assert counts == [{"reads": 5, "collectives": 2, "Committed": 1}] * 12

    assert differences(final(run, "calm"), streaming_by_hand(), 1e-6) == []
    assert {note["step"] for note in probes.notes(run.folder, "calm")} >= {3, 5, 7, 9, 11}
    assert all(each.isfinite().all() for each in final(run, "killed").values())
    assert run.events("incident", path="all/killed/replica-0/trainers") + run.events(
        "incident", path="all/killed/replica-1/trainers"
    )

    final(run, "lending")
    (heal,) = [each for each in run.events("heal_finished") if "lending" in each.path]
    attempts = [note["attempt"] for note in probes.notes(run.folder, "computed") if note["step"] == heal.step]
    assert (run.folder / "lent").exists() and attempts == [1] * 4


def test_fragments_are_of_about_equal_size_and_take_turns():
    parameters = [torch.nn.Parameter(torch.ones(size)) for size in (40, 1, 19, 20, 30, 10)]
    algorithm = algorithm_for(DiLoCo(every=6, fragments=3), parameters)
    assert [algorithm.fragment(round) for round in range(4)] == [[0, 1], [2, 3], [4, 5], [0, 1]]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"fragments": 3}, "multiple of fragments"),
        ({"fragments": 4, "delay": 5}, "less than every / fragments"),
    ],
)
def test_streaming_that_cannot_work_is_refused(options, cure):
    with pytest.raises(otp.SpecError, match=cure):
        DiLoCo(20, **options)

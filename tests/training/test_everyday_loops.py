"""Loops as people write them end with replicas that are equal, and with plain PyTorch's model."""

import time
from collections import defaultdict

import pytest
import torch

import otptorch as otp
from otptorch.training import Checkpoints, DiLoCo, EveryStep, LocalSGD, TrainingJob
from tests.support import until
from tests.training import everyday_loops as loops
from tests.training import probes
from tests.training.data.loops import differences, together
from tests.training.everyday_loops import Alone, job


def result(run, name, replicas=2):
    first, *others = (torch.load(run.folder / f"{name} {number}.pt") for number in range(replicas))
    assert [differences(first, other) for other in others] == [[]] * len(others)
    return first


def check_meetings(run, ranks):
    result(run, "meetings", replicas=3)
    scores = probes.notes(run.folder, "scores")
    assert len(scores) >= 2 * ranks and len({str(each["scores"]) for each in scores}) == 1
    assert all(
        each["is_training"] and each["scores"] == pytest.approx(each["right"], 1e-5) for each in scores
    )
    assert [each["rank"] for each in probes.notes(run.folder, "exported")].count(0) == 2
    means = defaultdict(set)
    for note in probes.notes(run.folder, "means"):
        means[note["step"]].add(note["mean"])
    assert means[0] == {7 / 3} and {len(each) for each in means.values()} == {1}
    assert len(run.events("incident")) >= 2


@pytest.mark.long
def test_several_optimizers_a_scaler_sparse_gradients_and_meetings_live_through_deaths(otptorch):
    compared = [loops.together, loops.in_turn, loops.teacher, loops.sparse]
    meetings = job(loops.meetings, replicas=3, min_replicas=1)
    run = otptorch(together(*map(job, [*compared, loops.plateau]), meetings))
    run.wait()
    for loop in compared:
        assert differences(result(run, loop.__name__), loop(Alone()), 2e-5) == [], loop
    assert [event.step for event in run.events("step_skipped")] == [6]
    commits = run.events("step_committed", path="all/in_turn/replica-0/trainers")
    assert commits[-1].step == loops.STEPS and len({each.step for each in commits}) == len(commits)
    assert result(run, "plateau")["last"][0] < 0.05
    check_meetings(run, ranks=1)


@pytest.mark.thorough
def test_the_same_with_rounds_exact_sums_and_several_ranks(otptorch):
    exact = EveryStep(exact=True)
    run = otptorch(
        together(
            job(loops.plateau, sync=DiLoCo(every=4)),
            job(loops.together, sync=exact),
            job(loops.together, "rounds", sync=LocalSGD(every=4)),
            job(loops.sparse, sync=exact),
            job(loops.meetings, replicas=3, min_replicas=1, procs_per_host=2),
        )
    )
    run.wait()
    for loop in (loops.together, loops.sparse):
        assert differences(result(run, loop.__name__), loop(Alone()), 2e-5) == [], loop
    assert result(run, "plateau")["weight"][0, 0] == 0
    # Right after a round's last step, and only then, the loop sees the synced weights.
    weights = [probes.notes(run.folder, f"plateau {step + 1}") for step in range(loops.STEPS)]
    assert [len({note["weights"] for note in each}) for each in weights] == [2, 2, 2, 1] * 3
    check_meetings(run, ranks=2)


@pytest.mark.thorough
def test_a_lone_replica_that_is_rescued_between_two_updates_resumes_there(otptorch):
    def train(replica):
        def hang(replica, name, where):
            if where and replica.attempt == 1:
                time.sleep(600)

        loops.die = hang
        torch.save(loops.in_turn(replica), "in_turn 0.pt")

    timeouts = otp.training.Timeouts(hang=2)
    saves = Checkpoints(otptorch.folder / "saves")
    run = otptorch(TrainingJob("job", train, checkpoints=saves, timeouts=timeouts, snapshots=False))
    run.wait()
    assert run.events("checkpoint_restored")[0].step == 3
    assert differences(result(run, "in_turn", replicas=1), loops.in_turn(Alone()), 2e-5) == []


def mistaken(mistake, replica):
    model = torch.nn.Linear(4, 1)
    optimizer, other = (torch.optim.SGD([each]) for each in model.parameters())
    if mistake == "no manage":
        return
    replica.manage(model, [optimizer, other] if mistake == "other turns" else optimizer)
    steps = {"no turn": 0, "no step": None}.get(mistake, 4)
    for x in replica.batches(replica.loader(torch.ones(16, 4), 2), steps=steps):
        model(x).sum().backward()
        if mistake == "own rate":
            replica.average_gradients()
            optimizer.param_groups[0]["lr"] /= 1 + replica.index
        if mistake == "own step":
            optimizer.step()
        if mistake not in ("no step", "no end"):
            replica.step(optimizer=[optimizer, other][replica.index] if mistake == "other turns" else None)
        if mistake == "unmanaged":
            other.step()


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        ("own step", "Call replica.step(loss) in its place"),
        ("unmanaged", "replica.manage(model, [optimizer, other])"),
        ("own rate", "scheduler.step(replica.mean(loss))"),
        ("other turns", "replica.mean(loss)"),
        *[(mistake, "without one step") for mistake in ("no step", "no end", "no turn", "no manage")],
    ],
)
def test_a_loop_that_would_go_wrong_quietly_fails_at_once_with_the_corrected_call(otptorch, mistake, cure):
    run = otptorch(TrainingJob("job", lambda replica: mistaken(mistake, replica), replicas=2))
    assert cure in run.wait(expected=1)
    assert not run.events("restart_decided")


class Controls:
    def __init__(self, replica, model, optimizer):
        self.replica, self.model, self.optimizer = replica, model, optimizer

    @otp.endpoint
    def weights(self):
        return self.replica.steps_done, self.model.state_dict()

    @otp.endpoint
    def scale_lr(self, factor):
        self.optimizer.param_groups[0]["lr"] *= factor
        probes.note("scaled", step=self.replica.steps_done, lr=self.optimizer.param_groups[0]["lr"])


def serve(replica):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64)
    replica.manage(model, optimizer)
    replica.serve(Controls(replica, model, optimizer))
    for _ in replica.steps(10**9):
        optimizer.zero_grad()
        model(torch.randn(4)).square().sum().backward()
        replica.step()
        if not optimizer.param_groups[0]["lr"]:
            break


@pytest.mark.long
async def test_a_call_to_the_trainer_runs_on_all_replicas_at_one_step(tmp_path, monkeypatch, no_leftovers):
    monkeypatch.chdir(tmp_path)
    events = []
    async with otp.open_tree(TrainingJob("job", serve, replicas=2), on_event=events.append) as tree:
        trainer = tree["job"].trainer
        step, weights = await trainer.weights.call_one()
        assert step >= 1 and weights["weight"].shape == (1, 4)
        await trainer.scale_lr.broadcast(0.5)
        with pytest.raises(AttributeError, match="It has: weights, scale_lr"):
            await trainer.weigths.call_one()
        tree["job"].inject("kill", replica=0)
        await until(lambda: any(event.event == "heal_finished" for event in events))
        await trainer.scale_lr.call_one(0.5)
        await trainer.scale_lr.broadcast(0)
        with pytest.raises(otp.ActorDied):
            while True:
                await trainer.weights.call_one()
    steps = defaultdict(list)
    for note in probes.notes(tmp_path, "scaled"):
        steps[note["lr"]].append(note["step"])
    assert list(steps) == [1 / 128, 1 / 256, 0] and all(first == second for first, second in steps.values())

"""A replica's own process groups: how their collectives are counted, and how long they may wait."""

import json
import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from otptorch.training import Timeouts, TrainingJob
from otptorch.training.control.hangs import Signs, ahead
from otptorch.training.rank import device_progress
from otptorch.training.rank.vitals import Vitals
from tests.training import probes


class StandInGroup:
    """An NCCL group as torch shows it, with its entry in the flight recorder."""

    uid = 7

    def __init__(self, monkeypatch, *, enqueued, started, completed):
        import torch

        self.enqueued = enqueued
        self.started = started
        self.completed = completed
        world = SimpleNamespace(pg_names={self: "0"})
        monkeypatch.setattr(torch.distributed.distributed_c10d, "_world", world)
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", self._dump, raising=False)

    def _get_sequence_number_for_group(self):
        return self.enqueued

    def _get_backend(self, device):
        return self

    def _dump(self, includeCollectives):
        assert not includeCollectives, "that would query the device"
        status = {
            "last_started_collective": str(self.started),
            "last_completed_collective": str(self.completed),
        }
        return json.dumps({"pg_status": {str(self.uid): status}}).encode()


@pytest.fixture
def pulse_later(monkeypatch):
    """A function that gives a rank's pulse, a second later than the last."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(device_progress, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def pulse_later(vitals):
        clock.now += 1
        return vitals._pulse(0)

    return pulse_later


def test_the_rank_whose_device_hangs_is_behind_though_its_host_is_ahead(monkeypatch, pulse_later):
    ranks = []
    for enqueued, started in [(12, 11), (14, 10), (12, 11)]:
        StandInGroup(monkeypatch, enqueued=enqueued, started=started, completed=10)
        vitals = Vitals()
        pulses = [pulse_later(vitals) for _ in range(3)]
        ranks.append(Signs(0, 0, pulses[-1]))
    assert ahead(ranks) == [True, False, True]


def test_a_device_that_moves_is_not_counted_by_a_record_that_lags(monkeypatch, pulse_later):
    group = StandInGroup(monkeypatch, enqueued=50, started=1, completed=0)
    vitals = Vitals()
    for started in range(1, 6):
        group.started = started
        assert pulse_later(vitals).collectives == {"0": 50}


@pytest.mark.parametrize(("started", "completed", "count"), [(-1, 10, 12), (9, 10, 10), (40, 39, 12)])
def test_a_record_that_is_absent_late_or_of_sends_too(monkeypatch, pulse_later, started, completed, count):
    StandInGroup(monkeypatch, enqueued=12, started=started, completed=completed)
    vitals = Vitals()
    pulses = [pulse_later(vitals) for _ in range(3)]
    assert pulses[-1].collectives == {"0": count}


def note_timeouts(replica):
    import torch
    import torch.distributed as dist

    from otptorch.training.compat import titan_timeout
    from otptorch.training.rank.vitals import vitals

    def note(group):
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        probes.note("timeout", seconds=timeout.total_seconds(), patience=vitals._pulse(0).patience)

    probes.note("variables", monitoring=os.environ["TORCH_NCCL_ENABLE_MONITORING"])
    dist.init_process_group("gloo")
    note(dist.group.WORLD)
    note(dist.new_group())
    titan_timeout.apply()
    dist.set_timeout(timedelta(seconds=100), None)  # As TorchTitan does after its first step.
    note(dist.group.WORLD)
    note(dist.new_group(timeout=timedelta(seconds=300)))
    model = torch.nn.Linear(1, 1)
    replica.manage(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in replica.steps(1):
        model(torch.ones(1)).backward()
        replica.step()


@pytest.mark.thorough
def test_no_timeout_of_a_replicas_own_groups_comes_before_the_verdict(otptorch):
    timeouts = Timeouts(startup=4000, quorum=5000)
    run = otptorch(TrainingJob("job", note_timeouts, replicas=1, timeouts=timeouts, max_restarts=0))
    run.wait()
    notes = probes.notes(run.folder, "timeout")
    assert [note["seconds"] for note in notes] == [8000] * 4
    assert [note["patience"] for note in notes] == [0, 0, 100, 300]
    assert probes.notes(run.folder, "variables")[0]["monitoring"] == "0"

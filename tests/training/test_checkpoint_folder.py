"""What is in a checkpoint folder, and which checkpoint a job takes from it. One rank, in this process."""

import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from otptorch.runtime import link
from otptorch.training import Checkpoints, EveryStep, Timeouts
from otptorch.training.protocol.progress import Progress
from otptorch.training.rank.ranks import Ranks
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import contents, disks, folder
from otptorch.training.state.checkpoint.restoring import newest_whole
from otptorch.training.state.checkpoint.saving import CheckpointWriter
from otptorch.training.state.state import State

FORMAT_1 = Path(__file__).parent.parent / "data/checkpoint-v1/step-00000008"


class Job:
    def __init__(self, path):
        self.folder = path
        self.settings = RankSettings(0, 1, EveryStep(), Timeouts(), Checkpoints(path, keep=2), b"", job="job")
        self.ranks = Ranks(Timeouts())
        model = torch.nn.Linear(2, 1)
        self.state = State([model], {"optimizer": torch.optim.SGD(model.parameters())}, EveryStep())

    def save(self, *steps, is_rescue=False, is_last=False):
        for step in steps:
            progress = Progress(step=step, synced_step=step)
            host_copy = contents.collect(self.state, progress, {}, is_rescue=is_rescue)
            assert CheckpointWriter(self.settings, self.ranks).write(host_copy, 0.0, is_last=is_last) is None

    def newest(self, **changes):
        return newest_whole(replace(self.settings, **changes), self.ranks)

    def names(self):
        return sorted(path.name for path in self.folder.glob("[!.]*"))


@pytest.fixture
def sent(monkeypatch):
    """What the rank has told the controller, through a stand-in for its link."""
    messages = []
    monkeypatch.setattr(
        link, "_link", SimpleNamespace(identity=SimpleNamespace(rank=0, size=1), send=messages.append)
    )
    return messages


@pytest.fixture
def job(tmp_path, sent):
    return Job(tmp_path / "saves")


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


@pytest.mark.long
def test_any_one_bit_of_a_manifest_is_noticed(job):
    job.save(1)
    manifest = job.folder / "step-00000001" / folder.MANIFEST
    for bit in range(8 * manifest.stat().st_size):
        flip(manifest, bit)
        with pytest.raises(folder.Damaged):
            folder.read_manifest(manifest.parent)
        flip(manifest, bit)
    assert folder.read_manifest(manifest.parent).step == 1


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", folder.MANIFEST])
@pytest.mark.parametrize(
    "damage",
    [lambda path: flip(path, 4 * path.stat().st_size), lambda path: os.truncate(path, 0), Path.unlink],
    ids=["one bit", "emptied", "missing"],
)
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(job, sent, name, damage):
    job.save(1, 2)
    damage(job.folder / "step-00000002" / name)
    assert job.newest().manifest.step == 1
    assert (sent[-1].event, Path(sent[-1].folder).name) == ("checkpoint_skipped", "step-00000002")
    assert name in sent[-1].reason and job.names() == ["damaged-step-00000002", "step-00000001"]


def test_if_all_are_damaged_no_later_run_starts_from_nothing(job):
    job.save(1)
    flip(job.folder / "step-00000001/.metadata", 9)
    for _ in range(2):
        with pytest.raises(folder.Unusable, match=r"every checkpoint .* is damaged"):
            job.newest()


def test_a_file_that_the_disk_cannot_read_is_damage(job):
    job.save(1, 2)
    unreadable = job.folder / "step-00000002/__0_0.distcp"
    unreadable.unlink()
    unreadable.symlink_to("/proc/self/mem")  # Reading its first byte fails as a bad sector does.
    assert job.newest().manifest.step == 1


def test_a_rescue_leaves_an_earlier_save_that_is_still_being_written(job):
    partial = folder.new_partial(job.folder, 1)
    partial.mkdir(parents=True)
    job.save(2, is_rescue=True)
    assert partial.exists()


def test_damage_to_format_1_is_noticed(job):
    shutil.copytree(FORMAT_1, job.folder / FORMAT_1.name)
    assert job.newest(replicas=2).manifest.v == 1
    path = job.folder / FORMAT_1.name / "__0_0.distcp"
    weights = torch.distributed.checkpoint.FileSystemReader(path.parent).read_metadata().storage_data
    largest = max(weights.values(), key=lambda item: item.length)
    flip(path, 8 * (largest.offset + largest.length // 2))
    with pytest.raises(folder.Unusable, match="is damaged"):
        job.newest(replicas=2)


def test_another_jobs_checkpoint_is_refused_with_the_cure(job):
    job.save(1)
    with pytest.raises(folder.Unusable, match="name it 'job'"):
        job.newest(job="other")


def test_only_format_1_needs_its_own_number_of_replicas(job):
    shutil.copytree(FORMAT_1, job.folder / FORMAT_1.name)
    with pytest.raises(folder.Unusable, match="only with its own 2 replicas"):
        job.newest(replicas=3)
    job.save(9)
    assert job.newest(replicas=3).manifest.step == 9


def test_a_later_format_is_refused_and_not_taken_for_damage(job, monkeypatch):
    job.save(1)
    with monkeypatch.context() as later:
        later.setattr(folder, "FORMAT_VERSION", 3)
        job.save(2)
    with pytest.raises(folder.Unusable, match="newer otptorch"):
        job.newest()


def test_rescues_push_out_no_checkpoint_and_go_once_superseded(job):
    job.save(1, 2)
    job.save(3, 4, is_rescue=True)
    assert list(folder.complete(job.folder)) == [1, 2, 4]
    job.save(5)
    assert job.names() == ["step-00000002", "step-00000005"]


def test_a_writer_that_dies_while_it_replaces_a_checkpoint_leaves_the_old_one(job, monkeypatch):
    job.save(1)
    rename = Path.rename

    def die_before_naming(path, target):
        if path.name.startswith("partial-"):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):
        dying.setattr(Path, "rename", die_before_naming)
        job.save(1)
    assert job.newest().path.name == "step-00000001.old"
    job.save(2, 3)
    assert job.names() == ["step-00000002", "step-00000003"]


def test_every_file_is_synced_before_the_checkpoint_is_named_and_the_name_after(job, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(Path(f"/proc/self/fd/{fd}").readlink()))
    job.save(1)
    early = {path.name.removesuffix(".tmp") for path in synced if path.parent.name.startswith("partial-")}
    assert early == {path.name for path in (job.folder / "step-00000001").iterdir()}
    assert synced[-3].name.startswith("partial-") and synced[-2] == job.folder


def test_the_last_save_removes_a_later_rescue_that_the_job_has_gone_back_from(job):
    job.save(9, is_rescue=True)
    job.save(6)
    assert job.newest().manifest.step == 9
    job.save(7, is_last=True)
    assert job.names() == ["step-00000006", "step-00000007"]


def test_a_host_that_cannot_see_the_controllers_checkpoints_does_not_start_from_step_0(job):
    assert job.newest() is None
    with pytest.raises(folder.Unusable, match="this host sees none"):
        job.newest(expects_checkpoint=True)


class StandInController:
    """A link whose other end carries out each `DiskCall`, unless it has been told to miss some."""

    identity = SimpleNamespace(rank=0, size=1)

    def __init__(self):
        self.misses = lambda call: False
        self.calls = 0

    def on(self, kind, handler):
        self._answer = handler

    def send(self, message):
        if isinstance(message, disks.DiskCall):
            self.calls += 1
            if not self.misses(message):
                self._answer(disks.DiskAnswer(message.number, pickle.loads(pickle.dumps(message.work))()))


@pytest.fixture
def controller(job, monkeypatch):
    """The job has no checkpoints, and its host sees no journal beside its rescue folder."""
    job.settings = replace(job.settings, checkpoints=None, rescue_folder=job.folder)
    monkeypatch.setattr(link, "_link", StandInController())
    monkeypatch.setattr(disks, "_PART_BYTES", 512)
    monkeypatch.setattr(disks, "_REPEAT_SECONDS", 0.001)
    disks._open_calls.cache_clear()
    yield link._link
    disks._open_calls.cache_clear()


def test_a_rescue_goes_through_the_controller_and_back_though_some_calls_are_not_heard(job, controller):
    controller.misses = lambda call: controller.calls % 7 == 0
    weight = job.state.parameters[0].detach()
    saved = weight.clone()
    job.save(3, 5, is_rescue=True)
    assert job.names() == ["step-00000005"] and controller.calls > 20
    weight.zero_()
    checkpoint = job.newest()
    assert isinstance(checkpoint.disk, disks.ControllerDisk)
    assert contents.read(job.state, checkpoint, job.ranks, 0).step == 5
    assert torch.equal(weight, saved)


@pytest.mark.parametrize(("is_lost", "words"), [(False, "took over 0.2 s"), (True, "controller is gone")])
def test_a_save_that_the_controller_stops_answering_fails_and_says_why(
    job, controller, monkeypatch, is_lost, words
):
    def misses(call):
        is_part = call.work.func is disks._write_part and call.work.args[1] > 0
        if is_part and is_lost:
            disks.controller_is_lost()
        return is_part

    controller.misses = misses
    writer = CheckpointWriter(job.settings, job.ranks)
    monkeypatch.setattr(writer, "open_disk", lambda: disks.ControllerDisk(60 if is_lost else 0.2))
    cause = writer.write(contents.collect(job.state, Progress(step=1), {}), 0.0)
    assert words in cause.message and job.names() == []

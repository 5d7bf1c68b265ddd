"""What a rank does about its GPU. There is none here, so `torch.cuda` is a stand-in with queued work."""

import threading
from types import SimpleNamespace

import pytest
import torch
import trio

from otptorch.cluster import Local, SkyPilot, Slurm
from otptorch.journal.causes import BadGpu
from otptorch.training import Checkpoints, Script, TrainingJob
from otptorch.training.rank import devices
from otptorch.training.script.manager import Manager


class StandInCuda:
    """Each thread starts on the first GPU, and a kernel runs only when somebody waits for the device."""

    def __init__(self):
        self.queued = []
        self._thread = threading.local()

    def is_initialized(self):
        return True

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, index):
        self._thread.device = index

    def synchronize(self):
        while self.queued:
            self.queued.pop()()  # Streams keep no order among themselves, so take the worst.


@pytest.fixture
def stand_in_cuda(monkeypatch):
    cuda = StandInCuda()
    monkeypatch.setattr(devices, "torch", SimpleNamespace(cuda=cuda))
    return cuda


def test_a_donor_sends_only_what_its_kernels_have_finished_writing(stand_in_cuda):
    from torchft.checkpointing._rwlock import RWLock

    weights, split = torch.zeros(4), torch.full([2], torch.nan)
    stand_in_cuda.queued.append(lambda: weights.add_(1))  # The last optimizer step.

    def state_dict_that_copies():
        stand_in_cuda.queued.append(lambda: split.copy_(weights[:2]))
        return split

    donor = Manager.__new__(Manager)
    vars(donor).update(_state_dict_lock=RWLock(1), _step=1, _batches_committed=1)
    donor._user_state_dicts = {"model": state_dict_that_copies}
    assert donor._manager_state_dict()["user"]["model"].tolist() == [1, 1]


def test_a_helper_thread_runs_on_its_rank_s_gpu(stand_in_cuda):
    stand_in_cuda.set_device(5)
    seen = []
    thread = threading.Thread(target=devices.on_this_gpu(lambda: seen.append(devices.current_gpu())))
    thread.start()
    thread.join()
    assert seen == [5]


@pytest.mark.parametrize(
    ("asked", "has_device", "visible", "is_refused"),
    [
        (8, False, None, True),
        (None, True, None, True),
        (None, True, "", False),
        (None, False, None, False),
        (0, True, None, False),
    ],
)
def test_a_gpu_build_that_sees_no_gpu_is_refused_if_the_job_is_meant_for_one(
    monkeypatch, asked, has_device, visible, is_refused
):
    sent = []
    monkeypatch.setattr(devices, "current_link", lambda: SimpleNamespace(send=sent.append))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("OTPTORCH_GPU", "cuda" if has_device else "none")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if visible is None else visible)
    if is_refused:
        with pytest.raises(SystemExit):
            devices.choose_device(asked)
        assert isinstance(sent[0].cause, BadGpu) and "gpus=0" in sent[0].cause.message
    else:
        assert devices.choose_device(asked).type == "cpu" and not sent


def test_each_allocator_says_how_many_gpus_it_asked_for():
    def asked(allocator):
        return trio.run(allocator.fitted(hosts=1, procs=4).gpus_asked, None)

    assert [asked(Local()), asked(Local(gpus=0)), asked(Local(gpus=2))] == [None, 0, 2]
    assert [asked(Slurm(gpus=8)), asked(Slurm(gpus=0)), asked(Slurm(options=["--gpus=16"]))] == [8, 0, 1]
    sky = SimpleNamespace(accelerators="H100", gpus=None, procs=4)
    assert trio.run(SkyPilot.gpus_asked, sky, None) == 4
    sky.accelerators = "H100:8"
    assert trio.run(SkyPilot.gpus_asked, sky, None) == 8


def one_step(replica):
    import torch

    model = torch.nn.Linear(2, 1)
    replica.manage(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in replica.steps(1):
        model(torch.ones(2)).backward()
        replica.step()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a host without a GPU")
@pytest.mark.parametrize("kind", ["function", "script"])
@pytest.mark.sampled
@pytest.mark.long
def test_a_job_that_asked_for_gpus_does_not_train_on_the_cpu(otptorch, kind):
    script = otptorch.folder / "train.py"
    script.write_text("import torch\ntorch.optim.SGD([torch.ones(1)], lr=1).step()\nopen('trained', 'w')")
    workload, replicas = {"function": (one_step, 1), "script": (Script(script), None)}[kind]
    options = {"on": Local(gpus=1), "max_restarts": 0, "max_reallocations": 0}
    run = otptorch(TrainingJob("job", workload, replicas=replicas, **options))
    assert "gpus=0" in run.wait(1)
    assert not run.events("step_committed") and not (run.folder / "trained").exists()


@pytest.mark.long
def test_a_lone_rank_saves_although_its_default_group_has_no_cpu_backend(otptorch):
    def train(replica):
        import torch.distributed as dist

        # Like NCCL, this backend serves no CPU tensors.
        dist.Backend.register_backend("gpu_only", dist.ProcessGroupGloo, devices=["cuda"])
        dist.init_process_group("cuda:gpu_only")
        one_step(replica)

    run = otptorch(TrainingJob("job", train, checkpoints=Checkpoints(otptorch.folder / "saves")))
    run.wait()
    assert [each.step for each in run.events("checkpoint_saved")] == [1]

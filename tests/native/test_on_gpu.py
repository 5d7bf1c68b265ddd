"""What only a real GPU can show. One is enough: replicas share it, each under its own NCCL_HOSTID.

`make gpu-kit` runs several of these at once, so none may count on having the GPU to itself.
"""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import otptorch as otp
from otptorch.journal.causes import Hung
from otptorch.native import gpu
from otptorch.native.gpu.check import Demands, check_gpus
from otptorch.native.gpu.errors import Aborted, GpuError, GpuOutOfMemory, TimedOut
from otptorch.training import Checkpoints, DiLoCo, Timeouts, TrainingJob
from tests.support import PATIENCE
from tests.training import probes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(gpu.platform() is None, reason="this host has no GPU that its torch can use"),
]

CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
A_MINUTE_OF_CYCLES = 60 * 2 * 10**9
NOT_SUPPORTED = 801  # The same code on both platforms.


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.zeros(1, device="cuda:0")
    return gpu.driver().device(0).open()


def argv(code, *words):
    return [sys.executable, "-c", f"import sys; from otptorch.native import gpu\n{code}", *map(str, words)]


def python(code, *words):
    return subprocess.run(argv(code, *words), capture_output=True, text=True, timeout=300)


def test_the_check_passes_and_sees_torchs_device(context):
    [finding] = check_gpus(Demands(devices=1))
    assert (finding.problem, finding.name) == ("", torch.cuda.get_device_name(0))
    assert finding.total == torch.cuda.mem_get_info(0)[1]


def test_torch_is_unharmed_by_an_error_of_ours(context):
    with pytest.raises(GpuOutOfMemory):
        context.allocate(1 << 50)
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_another_process_reads_our_memory(context):
    memory = context.allocate(2 << 20)
    memory.write(b"shared")
    context.record().wait(60)
    code = "print(gpu.driver().device(0).open().open_ipc(bytes.fromhex(sys.argv[1])).read(6).decode())"
    result = python(code, memory.ipc_handle().hex())
    assert result.stdout == "shared\n", result.stderr


def cuda_has_dmabuf():
    """Asked first, so that the test does not depend on which error a driver without it gives."""
    answer = ctypes.c_int()
    library = ctypes.CDLL(gpu.driver().path)
    assert library.cuDeviceGetAttribute(ctypes.byref(answer), CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0) == 0
    return bool(answer.value)


def test_memory_is_exported_as_a_dmabuf(context):
    if gpu.platform() == "cuda" and not cuda_has_dmabuf():
        pytest.skip("this GPU or its kernel module has no dmabuf")
    memory = context.allocate(2 << 20)
    try:
        fd, offset = context.export_dmabuf(memory.data_ptr(), memory.nbytes)
    except GpuError as error:
        if error.code != NOT_SUPPORTED:
            raise
        pytest.skip(f"this GPU or its kernel module has no dmabuf: {error}")
    # A dmabuf refuses SEEK_CUR, so a Python file object would take it for unseekable.
    size = os.lseek(fd, 0, os.SEEK_END)
    os.close(fd)
    assert (offset, size) == (0, memory.nbytes)


@pytest.mark.skipif(gpu.platform() == "hip", reason="on ROCm, a device-side assertion aborts the process")
def test_a_device_side_assertion_is_fatal():
    result = python(
        "import torch; context = gpu.driver().device(0).open()\n"
        "torch.zeros(1, device='cuda')[torch.tensor([5], device='cuda')]\n"
        "context.record().wait(60)"
    )
    assert "FatalGpuError" in result.stderr


def test_one_rank_runs_each_operation_on_torchs_own_library(context):
    library = gpu.collectives()
    assert library.version()[:2] == torch.cuda.nccl.version()[:2]
    only = library.connect(library.unique_id(), 0, 1, 120)
    source = torch.arange(4, device="cuda", dtype=torch.bfloat16)
    outputs = [source.clone(), source.clone(), *(torch.zeros_like(source) for _ in range(3))]
    only.all_reduce(outputs[0])
    only.broadcast(outputs[1], 0)
    only.all_gather(outputs[2], source)
    only.reduce_scatter(outputs[3], source)
    with only.group():
        only.send(source, 0)
        only.receive(outputs[4], 0)
    context.record().wait(60)
    only.abort()
    assert [each.tolist() for each in outputs] == [source.tolist()] * 5


def test_a_peer_that_never_comes_is_timed_out_and_aborted(context):
    library = gpu.collectives()
    lonely = library.connect(library.unique_id(), 0, 2, 2)
    with pytest.raises(TimedOut):
        lonely.wait()
    lonely.abort()
    with pytest.raises(Aborted):
        lonely.poll()


SHRINKS = """
import os, torch
library, rank = gpu.collectives(), int(sys.argv[2])
context, number = gpu.driver().device(0).open(), torch.tensor([10.0**rank], device="cuda")
everyone = library.connect(bytes.fromhex(sys.argv[1]), rank, 3, 120)
everyone.all_reduce(number)
context.record().wait(120)
print(number.item(), flush=True)
if rank == 1:
    sys.stdin.read()
    os._exit(0)
rest = everyone.shrink([1])
rest.all_reduce(number)
context.record().wait(120)
rest.poll()
print(number.item(), rest.rank)
rest.abort()
"""


def test_two_ranks_go_on_without_a_third_that_no_longer_answers(context):
    library = gpu.collectives()
    if not library.can_shrink:
        pytest.skip("this library cannot shrink")
    unique_id = library.unique_id().hex()
    with ExitStack() as stack:
        ranks = []
        for rank in range(3):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = os.environ | {"NCCL_HOSTID": f"host-{rank}"}
            ranks.append(
                stack.enter_context(subprocess.Popen(argv(SHRINKS, unique_id, rank), env=env, **pipes))
            )
            stack.callback(ranks[-1].kill)
        outputs = [ranks[rank].communicate(timeout=PATIENCE)[0].splitlines() for rank in (0, 2)]
    assert [lines[-1] for lines in outputs] == ["222.0 0", "222.0 1"]


class Doubler(otp.Actor):
    @otp.endpoint
    def double(self, tensor):
        doubled = tensor.cuda() * 2
        torch.distributed.all_reduce(doubled)
        return doubled


async def test_an_actor_of_a_distributed_mesh_takes_and_returns_gpu_tensors(no_leftovers):
    mesh = otp.Mesh("doublers", Doubler, shape={"gpus": 1}, distributed="cuda")
    async with otp.open_tree(otp.Supervisor("root", [mesh])) as tree:
        doubled = await tree["root/doublers"].double.call_one(torch.arange(3.0, device="cuda"))
    assert doubled.tolist() == [0, 2, 4]


def train(replica, steps=10**9, has_default_group=False):
    """The weight is large enough to be healed in place, and the bias is small enough to come as a copy."""
    probes.watch_state(probes.describe)
    assert replica.device.type == "cuda"
    if has_default_group:
        torch.distributed.init_process_group("nccl")
    model = torch.nn.Linear(2048, 1024).to(replica.device)
    if replica.size > 1:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cuda", (replica.size,)))
    optimizer = torch.optim.AdamW(model.parameters())
    replica.manage(model, optimizer)
    for _ in replica.steps(steps):
        optimizer.zero_grad()
        if replica.attempt == 1 and Path(f"stuck-{replica.index}-{replica.rank}").exists():
            torch.cuda._sleep(A_MINUTE_OF_CYCLES)  # The host runs on, into its next collective.
        loss = model(torch.randn(4, 2048, device=replica.device)).square().mean()
        loss.backward()
        replica.step(loss)


def kill_and_wait_for_the_heal(run, replicas, steps_after):
    """Kills replica 1, and stops the job once that has trained again. No other replica may restart."""
    for replica in range(replicas):
        run.wait_for("step_committed", replica=replica, where=lambda event: event.step >= 5)
    os.kill(run.pid(1), signal.SIGKILL)
    heal = run.wait_for("heal_finished", replica=1, after=run.wait_for("incident"))
    run.wait_for("step_committed", replica=1, where=lambda event: event.step >= heal.step + steps_after)
    assert run.command("stop").returncode == 0
    assert [incident.culprit.replica for incident in run.events("incident")] == [1]
    return heal


@pytest.mark.parametrize("collectives", ["torchft", "native"])
def test_a_replica_is_killed_and_heals(otptorch, collectives):
    """With three, the survivors must abort a communicator and form another between themselves."""
    run = otptorch(TrainingJob("job", train, replicas=3, collectives=collectives))
    heal = kill_and_wait_for_the_heal(run, replicas=3, steps_after=5)
    assert [bool(each.free) for each in run.events("gpu_checked", replica=1)] == [True, True]
    assert probes.assert_synced_is_bit_equal(run.folder, inner=True)[heal.step + 2] == 3


def test_a_replica_with_fsdp_on_nccl_is_killed_and_heals(otptorch):
    """Each rank is a host of its own, since NCCL refuses two ranks of one host on one GPU."""
    run = otptorch(
        TrainingJob("job", partial(train, has_default_group=True), replicas=2, hosts_per_replica=2)
    )
    heal = kill_and_wait_for_the_heal(run, replicas=2, steps_after=5)
    assert probes.assert_synced_is_bit_equal(run.folder, inner=True)[heal.step + 2] == 2


@pytest.mark.parametrize(("collectives", "hosts"), [("torchft", 1), ("native", 1), ("torchft", 2)])
def test_a_gpu_that_hangs_is_blamed_and_not_those_that_wait_for_it(otptorch, collectives, hosts):
    workload = partial(train, has_default_group=hosts > 1)
    shape = {"replicas": 2, "hosts_per_replica": hosts}
    run = otptorch(TrainingJob("job", workload, collectives=collectives, timeouts=Timeouts(hang=8), **shape))
    run.wait_for("step_committed", replica=1, step=5)
    (run.folder / f"stuck-1-{hosts - 1}").touch()
    run.wait_for("step_committed", replica=1, attempt=2)
    assert run.command("stop").returncode == 0
    [incident] = run.events("incident")
    assert (incident.culprit.replica, incident.culprit.rank, type(incident.cause)) == (1, hosts - 1, Hung)


def test_a_replica_heals_under_diloco(otptorch):
    run = otptorch(TrainingJob("job", train, replicas=2, sync=DiLoCo(every=20)))
    heal = kill_and_wait_for_the_heal(run, replicas=2, steps_after=60)
    participants = probes.assert_synced_is_bit_equal(run.folder, inner=False)
    assert 2 in [count for step, count in participants.items() if step > heal.step]


def test_a_lone_rank_whose_default_group_is_nccl_saves_and_resumes(otptorch):
    checkpoints = Checkpoints(otptorch.folder / "checkpoints", every=2)
    for steps in (3, 5):
        workload = partial(train, steps=steps, has_default_group=True)
        run = otptorch(TrainingJob("job", workload, checkpoints=checkpoints))
        run.wait()
    assert not run.events("incident")
    assert [each.step for each in run.events("checkpoint_restored")] == [3]
    assert [each.step for each in run.events("checkpoint_saved")] == [2, 3, 4, 5]


@pytest.mark.timeout(600)
def test_the_demo_trains_through_its_fault(otptorch):
    pytest.importorskip("torchtitan")
    run = otptorch("demo", "--replicas", 2, "--steps", 90, "--sync-every", 5, "--hang-timeout", 120)
    assert run.process.wait(540) == 0, run.console
    losses = [each.loss for each in run.events("step_committed") if each.loss]
    assert run.events("fault_injected") and run.events("gpu_checked") and losses[-1] < losses[0]

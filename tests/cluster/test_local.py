"""Which of this machine's GPUs `Local` may hand out. Folders stand in for /dev and /sys."""

import errno
from pathlib import Path

import pytest

import otptorch as otp
from otptorch.cluster import Local, local
from tests.support import until


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "dev/dri").mkdir(parents=True)
    monkeypatch.setattr(local, "_DEVICES", tmp_path / "dev")
    monkeypatch.setattr(local, "_AMD_TOPOLOGY", tmp_path / "nodes")


def test_only_the_granted_amd_gpus_are_counted(tmp_path, monkeypatch):
    for number, name in enumerate(["cpu", "granted", "denied", "not-in-the-container", "granted-too"]):
        (tmp_path / "nodes" / name).mkdir(parents=True)
        (tmp_path / "nodes" / name / "gpu_id").write_text(f"{number}\n")
        (tmp_path / "nodes" / name / "properties").write_text(f"simd_count 4\ndrm_render_minor {number}\n")
        if name != "not-in-the-container":
            (tmp_path / f"dev/dri/renderD{number}").touch()
    read_text = Path.read_text

    def read_as_the_kernel_lets(path):
        if path.parent.name == "denied":
            raise OSError(errno.EPERM, "Operation not permitted")
        return read_text(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_as_the_kernel_lets)
        assert local.visible_gpus() == ("HIP_VISIBLE_DEVICES", ["0", "1"])


def test_only_the_granted_nvidia_gpus_are_counted(tmp_path, monkeypatch):
    for name in ("nvidiactl", "nvidia0", "nvidia1", "nvidia2"):
        (tmp_path / "dev" / name).touch()
    monkeypatch.setattr(local.os, "access", lambda path, mode: Path(path).name != "nvidia0")
    assert local.visible_gpus() == ("CUDA_VISIBLE_DEVICES", ["0", "1"])


def test_in_a_slurm_job_amd_gpus_are_not_filtered_twice(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "2,3")
    assert local.visible_gpus() == ("CUDA_VISIBLE_DEVICES", ["2", "3"])
    (tmp_path / "dev/kfd").touch()
    assert local.visible_gpus() == ("HIP_VISIBLE_DEVICES", ["0", "1"])


async def test_a_host_that_asks_for_no_gpu_sees_none(tmp_path, monkeypatch, no_leftovers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    show = 'echo "$CUDA_VISIBLE_DEVICES" >"$0.part"; mv "$0.part" "$0.seen"; sleep 600'
    allocators = {"none": Local(gpus=0), "one": Local(gpus=1), "unsaid": Local()}
    holders = [
        otp.Supervisor(name, [otp.Command("show", ["sh", "-c", show, name], cwd=tmp_path)], on=on)
        for name, on in allocators.items()
    ]
    async with otp.open_tree(otp.Supervisor("root", holders)):
        await until(lambda: len(list(tmp_path.glob("*.seen"))) == 3)
    seen = {path.stem: path.read_text().strip() for path in tmp_path.glob("*.seen")}
    assert seen == {"none": "-1", "one": "0", "unsaid": "0,1"}

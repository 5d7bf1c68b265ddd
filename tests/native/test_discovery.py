"""Choosing the platform and its libraries, and what `otptorch doctor` says of them."""

import re
import subprocess
import sys

import pytest

from otptorch.native import gpu
from otptorch.native.gpu import discovery
from otptorch.native.gpu.errors import Unavailable
from tests.native.support import STAND_IN_GPU
from tests.support import OTPTORCH


@pytest.mark.parametrize(
    ("devices", "torch", "variable", "expected"),
    [
        ([], "cuda", "", None),
        (["cuda"], "cuda", "", "cuda"),
        (["cuda", "hip"], "hip", "", "hip"),
        (["hip"], "cpu", "", None),
        (["hip"], "cuda", "", None),
        (["cuda"], "cuda", "none", None),
        ([], "cpu", "hip", "hip"),
    ],
)
def test_the_platform_is_the_one_that_host_and_torch_share(
    monkeypatch, tmp_path, devices, torch, variable, expected
):
    (tmp_path / "lib").mkdir()
    (tmp_path / f"lib/libtorch_{torch}.so").touch()
    monkeypatch.setattr(discovery, "_torch_folder", lambda: tmp_path)
    monkeypatch.setattr(discovery, "has_device_file", devices.__contains__)
    monkeypatch.setenv("OTPTORCH_GPU", variable)
    assert gpu.platform() == expected


def test_torchs_own_copy_comes_before_the_systems(monkeypatch, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (bundled := tmp_path / "torch/lib/librccl.so").touch()
    monkeypatch.setattr(discovery, "_torch_folder", lambda: tmp_path / "torch")
    monkeypatch.setattr(discovery, "_loaded", lambda name: None)
    assert discovery.candidates("hip", "collectives")[:2] == [str(bundled), "librccl.so.1"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("OTPTORCH_GPU", "rocm", "Use cuda, hip or none"),
        ("OTPTORCH_GPU", "none", "otptorch doctor"),
        ("OTPTORCH_DRIVER_LIBRARY", "/no/such.so", "Cannot load CUDA .*/no/such.so.*Install NVIDIA's driver"),
        ("OTPTORCH_DRIVER_LIBRARY", "libm.so.6", "libm.so.6: it has no cuInit"),
    ],
)
def test_what_cannot_be_loaded_is_explained(stand_in, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Unavailable, match=message):
        gpu.driver()


def test_importing_loads_neither_torch_nor_a_gpu_library(stand_in):
    code = "import otptorch.cli, otptorch.native.gpu; print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "libc" in maps and not re.findall(r"libtorch|libstand_in|_driver\.|_collectives\.", maps)


def doctor():
    result = subprocess.run([OTPTORCH, "doctor"], capture_output=True, text=True, timeout=120)
    assert result.stderr == ""
    return result.returncode, {re.split(" {2,}", line)[1]: line for line in result.stdout.splitlines()}


@pytest.mark.long
def test_doctor_reports_each_part(stand_in):
    status, lines = doctor()
    assert status == 0
    assert {"HIP", "RCCL", "verbs", "host name", "shared memory", "open files", "locked memory"} < set(lines)
    assert "torch 2." in lines["packages"] and "13.0" in lines["CUDA"] and "2.27.3" in lines["NCCL"]
    assert lines["GPU"].startswith("ok") and STAND_IN_GPU in lines["GPU"]


@pytest.mark.thorough
def test_doctor_outlives_a_driver_that_crashes(stand_in):
    stand_in.turn_on("crash")
    status, lines = doctor()
    assert status == 1 and lines["CUDA"].startswith("problem") and lines["NCCL"].startswith("ok")

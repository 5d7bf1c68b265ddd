import os
from types import SimpleNamespace

import pytest

from otptorch.native import nccl_settings, rdma
from otptorch.native.gpu import discovery
from tests.rdma.support import HAS_DEVICE


@pytest.fixture(autouse=True)
def known_settings(monkeypatch):
    """Without OTPTORCH_TEST_RDMA the tests expect TCP, whatever NICs this host has."""
    if not HAS_DEVICE:
        monkeypatch.setenv("OTPTORCH_RDMA", "off")
    # A lost peer is then reported in 4 s. Soft-RoCE takes the default of 7 retries to mean for ever.
    monkeypatch.setenv("NCCL_IB_TIMEOUT", "17")
    monkeypatch.setenv("NCCL_IB_RETRY_CNT", "6")


@pytest.fixture
def host(known_settings, tmp_path, monkeypatch):
    """Gives a function that plugs a device into a made-up sysfs, at a PCI path."""
    for name in list(os.environ):
        if name.startswith(("OTPTORCH_RDMA", "NCCL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(nccl_settings.pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(tmp_path)))
    monkeypatch.setattr(nccl_settings, "SITE_FOLDER", tmp_path)
    monkeypatch.setattr(discovery, "torch_platform", lambda: "cuda")
    monkeypatch.setattr(rdma, "SYSFS", tmp_path)
    monkeypatch.setattr(rdma, "_survey", lambda: (found, []))
    found = []

    def plug(path, node=0, nic=None):
        (folder := tmp_path / "devices" / path).mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
        link = tmp_path / (
            f"class/infiniband/{nic.device}/device" if nic else f"bus/pci/devices/{folder.name}"
        )
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)
        found.extend([nic] if nic else [])

    return plug

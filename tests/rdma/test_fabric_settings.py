"""NCCL's settings as RDMA reads them, and the rules for a NIC's access to a GPU, on made-up hosts."""

import gzip
import os
from types import SimpleNamespace

import pytest

from otptorch.native import gpu_direct, nccl_settings, rdma, rdma_settings
from otptorch.native.gpu import discovery
from otptorch.native.rdma_errors import refusal
from otptorch.native.rdma_settings import PathSettings
from otptorch.net import memory
from tests.rdma.support import port

GPU = "0000:0a:00.0"


def test_the_environment_outranks_the_users_file_and_that_the_sites(host, tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("NCCL_IB_TC=1\n#NCCL_IB_SL=9\nNCCL_IB_SL=1\nNCCL_IB_PKEY=1\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=2\r\nNCCL_IB_SL=2\nNCCL_IB_SL=3")
    monkeypatch.setenv("NCCL_IB_TC", "0x6a")
    assert rdma_settings.path_settings() == PathSettings(106, 2, 1, 20, 7)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "missing"))
    monkeypatch.setenv("OTPTORCH_RDMA_TRAFFIC_CLASS", "0")
    assert rdma_settings.path_settings() == PathSettings(0, 1, 1, 20, 7)
    (tmp_path / "rccl.conf").write_text("NCCL_IB_SL=5")
    monkeypatch.setattr(discovery, "torch_platform", lambda: "hip")
    assert nccl_settings.lookup("NCCL_IB_SL") == "5"


def test_by_default_a_nic_retries_as_long_as_for_nccl(host):
    assert 30 < rdma_settings.path_settings().retry_seconds < 35


@pytest.mark.parametrize("text", ["16", "-2", "fast", "08", "1.5"])
def test_a_malformed_setting_is_named(host, monkeypatch, text):
    host("a", nic=port("a"))
    monkeypatch.setenv("NCCL_IB_SL", text)
    with pytest.raises(rdma.RdmaUnavailable, match=r"NCCL_IB_SL is .* from 0 to 15"):
        rdma.describe()


@pytest.mark.parametrize(
    ("hca", "chosen"),
    [
        ("", "mlx5_1:1 mlx5_1:2 mlx5_10:1 bnxt_0:1"),
        ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,bnxt_0", "mlx5_1:2 bnxt_0:1"),
        ("=mlx5_1::0:1", "mlx5_1:1 mlx5_1:2"),
        ("^mlx5", "bnxt_0:1"),
        ("^=mlx5_1:1", "mlx5_1:2 mlx5_10:1 bnxt_0:1"),
    ],
)
def test_ports_are_those_that_nccl_would_use(host, monkeypatch, hca, chosen):
    monkeypatch.setenv("NCCL_IB_HCA", hca)
    ports = [port("mlx5_1"), port("mlx5_1", number=2), port("mlx5_10"), port("bnxt_0")]
    assert [str(each) for each in ports if not each.problem] == chosen.split()
    monkeypatch.setenv("OTPTORCH_RDMA", "mlx5_10")
    assert [str(each) for each in ports if not each.problem] == ["mlx5_10:1"]


def test_nccls_gid_index_is_for_roce_only(host, monkeypatch):
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    assert "NCCL_IB_GID_INDEX" in port("a").problem
    assert port("a", link="InfiniBand").gid.index == 0
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "-1")
    assert port("a").gid.index == 0


def test_a_site_that_keeps_nccl_off_the_fabric_keeps_us_off_it(host, tmp_path, monkeypatch):
    (tmp_path / "class/infiniband_verbs/uverbs0").mkdir(parents=True)
    assert rdma.is_wanted()
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert not rdma.is_wanted()
    monkeypatch.setenv("OTPTORCH_RDMA", "mlx5_0")
    assert rdma.is_wanted()


@pytest.fixture
def gpu_host(host):
    """A GPU, and a NIC at each distance from it."""
    host(f"pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/{GPU}")
    host("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:03:00.0", 0, port("switch"))
    host("pci0000:00/0000:00:02.0/0000:05:00.0", 0, port("root"))
    host("pci0000:80/0000:80:01.0/0000:81:00.0", 1, port("socket"))


@pytest.mark.parametrize(
    ("level", "direct"),
    [
        ("", "switch"),
        ("LOC", ""),
        ("PHB", "switch root"),
        ("3", "switch root"),
        ("SYS", "switch root socket"),
    ],
)
def test_a_nic_reaches_a_gpu_only_through_a_switch_unless_told(gpu_host, monkeypatch, level, direct):
    monkeypatch.setenv("NCCL_NET_GDR_LEVEL", level)
    for nic in ("switch", "root", "socket"):
        if nic in direct:
            assert gpu_direct.registrations("cuda", GPU, nic) == ["dmabuf", "peermem"]
        else:
            with pytest.raises(rdma.RdmaUnavailable, match="NCCL_NET_GDR_LEVEL"):
                gpu_direct.registrations("cuda", GPU, nic)


@pytest.mark.parametrize(
    ("enable", "config", "ways"),
    [
        ("", b"CONFIG_DMABUF_MOVE_NOTIFY=y\nCONFIG_PCI_P2PDMA=y\n", ["peermem"]),
        ("1", b"CONFIG_DMABUF_MOVE_NOTIFY=y\nCONFIG_PCI_P2PDMA=y\n", ["peermem", "dmabuf"]),
        ("1", b"# CONFIG_DMABUF_MOVE_NOTIFY is not set\nCONFIG_PCI_P2PDMA=y\n", ["peermem"]),
        ("1", None, ["peermem"]),
    ],
)
def test_amd_uses_a_dmabuf_only_where_rccl_would(gpu_host, tmp_path, monkeypatch, enable, config, ways):
    monkeypatch.setenv("NCCL_DMABUF_ENABLE", enable)
    monkeypatch.setattr(gpu_direct, "KERNEL_CONFIGS", (tmp_path / "missing", tmp_path / "config.gz"))
    if config:
        (tmp_path / "config.gz").write_bytes(gzip.compress(config))
    assert gpu_direct.registrations("hip", GPU, "switch") == ways


@pytest.mark.parametrize(
    ("platform", "nic", "tried"),
    [("cuda", "switch", ["dmabuf", "peermem"]), ("hip", "switch", ["peermem"]), ("cuda", "root", [])],
)
def test_gpu_memory_is_registered_by_those_rules(gpu_host, monkeypatch, platform, nic, tried):
    """The tensor, the driver and the NIC are stand-ins, and the NIC refuses everything."""
    calls = []

    def register_gpu(*args, dmabuf=None, **options):
        calls.append("peermem" if dmabuf is None else "dmabuf")
        raise refusal("the stand-in", 14)

    context = SimpleNamespace(
        device=SimpleNamespace(pci_id=GPU), export_dmabuf=lambda *_: (os.open(os.devnull, os.O_RDONLY), 0)
    )
    monkeypatch.setenv("OTPTORCH_GPU", platform)
    monkeypatch.setattr(memory, "_context", lambda index: context)
    monkeypatch.setattr(memory, "_registrations", memory._registrations.__wrapped__)
    flat = type("Flat", (bytes,), {"is_cuda": True, "device": SimpleNamespace(index=0), "data_ptr": int})(8)
    with pytest.raises(rdma.RdmaUnavailable):
        memory.GpuMemory(flat).register(
            SimpleNamespace(name=nic, register_gpu=register_gpu), remote_read=True
        )
    assert calls == tried

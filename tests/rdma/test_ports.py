"""Choosing a port, on made-up hosts, and what is said when there is none."""

import subprocess
import sys
from importlib.util import find_spec
from ipaddress import IPv6Address

import pytest

from otptorch.native import rdma
from otptorch.native.rdma import Gid
from tests.rdma.support import port


def test_the_nearest_port_shares_a_switch_or_else_a_numa_node(host, monkeypatch):
    host("pci0000:80/0000:80:01.0/0000:81:00.0", 1, port("other_node"))
    host("pci0000:00/0000:00:02.0/0000:05:00.0", 0, port("same_root"))
    host("pci0000:00/0000:00:01.0/0000:01:00.0/0000:03:00.0", 0, port("same_switch"))
    host("pci0000:00/0000:00:01.0/0000:01:00.0/0000:04:00.0", 0, port("unplugged", state="down"))
    host("pci0000:00/0000:00:01.0/0000:01:00.0/0000:0a:00.0", 0)
    host("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 1)
    for spelling in ("0000:0a:00.0", "00000000:0A:00.0"):
        assert {rdma.nearest(spelling, turn=turn).device for turn in range(4)} == {"same_switch"}
    assert rdma.nearest("0000:c1:00.0", turn=1).device == "other_node"
    for unknown in (None, "0000:ff:00.0"):
        assert len({rdma.nearest(unknown, turn=turn) for turn in range(3)}) == 3
    monkeypatch.setenv("OTPTORCH_RDMA", "other_node,same_root:1")
    assert rdma.nearest("0000:0a:00.0").device == "same_root"


def test_the_gid_is_routable_roce_v2_unless_one_is_named(host, monkeypatch):
    addresses = ["fe80::1", "::ffff:169.254.0.1", "2001:db8::1", "::ffff:192.0.2.1"]
    gids = [Gid(2 * n + v - 1, IPv6Address(each), v) for n, each in enumerate(addresses) for v in (1, 2)]
    assert [port("a", gids=gids[:count]).gid.index for count in (1, 2, 6, 8)] == [0, 1, 5, 7]
    monkeypatch.setenv("OTPTORCH_RDMA_GID_INDEX", "2")
    assert port("a", gids=gids).gid.index == 2


def test_each_unusable_port_is_explained(host):
    with pytest.raises(rdma.RdmaUnavailable, match="no RDMA device"):
        rdma.describe()
    for nic in (port("a", state="down"), port("b", gids=()), port("c", link="other")):
        host(nic.device, nic=nic)
    with pytest.raises(rdma.RdmaUnavailable, match=r"a:1 is down.* b:1 has no usable GID.* c:1 is neither"):
        rdma.describe()
    host("d", nic=port("d"))
    assert "d:1 is active: RoCE, MTU 1024, GID 0 (fe80::1)" in rdma.describe()


@pytest.mark.parametrize(
    ("error", "cure"), [(ModuleNotFoundError, "install libibverbs-dev"), (ImportError, "Install libibverbs1")]
)
def test_a_missing_module_or_library_is_explained(monkeypatch, error, cure):
    def fail(name):
        raise error(name)

    monkeypatch.delenv("OTPTORCH_RDMA", raising=False)
    monkeypatch.setattr(rdma, "import_module", fail)
    with pytest.raises(rdma.RdmaUnavailable, match=cure):
        rdma.describe()


def test_a_host_without_a_device_loads_neither_verbs_nor_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("OTPTORCH_RDMA", raising=False)
    program = f"""
import pathlib, sys, otptorch, otptorch.net.bulk
otptorch.native.rdma.SYSFS = pathlib.Path({str(tmp_path)!r})
assert otptorch.RdmaBuffer(b"data").blocking().read_into(bytearray(4)) == "tcp"
assert not {{"torch", "otptorch.native.verbs"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(not find_spec("otptorch.native.verbs"), reason="verbs was not built: it needs verbs.h")
def test_the_stub_matches_the_compiled_module(tmp_path):
    (tmp_path / "verbs.pyi").symlink_to(rdma.__file__.replace("rdma.py", "verbs.pyi"))
    # Alone in a folder, so that mypy need not read the whole package and torch.
    program = """
import sys, mypy.stubtest, otptorch.native.verbs
sys.modules["verbs"], sys.argv[1:] = otptorch.native.verbs, ["verbs"]
sys.exit(mypy.stubtest.main())
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

"""Which interface a process's NCCL and Gloo are told to use."""

import os
from types import SimpleNamespace

import pytest

import otptorch as otp
from otptorch.cluster import Local
from otptorch.native import nccl_settings
from otptorch.native.gpu import discovery
from otptorch.runtime import interfaces
from tests.cluster.standin import StandIn
from tests.support import until

SHOW = 'echo "${NCCL_SOCKET_IFNAME-unset} $GLOO_SOCKET_IFNAME" >"$0.part"; mv "$0.part" "$0.seen"; sleep 600'


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_CONF_FILE"):
        monkeypatch.setenv(name, "")  # So that whatever a test sets is undone.
        monkeypatch.delenv(name)


async def test_the_sites_file_outranks_a_guess_but_not_a_choice(tmp_path, monkeypatch, no_leftovers):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    site = {"NCCL_CONF_FILE": str(tmp_path / "site.conf")}

    def show(name, env):
        return otp.Command(name, ["sh", "-c", SHOW, name], env=env, cwd=tmp_path)

    on_a_guess = [show("site", site), show("variable", {"NCCL_SOCKET_IFNAME": "eth9"})]
    holders = [
        otp.Supervisor("a", on_a_guess, on=StandIn()),
        otp.Supervisor("b", [show("chosen", site)], on=StandIn(interface="lo")),
        otp.Supervisor("c", [show("local", site)], on=Local()),
    ]
    async with otp.open_tree(otp.Supervisor("root", holders)):
        await until(lambda: len(list(tmp_path.glob("*.seen"))) == 4)
    seen = {path.stem: path.read_text().strip() for path in tmp_path.glob("*.seen")}
    assert seen == {"site": "unset lo", "variable": "eth9 lo", "chosen": "=lo lo", "local": "=lo lo"}


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("etc/nccl.conf", "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=^docker", None),
        ("etc/rccl.conf", "NCCL_SOCKET_IFNAME==eth1\n", None),
        ("home/.nccl.conf", "NCCL_SOCKET_IFNAME=ib\n", None),
        ("home/.rccl.conf", "NCCL_SOCKET_IFNAME=ib\n", None),
        ("etc/nccl.conf", "#NCCL_SOCKET_IFNAME=ib\nNCCL_IB_TC=104\n", "=eth0"),
    ],
)
def test_the_guess_applies_only_where_no_file_names_an_interface(tmp_path, monkeypatch, file, text, expected):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(text)
    monkeypatch.setattr(nccl_settings, "SITE_FOLDER", tmp_path / "etc")
    monkeypatch.setattr(nccl_settings.pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=tmp_path / "home"))
    monkeypatch.setattr(discovery, "torch_platform", lambda: "hip" if "rccl" in file else "cuda")
    for name, value in interfaces.variables("eth0", is_guess=True).items():
        monkeypatch.setenv(name, value)
    interfaces.apply_guess()
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected

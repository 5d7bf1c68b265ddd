"""Which TorchTitan goes with which torch, with stand-ins for the packages' metadata."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from otptorch import SpecError
from otptorch.cli import doctor
from otptorch.training import Titan
from otptorch.training.compat import titan_releases
from tests.support import ROOT


def pretend_installed(folder, **versions):
    for name, version in versions.items():
        info = folder / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.parametrize(
    ("titan", "torch", "extras"),
    [
        ("0.4.0", "2.13.0+cpu", ["titan"]),
        ("0.3.0", "2.16.0", ["titan04"]),
        ("0.3.0", "2.11.0", ["titan", "titan04"]),
        ("0.2.2", "2.14.1", ["titan"]),
    ],
)
def test_a_pair_that_cannot_work_is_refused_with_one_that_keeps_the_torch(
    tmp_path, monkeypatch, titan, torch, extras
):
    pretend_installed(tmp_path, torchtitan=titan, torch=torch)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SpecError) as refusal:
        Titan(dict)
    assert [extra for extra in ("titan", "titan04") if f'".[{extra}]"' in str(refusal.value)] == extras
    line = doctor._titan()
    assert line.status == "warning" and str(refusal.value) in line.text


def test_a_vendors_build_of_torch_counts_as_its_release_and_is_not_imported(tmp_path):
    pretend_installed(tmp_path, torchtitan="0.3.0", torch="2.14.0a0+git1234.nv26.10")
    code = "import sys; from otptorch.training import Titan; Titan('a:b'); print('torch' in sys.modules)"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "False\n"


def test_a_config_of_the_other_release_is_refused_with_its_name_in_this_one():
    ours = titan_releases.installed()
    (other,) = (each for each in titan_releases.RELEASES if each != ours)
    Titan(f"{ours.llama_configs}:llama3_8b")
    with pytest.raises(SpecError, match=f"such as '{ours.llama_configs}:llama3_8b'"):
        Titan(f"{other.llama_configs}:llama3_8b")


@pytest.mark.parametrize("release", titan_releases.RELEASES, ids=lambda release: release.extra)
def test_each_extra_installs_only_pairs_that_are_accepted(release):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = {each.name: each.specifier for each in map(Requirement, extras[release.extra])}
    assert release.version in wanted["torchtitan"]
    assert tuple(wanted["torch"].filter(f"2.{minor}" for minor in range(30))) == release.torch

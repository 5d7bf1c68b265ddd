"""Meshes on other hosts: real agents in network namespaces, under the stand-in scheduler."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.actors.network import OWN_NETWORK
from tests.support import ROOT, needs_namespaces

long = pytest.mark.long


@pytest.mark.parametrize(
    "scenario", ["calls", pytest.param("cuts", marks=long), pytest.param("distributed", marks=long)]
)
@pytest.mark.sampled
def test_actors_across_hosts(scenario, tmp_path):
    needs_namespaces()
    if not shutil.which("ip"):
        pytest.skip("needs iproute2, to join network namespaces")
    # The shell stays as the first process, which has to reap orphans.
    python = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "tests.actors.across_hosts"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([*OWN_NETWORK, *python, scenario, tmp_path], cwd=tmp_path, env=env).returncode == 0

"""How a replica of several hosts starts."""

import pytest

from otptorch.training import Script, TrainingJob
from tests.cluster.standin import StandIn
from tests.support import ROOT

MEET = """
import os, pathlib
from tests.support import wait_for

pathlib.Path(__file__).with_name("importing-" + os.environ["OTPTORCH_HOST"]).touch()
wait_for(lambda: len(list(pathlib.Path(__file__).parent.glob("importing-*"))) == 2)
"""


@pytest.mark.thorough
def test_its_hosts_import_at_the_same_time(otptorch, tmp_path):
    (tmp_path / "meet.py").write_text(MEET)
    (script := tmp_path / "train.py").write_text("print('trained')")
    job = TrainingJob(
        "job",
        Script(script),
        replicas=None,
        hosts_per_replica=2,
        preload=["meet"],
        max_restarts=0,
        on=StandIn(),
    )
    otptorch(job, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"}).wait()
    assert len(list(tmp_path.glob("importing-*"))) == 2

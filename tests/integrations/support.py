"""Running one script as a job and under plain Python, and comparing what they leave."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support import PATIENCE, ROOT

SCRIPTS = Path(__file__).with_name("scripts")
# Nothing may look for the network, and a run must not depend on the number of cores.
ENV = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "OMP_NUM_THREADS": "1",
}


def launch(otptorch, script, *flags, replicas=2, **options):
    """Each replica's ranks get batches of 4."""
    words = ["--replicas", replicas, *flags, SCRIPTS / script, json.dumps({"batch": 4} | options)]
    return otptorch("launch", *words, env=ENV)


def run_plainly(folder, script, *, ranks=1, **options):
    """In a new folder, which it returns. Its batch is by default that of two replicas."""
    folder = folder / "plain"
    folder.mkdir(exist_ok=True)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    words = [*(torchrun if ranks > 1 else []), SCRIPTS / script, json.dumps({"batch": 8} | options)]
    env = os.environ | ENV | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return folder


def notes(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def weights(folder, replica=0):
    return torch.load(folder / f"weights-{replica}.pt")


def assert_replicas_are_equal(run, replicas=2):
    for replica in range(1, replicas):
        torch.testing.assert_close(weights(run.folder, replica), weights(run.folder), rtol=0, atol=0)


def assert_same_model(run, plain, tolerance=2e-5):
    assert_replicas_are_equal(run)
    torch.testing.assert_close(weights(run.folder), weights(plain), rtol=0, atol=tolerance)


def assert_healed(run, *replicas):
    """Those replicas were killed, in that order, and nothing else went wrong. Each then trained again."""
    incidents = run.events("incident")
    assert [(each.culprit.replica, str(each.cause)) for each in incidents] == [
        (replica, "was killed by SIGKILL") for replica in replicas
    ]
    assert all(run.events("heal_finished", replica=each, attempt=2) for each in replicas)
    assert all(run.events("step_committed", replica=each, attempt=2) for each in replicas)


def assert_refused(run, words):
    """At the first try, and before any step."""
    assert words in " ".join(run.wait(1).split())
    assert {each.attempt for each in run.events("incident")} == {1}
    assert not run.events("step_committed")

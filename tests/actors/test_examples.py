import re
import subprocess
import sys

import pytest

from tests.support import PATIENCE, ROOT

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("no_leftovers")]


def run(name, folder):
    argv = [sys.executable, ROOT / "examples" / name]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_counters(tmp_path):
    assert run("counters.py", tmp_path).splitlines() == [
        "totals: {(0, 0): 1, (0, 1): 1, (1, 0): 11, (1, 1): 11}",
        "lost root/counters/2",
        "totals: {(0, 0): 1, (0, 1): 1, (1, 0): 0, (1, 1): 11}",
    ]


@pytest.mark.thorough
def test_sharded_matmul(tmp_path):
    output = run("sharded_matmul.py", tmp_path)
    assert "one shard: (128, 128)" in output and "equals a @ b: True" in output


@pytest.mark.thorough
def test_the_reward_rises_while_rollout_actors_are_killed(tmp_path):
    output = run("reinforcement_learning.py", tmp_path)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    assert output.count("killed") == 6 and rewards[-1] > rewards[0] + 2, output

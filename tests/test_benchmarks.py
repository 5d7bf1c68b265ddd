"""The benchmark's arithmetic, on logs whose answers are known, and short runs of its driver."""

import json
import subprocess
import sys

import pytest

from benchmarks.figures import compared, figure
from benchmarks.recovery import Commit, Kill, diverged, score
from tests.support import ROOT, needs_namespaces


def test_a_kill_is_scored_from_the_log():
    """Steps take 1 s. Replica 1 dies at 2.5 and is back at 7; the other loses 2 s, and 1 s to the heal."""
    survivor = [Commit(time, 0, step, 10, "w") for step, time in enumerate([1, 2, 5, 7, 8, 9, 10])]
    victim = [Commit(1, 1, 0, 11, "w"), Commit(2, 1, 1, 11, "w")]
    replacement = [Commit(time, 1, step, 12, "w") for step, time in enumerate([7, 8, 9, 10], start=3)]
    commits = sorted(survivor + victim + replacement)
    assert score(commits, [Kill(victim[-1], 2.5, 10.5)], pace=1, replicas=2) == {
        "stall_steps": 1.5,
        "heal_steps": 1,
        "rejoin_s": 4.5,
        "kills": 1,
        "rejoined": 1,
        "goodput": 9 / 16,
    }
    assert diverged(commits) == 0 and diverged([*commits, Commit(11, 1, 6, 12, "other")]) == 1


def test_only_a_measured_figure_can_meet_its_target():
    verdicts = [figure("", value, at_most=3).verdict for value in (3, 3.01, None)]
    assert verdicts == ["met", "**missed**", "**not measured**"]
    results = {"otptorch": {}, "peer": {"goodput": 0.99}}
    assert compared("", results, "goodput", at_least=0.9)[1:] == (
        "none",
        "peer 0.99",
        "≥ 0.9",
        "**not measured**",
    )


def bench(folder, *words):
    argv = [sys.executable, "-m", "benchmarks", "--out", folder, "--quick", "--no-peers", *words]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("row", "key"),
    [("supervision", "restart_us"), pytest.param("kill-1s", "step_ms", marks=pytest.mark.long)],
)
@pytest.mark.thorough
def test_a_row_runs_and_is_reported(row, key, tmp_path, no_leftovers):
    needs_namespaces()
    result = bench(tmp_path, row)
    assert result.returncode == 0, [result.stderr, *(log.read_text() for log in tmp_path.glob("logs/*"))]
    assert result.stdout == (tmp_path / "report.md").read_text()
    assert "| met |" in result.stdout or "**missed**" in result.stdout
    assert "not measured" not in result.stdout and "torch 2." in result.stdout
    first = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[0])["figures"]
    assert first["system"] == "otptorch" and first[key] > 0


@pytest.mark.long
def test_simulated_hosts_still_speak_the_controllers_protocol(tmp_path, no_leftovers):
    needs_namespaces()
    result = bench(tmp_path, "many-hosts")
    assert result.returncode == 0, [result.stderr, *(log.read_text() for log in tmp_path.glob("logs/*"))]
    assert json.loads((tmp_path / "results.jsonl").read_text())["figures"]["quorum_ms"] > 0


def test_an_unknown_row_is_refused(tmp_path):
    result = bench(tmp_path, "kill-2s")
    assert result.returncode == 2 and "kill-5s, kill-1s" in result.stderr

import json
from contextlib import nullcontext

import pytest

from otptorch.cli import main
from otptorch.journal.events import CheckpointRestored, FaultInjected, RunStarted
from otptorch.training.demo import corpus, pacing


@pytest.mark.long
def test_the_demo_loses_a_replica_and_keeps_learning(otptorch):
    run = otptorch("demo", "--steps", 80)
    console = run.wait()
    (incident,) = run.events("incident")
    (heal,) = run.events("heal_finished", attempt=2)
    assert incident.cause.signal == "SIGKILL" and heal.replica == incident.culprit.replica
    assert [len(members) for members in run.memberships()][:2] == [4, 3]
    assert len({event.pid for event in run.events("child_started", rank=0)}) == 5
    losses = [event.loss for event in run.events("step_committed") if event.loss]
    assert {event.step for event in run.events("step_committed")} == {20, 40, 60, 80} and losses[-1] < losses[
        0
    ] - 0.5
    for words in (
        "step    20  loss",
        "participants 0, 1, 2, 3",
        "killed by SIGKILL",
        "healed from",
        "finished after",
    ):
        assert words in console
    assert "The report is in" in console and 'id="incident-1"' in (run.run_dir / "report.html").read_text()
    assert "WARNING" not in console
    assert "[titan]" not in console and len(console.splitlines()) < 20
    assert all("[titan]" in log.read_text() for log in run.run_dir.glob("output/*/llama/*/trainers/0.*.log"))


@pytest.mark.thorough
def test_the_demo_shows_its_heal_when_all_its_steps_take_less_time_than_a_restart(otptorch):
    run = otptorch("demo", "--replicas", 2, "--steps", 4, "--sync-every", 1)
    assert "healed from" in run.wait()
    (heal,) = run.events("heal_finished", attempt=2)
    assert run.events("step_committed", replica=heal.replica)[-1].step == 4


START, KILL, RESTORE = RunStarted([]), FaultInjected("kill"), CheckpointRestored(20, 0)


@pytest.mark.parametrize(
    ("events", "has_recovered"),
    [
        ([START, KILL, RESTORE], True),
        ([START, FaultInjected("lighthouse")], True),
        ([START, FaultInjected("throttle")], True),
        ([START, RESTORE, KILL], False),
        ([START, KILL, RESTORE, START], False),
    ],
    ids=["restored", "nobody died", "only slowed", "resumed before the fault", "an earlier run"],
)
def test_the_demo_slows_down_until_this_run_has_got_over_its_fault(events, has_recovered):
    assert pacing.has_recovered(events) == has_recovered


def test_the_demo_pauses_once_in_a_step_however_many_microbatches_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", 0.02)
    pauses = []
    monkeypatch.setattr(pacing, "slow_section", lambda: nullcontext(pauses.append("pause")))
    demo = pacing.Pacing(tmp_path, first_step=2, last_step=4)
    for steps_done in (1, 2, 2, 2, 3, 3, 4):
        demo.before_step(steps_done)
    assert len(pauses) == 2


TEXT = "".join(f"Line {number} of a café's menu.\n" for number in range(400))
LINES = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in TEXT.split("."))


@pytest.mark.parametrize(("name", "text"), [("a.txt", TEXT), ("a.jsonl", LINES)], ids=["text", "jsonl"])
def test_data_as_users_save_it_gives_the_same_documents(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    clean = corpus.documents(tmp_path / name)
    (tmp_path / name).write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert corpus.documents(tmp_path / name) == clean and any("café" in document for document in clean)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"short", "needs at least 2000"),
        ("a.txt", TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "Line 2"),
        ("a.jsonl", b"[" * 100_000, "Line 1"),
        ("missing.txt", None, "No such file"),
    ],
    ids=["short", "utf-16", "no text", "nested", "missing"],
)
def test_wrong_data_is_refused_with_the_cure(tmp_path, capsys, name, data, words):
    if data:
        (tmp_path / name).write_bytes(data)
    assert main(["demo", "--data", str(tmp_path / name), "--run-dir", str(tmp_path / "run")]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()

"""The views of finished runs: choosing, odd files, and users' text."""

import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from otptorch.journal import events, read_events
from otptorch.journal.causes import Raised
from otptorch.journal.output import output_file
from tests.support import ROOT
from tests.views.journals import MadeUp

VIEWS = [["why"], ["why", "1"], ["tree"], ["top"], ["logs"], ["logs", "--json"], ["metrics", "--once"]]
HOSTILE = '<script>alert(1)</script><img src=x> [red]$\\frac$ \x1b]0;title\x07\x1b[2J\x9b\u202e"} 1\nforged'
# What rich or Jinja2 would obey, or fail on, if it took a user's text for its own.
MARKUP = "[red]r[bold]:fire:{{ 7*7 }}{% x"


@pytest.fixture
def folder(tmp_path):
    job = MadeUp(tmp_path / "run")
    job.train(3)
    job.failure(1)
    job.finish()
    return job.folder


def test_logs_filters(folder, view):
    def chosen(*words):
        return [json.loads(line) for line in view("logs", folder, "--json", *words).splitlines()]

    assert chosen() == [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    assert [line["event"] for line in chosen("--level", "error")] == ["incident", "child_exited"]
    assert [line["step"] for line in chosen("--event", "step_committed", "--replica", 1)] == [1, 2, 3, 6, 7]
    assert [line["event"] for line in chosen("--rank", 0, "--host", "n1")] == [
        *("child_started", "incident", "child_started")
    ]
    assert {line["replica"] for line in chosen("--path", "job/replica-2/")} == {2}
    assert {line["path"].rpartition("/")[2] for line in chosen("--path", "*/trainers")} == {"trainers", "0"}
    assert chosen("--path", "job/replica") == []
    between = chosen("--since", "2026-03-01T01:00:04+01:00", "--until", "2026-03-01T00:00:04Z")
    assert [line["step"] for line in between] == [4, 4]
    assert [line["event"] for line in chosen("--tail", 1, "--follow")] == ["run_finished"]


def test_read_events_takes_types_and_refuses_mistakes(folder):
    assert [event.donor for event in read_events(folder, events.HealFinished, replica=1)] == [0]
    with pytest.raises(TypeError, match=r"otptorch\.journal\.events"):
        read_events(folder, "incident")
    with pytest.raises(ValueError, match="info, warning, error"):
        read_events(folder, level="loud")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["logs", "--event", "incidnet"], "incident"),
        (["logs", "--output", "--since", "1h"], "output has no"),
        (["why", "7"], "this run had 1 incident"),
        (["why", "--run", "nope"], "This folder has: run-a"),
        (["why", "--stacks"], "No controller answers"),
        (["report", "--out", "/nowhere/report.html"], "--out"),
        (["report", "--compare", "/nowhere"], "has no events.jsonl"),
        (["metrics", "--port", "70000"], "Choose another --port"),
    ],
    ids=str,
)
def test_a_wrong_call_is_told_the_cure(folder, view, words, message):
    view(words[0], folder, *words[1:], status=2)
    assert message in view.errors


def test_a_wrong_folder_is_pointed_to_the_right_one(folder, view):
    for wrong in (folder.parent, folder / "events.jsonl"):
        view("why", wrong, status=2)
        assert f"such as {folder}." in view.errors
    for data, message in [
        (b"", "no events"),
        ('{"v": 1}\n'.encode("utf-16"), "UTF-8"),
        (b'{"v": 2}\n', "Upgrade"),
    ]:
        (folder / "events.jsonl").write_bytes(data)
        view("why", folder, status=2)
        assert message in view.errors


def test_odd_files_change_no_view_and_damage_is_reported_by_line(folder, view):
    clean = [view(name, folder, *rest) for name, *rest in VIEWS]
    lines = (folder / "events.jsonl").read_bytes().splitlines()
    lines[5:5] = [b"", b'{"v": 1, "event": "from_the_future"}', b"\0\0 damage"]
    (folder / "events.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*lines, lines[-1][:30]]))
    for (name, *rest), expected in zip(VIEWS, clean, strict=True):
        assert view(name, folder, *rest) == expected
        assert view.errors.count("Skipped line") == view.errors.count("Skipped line 8 ") == 1


def test_every_view_bears_the_loss_of_any_one_line(folder, view):
    lines = (folder / "events.jsonl").read_bytes().splitlines(keepends=True)
    for number in range(len(lines)):
        for kept in (lines[: number + 1], lines[:number] + lines[number + 1 :]):
            (folder / "events.jsonl").write_bytes(b"".join(kept))
            assert view("top", folder) and view("why", folder)


def test_the_latest_run_is_shown_and_the_others_can_be_chosen(folder, view):
    MadeUp(folder, run_id="run-b").train(2)
    told = view("why", folder)
    assert "has no end in its journal" in told and "Nothing failed" in told and "run-a  1 incident" in told
    assert "killed by SIGKILL" in view("why", folder, "--run", "a")
    assert view("logs", folder).count("run_started") == 2
    assert view("logs", folder, "--run", "b").count("run_started") == 1


def test_a_large_tree_shows_the_troubled_and_counts_the_rest(tmp_path, view):
    (job := MadeUp(tmp_path, replicas=200)).train(1)
    job.leave(150)
    shown = view("tree", tmp_path)
    assert re.search(r"replica-150 +restarting", shown) and "185 more" in shown
    assert view("tree", tmp_path, "--all").count("replica-") == 200


@pytest.fixture
def hostile(tmp_path):
    job = MadeUp(tmp_path / "run", name=HOSTILE.replace("/", ""))
    job.train(3)
    job.failure(1, Raised(HOSTILE, HOSTILE, HOSTILE))
    job.emit(events.Logged("error", HOSTILE, HOSTILE, {HOSTILE: HOSTILE}, HOSTILE), 1)
    job.emit(events.RankSlow(0.5, 10, host=HOSTILE), 1)
    job.finish()
    file = output_file(job.folder, job.run_id, f"{job.name}/replica-1/trainers/0", 1)
    file.parent.mkdir(parents=True)
    file.write_bytes(HOSTILE.encode() + b"\xff\r\n10%\r20%")
    return job.folder


def test_users_text_cannot_steer_a_terminal_or_forge_a_line(hostile, view):
    for name, *rest in [*VIEWS, ["logs", "--output"], ["logs", "--output", "--json"]]:
        shown = view(name, hostile, *rest)
        assert "alert(1)" in shown and not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|\nforged", shown)
    assert [line[-3:] for line in view("logs", hostile, "--output", "--tail", 2).splitlines()] == [
        "10%",
        "20%",
    ]


def test_markup_in_users_text_is_shown_as_it_was_written(tmp_path, view):
    job = MadeUp(tmp_path, name=MARKUP)
    job.train(3)
    job.emit(events.NumbersLogged(3, {f"{MARKUP}[/x]": 1.0}, path=job.name))
    job.failure(1, Raised("[/x]", MARKUP, MARKUP))
    job.finish()
    for name in ("tree", "top"):
        assert re.search(rf"^{re.escape(MARKUP)}  ", view(name, tmp_path), re.MULTILINE)
    told = view("why", tmp_path)
    assert f"raised [/x]: {MARKUP}  replica-1" in told and f"  {MARKUP}[/x]  1 " in told
    page = Path(view("report", tmp_path).strip()).read_text()
    assert f"<td>{MARKUP}[/x]</td>" in page and f"<pre>{MARKUP}</pre>" in page


def test_a_pipe_gets_plain_whole_lines_whatever_the_environment_asks(hostile, view, monkeypatch):
    expected = [view(name, hostile, *rest) for name, *rest in VIEWS]
    assert max(map(len, view("tree", hostile).splitlines())) > 120
    for name, value in {"COLUMNS": "20", "LINES": "2", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    assert [view(name, hostile, *rest) for name, *rest in VIEWS] == expected


def test_metrics_parse_whatever_the_labels_hold_and_are_all_documented(hostile, view):
    families = list(text_string_to_metric_families(view("metrics", hostile, "--once")))
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert (samples["otptorch_step"].value, samples["otptorch_incidents_total"].labels) == (
        7,
        {"cause": "exception"},
    )
    assert samples["otptorch_step"].labels["path"].endswith('"} 1 forged')
    manual = (ROOT / "docs/reference/inspection.md").read_text()
    names = [
        family.name.removeprefix("otptorch_") + "_total" * (family.type == "counter") for family in families
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_report_has_no_script_and_refers_to_nothing_outside_it(hostile, view):
    other = MadeUp(hostile.parent / "<b>$x^$")
    other.train(4)
    view("report", hostile, "--compare", other.folder)
    tags, targets, texts = set(), [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            targets.extend(value for name, value in attributes if name.endswith(("src", "href")))

        def handle_data(self, data):
            texts.append(data)

    Page().feed((hostile / "report.html").read_text())
    assert not re.search("[\x1b\x9b\u202e]", "".join(texts))
    assert "svg" in tags and not tags & {"script", "img", "iframe"}
    assert "#incident-1" in targets and all(target.startswith(("#", "data:")) for target in targets)
    assert str(other.folder) in texts and any("<script>alert(1)</script>" in text for text in texts)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_report_and_asks_for_nothing_else(hostile, view, tmp_path, no_leftovers):
    page = f"file://{view('report', hostile).strip()}"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update enable-logging=stderr dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    files = [f"--user-data-dir={tmp_path}/profile", f"--log-net-log={tmp_path}/net.json"]
    argv = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *files,
    ]
    browser = subprocess.run([*argv, page], capture_output=True, text=True, timeout=120)
    assert "What each replica did" in browser.stdout and "&lt;script&gt;alert" in browser.stdout
    assert ":CONSOLE" not in browser.stderr  # Where it would tell of anything that the policy had blocked.
    # The browser's own requests have no initiator; a page's have its origin.
    assert set(re.findall(r'"initiator":"([^"]*)"', (tmp_path / "net.json").read_text())) <= {"not an origin"}


def test_a_terminal_gets_colour_unless_no_color_is_set(folder, view, monkeypatch):
    assert "\x1b" not in view("why", folder)
    monkeypatch.setenv("TERM", "xterm")
    for no_color in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_color)
        ours, theirs = pty.openpty()
        with os.fdopen(theirs, "w") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            view("why", folder)
            assert (b"\x1b[" in os.read(ours, 4096)) != bool(no_color)
        os.close(ours)


def test_every_view_works_where_torch_cannot_be_imported(folder):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "torchft", "torchtitan"]))
from otptorch.cli import main
for name, *rest in {VIEWS}:
    assert main([name, {str(folder)!r}, *rest]) == 0
assert not {{"matplotlib", "jinja2"}} & set(sys.modules)
assert main(["report", {str(folder)!r}]) == 0
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") and (folder / "report.html").exists()


def test_every_view_works_on_a_terminal_that_has_only_ascii(hostile, view, monkeypatch):
    for name, *rest in VIEWS:
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
        view(name, hostile, *rest)
        assert b"alert(1)" in stream.buffer.getvalue()

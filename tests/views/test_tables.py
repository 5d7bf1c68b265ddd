"""The layout of tables and trees, and what `top` draws on a terminal."""

import io
import os
import re
import termios
import tomllib
from fnmatch import fnmatch

from otptorch.journal import read_runs
from otptorch.journal.state import RunState
from otptorch.views.display.tables import TreeRow, table, tree_table
from otptorch.views.top import top
from tests.support import ROOT
from tests.views.journals import MadeUp


def test_columns_line_up_under_wide_characters_and_an_empty_one_is_left_out():
    rows = [(["日本語", "", "a\tb"], "error"), (["x", "", "c\nd"], "plain")]
    assert table(["name", "unused", "text"], rows, indent=2) == [
        ("  name    text", "faint"),
        ("  日本語  a b", "error"),
        ("  x       c d", "plain"),
    ]


def test_a_table_is_wrapped_to_a_width_and_loses_no_character():
    rows = [(["ok", "one two three four five " + "x" * 40], "good")]
    [whole] = table((), rows)
    wrapped = table((), rows, width=20)
    assert len(wrapped) > 3 and {(len(text) <= 20, tone) for text, tone in wrapped} == {(True, "good")}
    assert "".join(text for text, _ in wrapped).replace(" ", "") == whole.text.replace(" ", "")


def test_each_node_of_a_tree_keeps_its_own_cells_even_without_a_name():
    nodes = [(0, "root", ""), (1, "a", "1"), (2, "", "2"), (1, "b", ""), (0, "", "4")]
    lines = tree_table(["child", "n"], [TreeRow(depth, cells, "plain") for depth, *cells in nodes])
    assert [line.text for line in lines] == [
        "child    n",
        "root",
        "├── a    1",
        "│   └──  2",
        "└── b",
        "         4",
    ]
    assert not any(line.text for line in tree_table(["child"], []))


class Screen(io.TextIOWrapper):
    """A stand-in for a terminal that has only ASCII. It keeps what is written, and has the size of `fd`."""

    def __init__(self, fd):
        super().__init__(io.BytesIO(), "ascii")
        self.isatty = lambda: True
        self.fileno = lambda: fd


def test_top_fills_a_terminal_exactly_and_gives_it_back(tmp_path, monkeypatch):
    MadeUp(tmp_path, replicas=40, name="[red]\x1b]0;title\x07").train(3)
    live, ended = read_runs(tmp_path) + read_runs(tmp_path)
    monkeypatch.setattr(
        RunState, "is_live", property(lambda run: run is live, lambda *_: None), raising=False
    )
    monkeypatch.setenv("TERM", "xterm")
    fds = os.openpty()
    termios.tcsetwinsize(fds[1], (20, 50))
    top(iter([live, ended]).__next__, io.StringIO(), screen := Screen(fds[1]), every=0)
    for fd in fds:
        os.close(fd)
    screen.flush()
    shown, last_frame = screen.buffer.getvalue().decode().split("\x1b[?1049l")
    assert shown.endswith("\x1b[?25h") and "has no end in its journal" in last_frame
    lines = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", shown).split("\n")
    assert [len(line) for line in lines] == [50] * 20
    assert lines[0].startswith("[red]\\x1b]0;title\\x07 has been running")
    assert any("q quits" in line for line in lines)


def test_the_templates_are_packaged():
    data = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    package = ROOT / "otptorch/views/report"
    files = [str(file.relative_to(package)) for file in (package / "templates").iterdir()]
    assert files and all(any(fnmatch(file, each) for each in data["otptorch.views.report"]) for file in files)

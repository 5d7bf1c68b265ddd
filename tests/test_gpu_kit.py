"""The GPU kit's promises: its size, its time limits, and that one failure does not stop the rest."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import sitting
from gpu_kit import build, environment, gpu_tests, isolation
from gpu_kit.acceptance import Part, check_host, run_parts
from gpu_kit.processes import CommandFailed, Shell
from gpu_kit.report import Result, render
from tests.support import PATIENCE, is_gone, wait_for


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, tmp_path)


def soon():
    return time.monotonic() + PATIENCE


def test_a_kit_of_40_mib_is_refused(tmp_path):
    with (tmp_path / "large.whl").open("wb") as file:
        file.truncate((40 << 20) - 1)
    assert build.check_size(tmp_path) == (40 << 20) - 1
    (tmp_path / "small.whl").write_text("1")
    with pytest.raises(SystemExit, match=r"must be under 40\. Its largest files are large\.whl"):
        build.check_size(tmp_path)


def test_a_kit_for_another_python_says_how_to_make_the_right_one():
    with pytest.raises(SystemExit, match=f"--python 3.{sys.version_info.minor} "):
        check_host({"python": "3.0", "machine": "x86_64"})


def test_the_environment_sees_packages_that_are_in_another_virtual_environment(tmp_path):
    (tmp_path / "kit" / "project").mkdir(parents=True)
    python = environment.create(tmp_path / "kit", tmp_path / "work")
    code = "import sys, pytest; print(sys.prefix); print(pytest.__file__)"
    lines = subprocess.check_output([python, "-c", code], text=True, timeout=PATIENCE).splitlines()
    assert lines == [str(tmp_path / "work" / "venv"), pytest.__file__]


def test_what_a_command_leaves_in_another_session_is_ended(shell):
    code = "import os, signal\nif pid := os.fork(): print(pid)\nelse: os.setsid(); signal.pause()"
    output = shell.run("daemon", [sys.executable, "-c", code], soon())
    wait_for(lambda: is_gone(int(output)))


def test_a_command_is_stopped_at_its_deadline(shell):
    with pytest.raises(CommandFailed, match="it was stopped after"):
        shell.run("endless", ["sleep", "600"], time.monotonic() + 0.2)


def test_a_failure_keeps_its_figures_and_does_not_stop_the_rest(shell):
    def fail(name, deadline):
        shell.run(name, ["sh", "-c", "echo 'note: 3 ms'; echo why; exit 2"], deadline)

    def crash(name, deadline):
        raise KeyError("a | b")

    def succeed(name, deadline):
        yield Result(name, "passed")

    parts = [Part("a", 1, fail), Part("b", 1, crash), Part("c", 1, fail, "no GPU"), Part("d", 1, succeed)]
    lines = render("", list(run_parts(parts, soon()))).splitlines()
    assert lines[6:10] == [
        "| a | failed | 3 ms; it ended with status 2 |",
        r"| b | failed | KeyError('a \| b') |",
        "| c | skipped | no GPU |",
        "| d | passed |  |",
    ]
    assert "    why" in lines


def test_a_part_gets_its_share_of_the_time_that_is_left():
    seconds = {}

    def check(name, deadline):
        seconds[name] = deadline - time.monotonic()
        return []

    parts = [Part("first", 1, check), Part("skipped", 50, check, "no GPU"), Part("last", 3, check)]
    list(run_parts(parts, time.monotonic() + 4000))
    assert seconds == pytest.approx({"first": 1000, "last": 4000}, abs=PATIENCE)


def test_a_host_without_the_tools_for_a_limited_link_is_told_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "`tc` and user namespaces ([Errno 2] No such file" in isolation.why_no_link_limit()
    assert "`ip` and user namespaces ([Errno 2] No such file" in isolation.why_no_namespaces()


def test_the_hosts_own_link_is_never_limited(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # Should the guard fail, there is no `tc` to run.
    monkeypatch.delenv(sitting.IS_ISOLATED, raising=False)
    with pytest.raises(SystemExit, match="would limit the machine's own loopback"):
        sitting.limit_link(1000)


def test_a_gpu_test_that_ends_its_process_does_not_stop_the_others(shell):
    (shell.folder / "tests").mkdir()
    (shell.folder / "pytest.ini").write_text("[pytest]\naddopts = -ra\nmarkers = gpu")
    (shell.folder / "tests" / "test_unmarked.py").write_text("import a_package_that_the_kit_lacks")
    (shell.folder / "tests" / "test_marked.py").write_text(
        "import os\n"
        "import pytest\n"
        "pytestmark = pytest.mark" + ".gpu\n"  # In two pieces, or the kit would collect this file too.
        "def test_crashes(): os._exit(9)\n"
        "def test_skips(): pytest.skip('no dmabuf')\n"
        "def test_passes(): pass\n"
    )
    python = Path(sys.executable)
    crashed, skipped, passed = gpu_tests.run_all(
        shell, python, gpu_tests.collect(shell, python, soon()), soon()
    )
    assert (crashed.name, crashed.status) == ("test_crashes", "failed")
    assert skipped == Result("test_skips", "skipped", ["no dmabuf"])
    assert (passed.name, passed.status) == ("test_passes", "passed")

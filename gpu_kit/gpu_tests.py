"""Runs the tests marked `gpu`, each in a process of its own.

A crash or a hang inside a GPU library ends a whole pytest process, and would take the later tests with it.
"""

import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu_kit.processes import CommandFailed, Shell
from gpu_kit.report import Result, failure

AT_ONCE = 4
TEST_SECONDS = 80.0
PYTEST = ["-m", "pytest", "-p", "pytest_timeout", "-p", "pytest_trio.plugin", "-p", "no:cacheprovider"]
PYTEST += ["-m", "gpu", "--quiet", "--color=no", "--tb=short"]


def collect(shell: Shell, python: Path, deadline: float) -> list[str]:
    """The tests' ids. Files without the marker are not imported, since they need packages that we lack."""
    files = [path for path in sorted(shell.folder.glob("tests/**/test_*.py")) if is_marked(path)]
    output = shell.run("collect", [python, *PYTEST, "--collect-only", *files], deadline)
    return re.findall(r"^tests/\S+\.py::.+$", output, re.MULTILINE)


def is_marked(path: Path) -> bool:
    return re.search(r"pytest\.mark\.gpu\b", path.read_text()) is not None


def run_all(shell: Shell, python: Path, tests: list[str], deadline: float) -> Iterator[Result]:
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        yield from pool.map(partial(run_one, shell, python, deadline), tests)
    finally:
        pool.shutdown(cancel_futures=True)


def run_one(shell: Shell, python: Path, deadline: float, test: str) -> Result:
    name = test.rpartition("::")[2]
    log_name = re.sub(r"\W+", "-", test)
    began = time.monotonic()
    deadline = min(deadline, began + TEST_SECONDS)
    # pytest gives up a little before we do, so that it can show where the test stood.
    timeout = max(1.0, deadline - began - 15)
    argv = [python, *PYTEST, f"--timeout={timeout:.0f}", f"--basetemp={shell.logs / log_name}", test]
    try:
        output = shell.run(log_name, argv, deadline)
    except CommandFailed as error:
        return failure(name, error)
    skipped = re.search(r"^SKIPPED \[\d+\] \S+ (.*)$", output, re.MULTILINE)
    if skipped:
        return Result(name, "skipped", [skipped[1]])
    return Result(name, "passed", [f"{time.monotonic() - began:.0f} s"])

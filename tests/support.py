"""What tests of real processes share: waiting for events, and finding what a test has left behind."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import cloudpickle
import psutil
import pytest
import trio

from otptorch.journal import JournalError, read_events
from otptorch.journal.reader import Reader

ROOT = Path(__file__).parent.parent
OTPTORCH = str(Path(sys.executable).with_name("otptorch"))
# Every process that a test starts inherits this variable, whoever ends up as its parent.
MARK = "OTPTORCH_TEST_MARK"
PATIENCE = 120
# With this `prefix`, a command with --detach lasts as long as its run, and has the status of that.
THEN_WAIT = ["sh", "-c", '"$@" && exec "$1" wait run', "sh"]


def marked_processes():
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]:
                found.append(process)
    return found


def needs_namespaces():
    if subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "--net", "true"]).returncode:
        pytest.skip("this user may not make namespaces")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition, timeout=None, detail=str):
    timeout = timeout or PATIENCE  # It is read at the call, since the tests of a slow scheduler raise it.
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s{detail()}"
        time.sleep(0.02)
    return result


async def until(condition, timeout=PATIENCE):
    with trio.fail_after(timeout):
        while not (result := condition()):
            await trio.sleep(0.01)
    return result


def events(run_dir, name=None, /, **fields):
    """The journal's events with this name and these field values, so far.

    The file lags behind a live tree: wait for an event, or look once the tree has closed.
    """
    try:
        return matching(read_events(run_dir), name, fields)
    except JournalError:
        return []


def matching(events, name, fields):
    return [
        event
        for event in events
        if name in (None, event.event) and all(getattr(event, key) == value for key, value in fields.items())
    ]


class Controller:
    """A real controller in a process of its own, seen from outside as a user sees it."""

    def __init__(self, argv, folder, env=None):
        self.folder = folder
        self.run_dir = folder / "run"
        self._reader = Reader(self.run_dir)
        self._events = []
        self._console = folder / "console.txt"
        with self._console.open("w") as console:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    @property
    def console(self):
        logs = [self._console, self.run_dir / "controller.log"]
        return "".join(log.read_text() for log in logs if log.exists())

    @property
    def controller_pid(self):
        """Of a detached run's live controller."""
        return int((self.run_dir / "controller.pid").read_text())

    def events(self, name=None, /, **fields):
        # Waits call this 50 times a second. Parsing the whole journal each time would slow the job down.
        with suppress(JournalError):
            self._events.extend(self._reader.read())
        return matching(self._events, name, fields)

    def memberships(self):
        """Who has trained together, in order. A late heartbeat may repeat a quorum, which is no change."""
        return [members for members, _ in groupby(e.participants for e in self.events("quorum_changed"))]

    def wait_for(self, name, /, where=lambda event: True, after=None, **fields):
        """The first such event, later than the event `after` if that is given."""

        def look():
            ended = self.process.poll() is not None
            for event in self.events(name, **fields):
                if (after is None or event.timestamp > after.timestamp) and where(event):
                    return event
            assert not ended, f"the controller ended without {name} {fields}:\n{self.console}"
            return None

        return wait_for(look, PATIENCE, lambda: f": no {name} {fields}, after\n{self.console[-3000:]}")

    def pid(self, replica=None, rank=0):
        """The newest process of that rank. A standby does not count until it has taken over."""

        def is_at_work(event):
            return "/standby/" not in event.path

        self.wait_for("child_started", is_at_work, replica=replica, rank=rank)
        return [*filter(is_at_work, self.events("child_started", replica=replica, rank=rank))][-1].pid

    def command(self, name, *words):
        """Runs `otptorch NAME RUN_DIR ...` beside it."""
        return subprocess.run(
            [OTPTORCH, name, self.run_dir, *map(str, words)], capture_output=True, text=True
        )

    def inject(self, kind, replica=0, rank=0):
        """Returns the fault's event."""
        before = len(self.events("fault_injected"))
        result = self.command("inject", kind, "--replica", replica, "--rank", rank)
        assert result.returncode == 0, result.stderr
        return wait_for(lambda: self.events("fault_injected")[before:])[0]

    def wait(self, expected=0, timeout=None):
        assert self.process.wait(timeout or PATIENCE) == expected, self.console
        return self.console


@contextmanager
def leaving_nothing():
    """Fails if a process started inside the block, however indirectly, outlives it."""
    earlier = os.environ.get(MARK, "")
    os.environ[MARK] = secrets.token_hex(8)
    try:
        yield
        wait_for(lambda: not marked_processes(), timeout=15)
    finally:
        # A guardian and its controller each replace the other, so one pass may not be enough.
        while left := marked_processes():
            for process in left:
                print("left behind:", process)
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        os.environ[MARK] = earlier


@contextmanager
def controllers(folder):
    """Gives a function that starts `otptorch COMMAND --run-dir run ...`, or runs a spec, in `folder`."""
    started = []

    def start(command, *words, env=None, prefix=()):
        if not isinstance(command, str):
            (folder / "spec.pickle").write_bytes(cloudpickle.dumps(command))
            (folder / "spec.py").write_text("import pickle\nspec = pickle.load(open('spec.pickle', 'rb'))")
            command, words = "run", ["spec.py", *words]
        started.append(Controller([*prefix, OTPTORCH, command, "--run-dir", "run", *words], folder, env))
        return started[-1]

    start.folder = folder
    with leaving_nothing():
        try:
            yield start
        finally:
            for controller in started:
                print(controller.console[-10_000:])
                controller.process.kill()
                controller.process.wait()

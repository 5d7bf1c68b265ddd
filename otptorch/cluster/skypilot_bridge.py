"""Calls SkyPilot's SDK for a controller. It runs in SkyPilot's own Python, which has no otptorch.

Each line in is JSON, `[number, verb, arguments]`, and each line out is `[number, kind, message]`.

launch   answers `waiting` any number of times, then `started`, and at last one of `refused`,
         `ended` (its job is over) or `lost` (the cluster is).
remove   answers `removed` with a count, or `refused`.

When its input ends, the controller is gone. It then removes all that it launched, and exits. A cluster whose
job is running is left until that job ends, because its processes may be saving their work.
"""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import sky  # type: ignore[import-not-found]

_POLL_SECONDS = 2.0
# A look at a job starts a Python on its host, and on Slurm spends one of the job's 40,000 steps.
_SLOWEST_POLL_SECONDS = {"PENDING": 15.0, "RUNNING": 300.0}
_RETRY_SECONDS = 30.0
_LOG_SECONDS = 120.0
_REMOVE_TRIES = 3
_CLEAN_UP_SECONDS = 300.0
# Once the controller has gone, how long a running job gets to save and end by itself.
_ORPHAN_SECONDS = 900.0
_MESSAGE_LIMIT = 1500
# SkyPilot raises these as shortages, and only their text tells that no wait will end them.
_HOPELESS = re.compile(r"invalid cloud (config|credentials)|InvalidCloudCredentials|Found no quota")


class Released(BaseException):
    """The cluster is no longer wanted. Like Outcome, it must get past our `except Exception` clauses."""


class Outcome(BaseException):
    """The kind and the message of a launch's last answer."""


def in_thread(call: Callable[[], Any]) -> Future[Any]:
    """Call it in a daemon thread. The SDK cannot be interrupted, so an executor would hold up the exit."""

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    future: Future[Any] = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


def plain(message: object) -> str:
    """As one short line, without the terminal's escape codes."""
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", str(message))
    line = " ".join(text.split())[:_MESSAGE_LIMIT]
    if not line and isinstance(message, Exception):
        return repr(message)
    return line


def provisioning_error(log: str) -> str:
    """What the infrastructure itself said, which is only in this log, under the last traceback's frames."""
    _, found, rest = log.rpartition("failed. Stacktrace:")
    if not found:
        return ""
    # Each line begins with a level, a time and a place in brackets.
    text = re.sub(r"(?m)^[A-Z] [\d-]+ .*?\] ?", "", rest.partition("Terminating the failed cluster")[0])
    *_, after_frames = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', text)
    return plain(after_frames)


class Launch:
    """One cluster, from its request until it is released."""

    def __init__(self, name: str, reply: Callable[[str, object], None]) -> None:
        self.name = name
        self.reply = reply
        self.is_provisioning = False
        self._running_job: int | None = None
        self._released: Future[None] = Future()
        self._submitting = threading.Lock()

    def release(self) -> None:
        """Stop launching. Once this returns, the server has every request that this launch will make."""
        with self._submitting:
            if not self._released.done():
                self._released.set_result(None)

    def run(self, task: dict[str, Any], secret_files: dict[str, str]) -> None:
        """Launch the cluster, again and again while there is no capacity, and watch its job to the end."""
        try:
            while (job := self._try(task, secret_files)) is None:
                self._sleep(_RETRY_SECONDS)
            self._watch(job)
        except Outcome as outcome:
            self.reply(*outcome.args)
        except Released:
            pass

    def outlast_job(self) -> None:
        """Wait for a running job to end, as it does by itself once its agents have lost the controller."""
        job = self._running_job
        deadline = time.monotonic() + _ORPHAN_SECONDS
        with suppress(Exception):  # A cluster that cannot be asked is not worth keeping.
            while job is not None and time.monotonic() < deadline:
                if sky.get(sky.job_status(self.name, [job]))[job].is_terminal():
                    return
                time.sleep(_POLL_SECONDS)

    def _call(self, call: Callable[[], Any]) -> Any:
        """Call the SDK, but raise Released as soon as the cluster is released."""
        future = in_thread(call)
        wait([future, self._released], return_when=FIRST_COMPLETED)
        self._sleep(0)
        return future.result()

    def _sleep(self, seconds: float) -> None:
        """Raise Released as soon as the cluster is released. With 0 seconds, it only checks."""
        if wait([self._released], seconds).done:
            raise Released

    def _submit(self, task: dict[str, Any], secret_files: dict[str, str]) -> Any:
        """Ask SkyPilot to launch, with each secret as a mounted file. Returns the request's id."""
        task = json.loads(json.dumps(task))  # SkyPilot's parser consumes it.
        with self._submitting:
            self._sleep(0)
            # The folder must outlast a bridge that is killed. Otherwise the launch would fail before it had
            # set the autostop, and leave a cluster that never takes itself down.
            folder = tempfile.mkdtemp(prefix=f"{self.name}.")
            for number, (target, text) in enumerate(secret_files.items()):
                file = Path(folder, str(number))
                file.touch(0o600)
                file.write_text(text)
                task["file_mounts"][target] = str(file)
            # Not retry_until_up, with which the server would go on trying for a controller that has died.
            return sky.launch(sky.Task.from_yaml_config(task), cluster_name=self.name)

    def _try(self, task: dict[str, Any], secret_files: dict[str, str]) -> int | None:
        """Returns the job's number, or None if there is no capacity now."""
        request = self._submit(task, secret_files)
        self.is_provisioning = True
        try:
            job: int = self._call(lambda: sky.get(request))[0]
            return job
        except sky.exceptions.ResourcesUnavailableError as error:
            self.reply("waiting", self._shortage(error))
            return None
        except Exception as error:
            if not isinstance(error, sky.exceptions.RequestCancelled):
                if not self._status():
                    raise
                # A spot machine that is taken now shows only as a command that failed on it.
                self._check_alive(error, may_be_init=True)
            raise Outcome("ended", f"failed to start: {plain(error)}") from None
        finally:
            self.is_provisioning = False
            remove_secrets(self.name)

    def _shortage(self, error: Any) -> str:
        """Describe a lack of capacity, or raise Outcome if no wait will help. SkyPilot raises both alike."""
        tried = [each for each in error.failover_history if isinstance(each, type(error))]
        if not tried:
            raise Outcome("refused", error)
        shortages = [each for each in tried if not _HOPELESS.search(str(each))]
        if not shortages:
            raise Outcome("refused", tried[-1])
        cause = provisioning_error(self._log(sky.client.sdk.tail_provision_logs, tail=200))
        if "sbatch: error" in cause:
            raise Outcome("refused", cause[cause.index("sbatch: error") :])
        return f"{shortages[-1]} {cause}"

    def _watch(self, job: int) -> None:
        """Poll the job, ever more slowly, and report its progress. It ends by raising Outcome or Released."""
        phase = "PENDING"
        pause = _POLL_SECONDS
        while True:
            try:
                status = self._call(lambda: sky.get(sky.job_status(self.name, [job])))[job]
                if status.is_terminal():
                    log = self._log(partial(sky.tail_logs, job_id=job), tail=8)
                    message = plain(log[-_MESSAGE_LIMIT // 2 :])
                    if status.value in ("FAILED", "FAILED_SETUP"):
                        raise Outcome("refused", f"the job on {self.name} is {status.value}: {message}")
                    raise Outcome("ended", f"has a job that is {status.value}: {message}")
                if status.value != "RUNNING":
                    self.reply("waiting", f"its job is {status.value}")
                elif phase != "RUNNING":
                    phase = "RUNNING"
                    pause = _POLL_SECONDS
                    self._running_job = job
                    self.reply("started", "")
            except Exception as error:
                # While the job runs, the agents' leases tell whether its hosts live, so INIT is let pass.
                self._check_alive(error, may_be_init=phase == "RUNNING")
            self._sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL_SECONDS[phase])

    def _check_alive(self, error: Exception, *, may_be_init: bool) -> None:
        """Raise Outcome if SkyPilot says that the cluster is lost.

        An API server that does not answer must cost no replica, so an error here is ignored. A health check
        that fails once makes the status INIT, which `may_be_init` lets pass.
        """
        with suppress(Exception):
            status = self._status(refresh=sky.StatusRefreshMode.FORCE)  # The cache says UP of a dead cluster.
            if status != "UP" and not (status == "INIT" and may_be_init):
                raise Outcome("lost", f"is {status or 'gone'}: {plain(error)}")

    def _status(self, **options: object) -> str | None:
        """SkyPilot's word for the cluster's state, such as "UP", or None if it knows no such cluster."""
        records = self._call(lambda: sky.get(sky.status([self.name], **options)))
        return records[0].status.value if records else None

    def _log(self, read: Callable[..., object], tail: int) -> str:
        """The last lines of the log that the SDK's function `read` gives, within a bounded time."""
        output = io.StringIO()
        call = partial(read, self.name, follow=False, tail=tail, output_stream=output)
        self._call(lambda: wait([in_thread(call)], _LOG_SECONDS))
        return output.getvalue() or "SkyPilot did not give its log"


def remove_secrets(pattern: str) -> None:
    """Delete the folders of secret files that `Launch._submit` has made for matching clusters."""
    for folder in Path(tempfile.gettempdir()).glob(f"{pattern}.*"):
        shutil.rmtree(folder, ignore_errors=True)


def take_down(name: str) -> None:
    """Remove a cluster, with a few tries. One that does not exist counts as removed."""
    for tries_left in reversed(range(_REMOVE_TRIES)):
        try:
            sky.get(sky.down(name))
            return
        except sky.exceptions.ClusterDoesNotExist:
            return
        except Exception:
            if not tries_left:
                raise
            time.sleep(_POLL_SECONDS)


class BridgeServer:
    """Serves the controller's requests, each on a thread, and owns the launches that they have begun."""

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._replying = threading.Lock()
        self._launches: dict[str, Launch] = {}

    def serve(self, requests: TextIO) -> None:
        in_thread(self._report_waits)
        with suppress(ValueError):  # The controller died in the middle of a line.
            for line in requests:
                self._begin(*json.loads(line))
        removals = [in_thread(partial(self._remove_orphan, each)) for each in list(self._launches.values())]
        wait(removals, _ORPHAN_SECONDS + _CLEAN_UP_SECONDS)

    def _remove_orphan(self, launch: Launch) -> None:
        launch.release()
        wait([in_thread(launch.outlast_job)], _ORPHAN_SECONDS)
        self._remove(launch.name)

    def _begin(self, number: int, verb: str, arguments: dict[str, Any]) -> None:
        """Start the work of one request, without waiting for it."""

        def reply(kind: str, message: object) -> None:
            with self._replying, suppress(OSError):
                print(json.dumps([number, kind, plain(message)]), file=self._replies, flush=True)

        def answer(work: Callable[[], object]) -> None:
            try:
                work()
            except Exception as error:
                reply("refused", error)

        if verb == "launch":
            name = arguments.pop("name")
            launch = Launch(name, reply)
            self._launches[name] = launch
            in_thread(lambda: answer(partial(launch.run, **arguments)))
        else:
            in_thread(lambda: answer(lambda: reply("removed", self._remove(**arguments))))

    def _remove(self, pattern: str) -> int:
        """Cancel the launches and take down the clusters whose names match. Returns their number."""
        ours = [launch for launch in list(self._launches.values()) if fnmatchcase(launch.name, pattern)]
        for launch in ours:
            launch.release()
        # Launches first: one that the server has not begun has no cluster yet, and would make one.
        launching = {
            request.request_id: request.cluster_name
            for request in sky.api_status()
            if request.name == "sky.launch" and fnmatchcase(request.cluster_name or "", pattern)
        }
        if launching:
            sky.get(sky.api_cancel(list(launching), silent=True))
        remove_secrets(pattern)
        names = {record.name for record in sky.get(sky.status()) if fnmatchcase(record.name, pattern)}
        names.update(launching.values())
        for removal in wait([in_thread(partial(take_down, name)) for name in names]).done:
            removal.result()
        for launch in ours:
            self._launches.pop(launch.name, None)
        return len(names)

    def _report_waits(self) -> None:
        """Tell the controller why clusters are slow to be made, from one poll for all of them."""
        while True:
            time.sleep(_POLL_SECONDS)
            waiting = {each.name: each for each in list(self._launches.values()) if each.is_provisioning}
            if waiting:
                with suppress(Exception):
                    for record in sky.get(sky.status(list(waiting))):
                        if record.init_status_reason and waiting[record.name].is_provisioning:
                            waiting[record.name].reply("waiting", record.init_status_reason)


def main() -> None:
    # These drain the controller, which needs us until it has done. SIG_IGN would pass to an API server.
    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(signum, lambda *_: None)
    replies = os.fdopen(os.dup(1), "w")
    for fd in (1, 2):  # The SDK prints as it goes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    BridgeServer(replies).serve(sys.stdin)
    os._exit(0)


if __name__ == "__main__":
    main()

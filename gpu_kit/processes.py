"""Running a command until a deadline, and ending every process that it leaves behind."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# otptorch's processes start sessions of their own, so a process group would miss them. Whoever becomes
# their parent, they keep this variable, whose value is different for each command.
MARK = "OTPTORCH_KIT_COMMAND"
KILL_SECONDS = 2.0


class CommandFailed(Exception):
    """A command ended with a status other than 0, or ran out of time. `output` is all that it wrote."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason)
        self.output = output


@dataclass(frozen=True)
class Shell:
    """Runs commands in `folder` with the variables `env`, and keeps their output in `logs`."""

    folder: Path
    env: Mapping[str, str]
    logs: Path

    def run(self, name: str, argv: Sequence[object], deadline: float) -> str:
        """Returns the output, or raises CommandFailed. `deadline` is on the clock of `time.monotonic`."""
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            raise CommandFailed("no time was left for it", "")
        mark = secrets.token_hex(8)
        log = self.logs / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [str(word) for word in argv],
                cwd=self.folder,
                env={**self.env, MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.kill()
            kill_marked(mark)
            # A process that is stuck in a GPU driver outlives SIGKILL, and must not hold up the rest.
            with suppress(subprocess.TimeoutExpired):
                process.wait(KILL_SECONDS)

        output = log.read_text(errors="replace")
        if status is None:
            raise CommandFailed(f"it was stopped after {seconds:.0f} s", output)
        if status != 0:
            raise CommandFailed(f"it ended with status {status}", output)
        return output


def marked_pids(mark: str) -> list[int]:
    entry = f"{MARK}={mark}".encode()
    pids = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended meanwhile, or is another user's.
            if entry in (path / "environ").read_bytes().split(b"\0"):
                pids.append(int(path.name))
    return pids


def kill_marked(mark: str) -> None:
    """Goes on until two looks have found nothing, since a process shows no variables during an exec."""
    deadline = time.monotonic() + KILL_SECONDS
    empty_looks = 0
    while empty_looks < 2 and time.monotonic() < deadline:
        pids = marked_pids(mark)
        if not pids:
            empty_looks += 1
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)

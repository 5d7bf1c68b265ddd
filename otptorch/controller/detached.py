"""A detached run as the commands see it: starting it, taking it over, stopping it and waiting for it.

Its ledger is in one of these states:

    no run       It has no `RunRecord`. If a detached run has ended there, it has a `RunEnd`.
    guarded      A guardian's heartbeat keeps changing.
    unguarded    The run has not ended, but its guardian has gone or is silent. Its agents wait for another.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from otptorch.controller.guardian import BEAT_SECONDS, LOG_FILE, Heartbeat, RunEnd, end_run
from otptorch.journal import lock
from otptorch.journal.folder import RunFolderError
from otptorch.journal.journal import Journal
from otptorch.runtime.child import python_argv
from otptorch.runtime.identity import new_certificate
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.term import RunRecord

# A guardian that has not beaten for so long is taken to be lost. It must be well over the pause after which
# a controller checks its term (see term.py), or one that wakes up could act beside its successor.
SILENCE_SECONDS = 10.0
_LOOK_SECONDS = 0.1
_LOG_BYTES_SHOWN = 1 << 16


def unfinished_run(ledger: Ledger) -> RunRecord | None:
    """The record of the folder's detached run, or None if it has none or that has ended."""
    with suppress(OSError):
        if ledger.read(RunEnd) is None:
            return ledger.read(RunRecord)
    return None


def live_guardian(ledger: Ledger) -> Heartbeat | None:
    """A new beat of the run's guardian, or None if there is none within SILENCE_SECONDS.

    We watch it change, since neither clocks nor locks can be trusted to agree between hosts.
    """
    first = ledger.read(Heartbeat)
    if first and _is_known_to_be_gone(first) and not lock.is_held(ledger.folder.parent):
        return None
    for _ in range(round(SILENCE_SECONDS / _LOOK_SECONDS)):
        time.sleep(_LOOK_SECONDS)
        beat = ledger.read(Heartbeat)
        if beat == first:
            continue
        if beat is None or beat.has_left:
            return None
        return beat
    return None


def _is_known_to_be_gone(beat: Heartbeat) -> bool:
    """Whether this guardian has said that it left, or was on this host and runs no more."""
    if beat.has_left:
        return True
    if beat.host != socket.gethostname():
        return False
    with suppress(psutil.NoSuchProcess):
        guardian = psutil.Process(beat.pid)
        # Another process may have its pid by now. A start time moves a little when the clock is set.
        is_another = abs(guardian.create_time() - beat.created_at) > SILENCE_SECONDS
        return is_another or guardian.status() == psutil.STATUS_ZOMBIE
    return True


def detach(
    folder: Path, argv: Sequence[str], entry: str, *, controller_timeout: float, orphan_timeout: float
) -> int:
    """Start the run, or take over the one in `folder`. Returns the command's exit status.

    `entry` names the function that is a controller. Raises RunFolderError if the folder cannot be used.
    """
    folder = folder.absolute()
    ledger = Ledger(folder)
    words = [os.fsencode(word) for word in argv]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ledger.create()
        term = ledger.newest_term() + 1
        why = _check_takeover(ledger, words)
        if not ledger.claim_term(term):
            raise _in_use(folder, "")
        if not why:
            ledger.clear()
            certificate, key = new_certificate()
            run = RunRecord(
                run_id=Journal().run_id,
                first_term=term,
                argv=words,
                cwd=bytes(Path.cwd()),
                certificate=certificate,
                key=key,
                secret=secrets.token_bytes(32),
                controller_timeout=controller_timeout,
                orphan_timeout=orphan_timeout,
            )
            ledger.write(run)
        return _start_guardian(ledger, entry, term, why)
    except OSError as error:
        raise RunFolderError(
            f"Cannot write to {error.filename or folder} ({error.strerror}). Choose another run folder."
        ) from None


def _check_takeover(ledger: Ledger, words: list[bytes]) -> str:
    """What became of the controller of the folder's run, or nothing if a new run is to begin."""
    folder = ledger.folder.parent
    run = unfinished_run(ledger)
    if run is None:
        if lock.is_held(folder):
            raise _in_use(folder, "")
        return ""
    beat = live_guardian(ledger)
    if beat:
        raise _in_use(folder, f" on {beat.host}")
    if unfinished_run(ledger) is None:  # It has ended while we watched for a beat.
        return ""
    if (run.argv, run.cwd) != (words, bytes(Path.cwd())):
        command = os.fsdecode(b" ".join(run.argv))
        raise RunFolderError(
            f"{folder} has a detached run that has lost its controller. To take it over, run `otptorch "
            f"{command}` in {os.fsdecode(run.cwd)}. To end it, run `otptorch stop {folder}`."
        )
    last = ledger.read(Heartbeat)
    if last and last.has_left:
        return "had left its host"
    return "was lost, together with its guardian"


def _in_use(folder: Path, where: str) -> RunFolderError:
    return RunFolderError(
        f"Another controller{where} is using {folder}. Wait for it with `otptorch wait {folder}`, end it "
        f"with `otptorch stop {folder}`, or choose another run folder."
    )


def _start_guardian(ledger: Ledger, entry: str, term: int, why: str) -> int:
    """Start a guardian, and return 0 once its controller has started the tree.

    If the guardian ends first, show what they have written, and return the run's exit status.
    """
    folder = ledger.folder.parent
    reader, writer = os.pipe()
    with open(reader, "rb") as started, (folder / LOG_FILE).open("a+b") as log:  # noqa: PTH123
        log_start = log.seek(0, os.SEEK_END)
        try:
            subprocess.Popen(
                python_argv("otptorch.controller.guardian:begin", str(folder), entry, term, why, writer),
                pass_fds=[writer],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        finally:
            os.close(writer)
        # This is bounded by the spec's own limits on its start, and the pipe ends if the guardian does.
        if started.read(1):
            return 0
        log.seek(max(log_start, log.seek(0, os.SEEK_END) - _LOG_BYTES_SHOWN))
        sys.stderr.buffer.write(log.read())
    end = ledger.read(RunEnd)
    return end.status if end else 1


def make_way_for_foreground_run(folder: Path) -> None:
    """Raise RunFolderError if a detached run's ranks may still be training. Otherwise forget that run."""
    ledger = Ledger(folder)
    run = unfinished_run(ledger)
    with suppress(OSError):
        beat = ledger.read(Heartbeat)
        if run and beat and time.time() - beat.at < run.orphan_timeout:
            raise RunFolderError(
                f"{folder} has a detached run that has lost its controller. Take it over with the command "
                f"that started it, or end it with `otptorch stop {folder}`."
            )
        ledger.clear()


def abandon(ledger: Ledger) -> None:
    """End an unguarded run. Its agents find that in the ledger, and have their ranks save."""
    ledger.claim_term(ledger.newest_term() + 1)
    lock.break_open(ledger.folder.parent)
    end_run(ledger, RunEnd(1, "it was stopped while it had no controller"))


def wait_for_end(
    ledger: Ledger,
    run: RunRecord,
    deadline: float,
    say: Callable[[str], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> RunEnd | None:
    """Wait for the run's end, or return None at the `deadline` of the monotonic clock.

    A run that stays unguarded counts as ended once its agents must have given up. `say` shows the user a
    line, and `meanwhile` is called before each look at the ledger.
    """
    last = None
    silence = 0.0
    has_said = False
    while time.monotonic() < deadline:
        meanwhile()
        with suppress(OSError):
            if ledger.read(RunRecord) != run:
                return ledger.read(RunEnd) or RunEnd(1, "its exit status could not be recorded")
            beat = ledger.read(Heartbeat)
            silence = silence + _LOOK_SECONDS if beat == last else 0.0
            last = beat
        age = silence
        # The guardian's clock may differ from ours, so it is believed only once we have seen a silence.
        if last and silence > SILENCE_SECONDS:
            age = max(silence, time.time() - last.at)
        if age > run.orphan_timeout + BEAT_SECONDS:
            return RunEnd(
                1, f"it has had no controller for {run.orphan_timeout:g} s, so its agents have ended"
            )
        if silence > SILENCE_SECONDS and not has_said:
            say("The run has no controller. The command that started it takes it over, on any host.")
        has_said = silence > SILENCE_SECONDS
        time.sleep(_LOOK_SECONDS)
    return None

"""Making sure that a run leaves no job at a scheduler.

Before a run's first job at a scheduler, the controller writes a claim: a file in the run folder that says how
to find the run's jobs there. At the end it reaps what is left, and deletes the claim. If the controller is
killed, the claim remains, and `otptorch stop` or the next run in that folder reaps by it.
"""

import importlib
import itertools
import os
import re
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.booking import Scheduler
from otptorch.journal.events import AllocationsReaped
from otptorch.runtime.takeover.succession import Succession
from otptorch.tree.changes import Changes
from otptorch.tree.node import Shared

_REAP_SECONDS = 600.0
# A live controller touches its claims this often, and one that is older than the second counts as a
# dead one's.
_TOUCH_SECONDS = 10.0
STALE_SECONDS = 60.0


class Claim(msgspec.Struct):
    """How to find and remove one run's jobs at one scheduler. `tag` and `scope` are as for `Cluster.reap`."""

    # The allocator's class, as "module:name".
    scheduler: str
    tag: str
    scope: dict[str, str]
    # The controller's host. The controller touches the file while it lives, so other hosts can tell.
    host: str = ""

    async def reap(self, kind: type[Scheduler], file: Path | None) -> AllocationsReaped:
        """Remove the jobs, and then the claim's file. A failure is told in the result, and keeps the file."""
        count = 0
        error = f"no answer in {_REAP_SECONDS:g} s"
        with trio.move_on_after(_REAP_SECONDS):
            try:
                count = await kind.reap(self.tag, self.scope)
                error = ""
                if file:
                    file.unlink(missing_ok=True)
            except (AllocationError, OSError) as failure:
                error = str(failure)
        return AllocationsReaped(kind.__name__, self.tag, count, error)


class _BookingRecord(msgspec.Struct):
    """A job that may be at a scheduler, for the controller that takes a detached run over."""

    name: str
    scheduler: str
    scope: dict[str, str]


class _HeldClaim(NamedTuple):
    claim: Claim
    kind: type[Scheduler]
    # None in a run that has no folder.
    file: Path | None


class Claims:
    """A service of the tree. It runs every booking, and when they are over it looks for what they left."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._tag = f"otp-{re.sub('[^a-z0-9]+', '-', shared.journal.run_id)}"
        self._numbers = itertools.count(1)
        succession = shared.service(Succession)
        self._term = succession.term
        # What the names of our jobs begin with. Each controller of a run has its own, so that none recurs.
        self._prefix = self._tag
        # The jobs of earlier controllers that nobody has adopted: spares, and those that were still queued.
        self._strays: list[_BookingRecord] = []
        if self._term and self._term.earlier_controllers:
            self._prefix += f"-c{self._term.earlier_controllers + 1}"
            records = self._term.ledger.read_all(_BookingRecord)
            self._strays = [each for each in records if each.name not in succession.adopted_bookings]
        self._claims: list[_HeldClaim] = []
        self._running = 0
        self._booking_ended = Changes()
        shared.supervise("renewal of claims", self._touch_files)
        shared.spawn(self._sweep_at_the_end)

    def take_strays(self, cluster: Scheduler) -> list[str]:
        """The names of the jobs that earlier controllers have left at this scheduler, and nobody wants."""
        if not self._strays:
            return []
        place = _class_name(cluster), cluster.scope()
        taken = [each for each in self._strays if (each.scheduler, each.scope) == place]
        self._strays = [each for each in self._strays if each not in taken]
        return [each.name for each in taken]

    def start(
        self, cluster: Scheduler, booking: Callable[[str, str], Awaitable[None]], name: str = ""
    ) -> None:
        """Run `booking(tag, name)`, once a claim for its scheduler has been written.

        Without `name`, the booking gets a new one.
        """
        claim = Claim(_class_name(cluster), self._tag, cluster.scope(), socket.gethostname())
        name = name or f"{self._prefix}-{next(self._numbers)}"
        if self._term:
            with suppress(OSError):
                self._term.ledger.write(_BookingRecord(name, claim.scheduler, claim.scope), name)
        if all(claim != held.claim for held in self._claims):
            self._claims.append(_HeldClaim(claim, type(cluster), self._write(claim)))
        self._running += 1
        self._shared.spawn(self._run, booking, name)

    def _write(self, claim: Claim) -> Path | None:
        """Write the next claim's file, if the run has a folder, and return its path."""
        folder = self._shared.journal.folder
        if folder is None:
            return None
        file = folder / "claims" / f"{self._tag}-{len(self._claims)}.json"
        with suppress(OSError):  # A full disk must not stop the job. Agents end by themselves.
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(msgspec.json.encode(claim))
        return file

    async def _run(self, booking: Callable[[str, str], Awaitable[None]], name: str) -> None:
        try:
            await booking(self._tag, name)
        finally:
            if self._term:
                self._term.ledger.remove(_BookingRecord, name)
            self._running -= 1
            self._booking_ended.notify()

    async def _touch_files(self) -> None:
        while True:
            await trio.sleep(_TOUCH_SECONDS)
            for path in [held.file for held in self._claims if held.file]:
                with suppress(OSError):
                    await trio.to_thread.run_sync(os.utime, path, abandon_on_cancel=True)

    async def _sweep_at_the_end(self) -> None:
        """When the tree ends, wait for every booking to be given back, and reap whatever is left."""
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                # This wait ends, since each booking has a timeout on its own clean-up.
                await self._booking_ended.until(lambda: not self._running)
                for claim, kind, file in self._claims:
                    outcome = await claim.reap(kind, file)
                    if outcome.error:
                        outcome.path = "."
                        self._shared.journal.emit(outcome)


def _class_name(cluster: Scheduler) -> str:
    """The name by which another process can import this scheduler's class, as "module:name"."""
    return f"{type(cluster).__module__}:{type(cluster).__qualname__}"


def claims_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("claims/*.json"))


def recent_claimant(folder: Path) -> str | None:
    """The host of a controller that has touched its claims a moment ago, if there is one.

    The run folder's lock would tell the same, but a lock may not reach from one host to another.
    """
    for file in claims_in(folder):
        with suppress(OSError, ValueError):
            if time.time() - file.stat().st_mtime < STALE_SECONDS:
                return _read(file).host
    return None


def _read(file: Path) -> Claim:
    return msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=Claim)


async def reap_claims(folder: Path) -> list[AllocationsReaped]:
    """Remove what killed controllers left. The caller holds the folder's lock."""
    outcomes = []
    for file in claims_in(folder):
        try:
            if file.stat().st_uid != os.geteuid():  # It names code to import, and maybe a program to run.
                raise PermissionError("it belongs to another user")
            claim = _read(file)
            module, _, name = claim.scheduler.partition(":")
            kind = getattr(importlib.import_module(module), name)
        except (OSError, ValueError, ImportError, AttributeError, msgspec.DecodeError) as error:
            tag = file.stem.rpartition("-")[0]
            outcomes.append(AllocationsReaped("the scheduler", tag, 0, f"cannot use {file}: {error}"))
        else:
            outcomes.append(await claim.reap(kind, file))
    return outcomes

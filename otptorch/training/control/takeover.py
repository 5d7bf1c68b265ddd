"""A training job's part in a takeover: what it records for the next controller, and how it goes on.

As the job's tree boots, each replica whose ranks live on is added to the roster, but nothing is heard from
it. Once all have been, the roster is rebuilt in one step, and `is_over` is set. Only then do other replicas
start. The rules for the roster are in protocol/takeover.py.
"""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from otptorch.journal import events
from otptorch.runtime.takeover.succession import Succession
from otptorch.training.protocol import messages
from otptorch.training.protocol.takeover import Milestones, TookOver, Transcripts
from otptorch.tree.node import Context

# How often the learned hang deadline is compared with the record.
_RECORD_SECONDS = 5.0


class JobRecord(msgspec.Struct, frozen=True):
    """What a later controller needs to know of one attempt of a job, and cannot learn from its ranks."""

    attempt: int = 0
    milestones: Milestones | None = None
    rescue_folder: str | None = None
    # The Lighthouse's address, which its replacement must take too.
    lighthouse: str = ""
    # The hang deadline that was learned from the job's steps. The default may be too short for them.
    deadline: float = 0.0


class JobTakeover:
    """Owns a job's `record` in the run's ledger, and `is_over`, for which its replicas wait.

    In a run that is not detached, `term` is None: the takeover is over from the start, and nothing is
    recorded.
    """

    def __init__(self, context: Context) -> None:
        self.term = context.shared.service(Succession).term
        self.is_over = trio.Event()
        self.record = JobRecord(context.attempt)
        self._context = context
        # The last steps whose numbers and whose checkpoint the journal has, so that neither is told twice.
        self._logged_step = 0
        self._saved_step = 0
        earlier = self.term.ledger.read(JobRecord, context.path) if self.term else None
        if earlier and context.is_resumed and earlier.attempt == context.attempt:
            self.record = earlier
        elif earlier:  # A job keeps its rescue folder when it is restarted.
            self.record = JobRecord(context.attempt, rescue_folder=earlier.rescue_folder)
        if not context.is_resumed:
            self.is_over.set()

    def note(self, **changes: object) -> None:
        """Change the record. It is written before this returns, and only if it differs."""
        record = msgspec.structs.replace(self.record, **changes)
        if self.term and record != self.record:
            with suppress(OSError):  # The next change, or `keep_noting`, tries again.
                self.term.ledger.write(record, self._context.path)
                self.record = record

    async def keep_noting(self, deadline: Callable[[], float]) -> None:
        """Keep the hang deadline in the record. It creeps up, so only a rise of 10% is written."""
        while True:
            await trio.sleep(_RECORD_SECONDS)
            if deadline() > 1.1 * self.record.deadline:
                self.note(deadline=deadline())

    def event(self, transcripts: dict[int, Transcripts]) -> TookOver:
        """What the roster is rebuilt from: the transcripts, and the job's progress in the journal."""
        past, path = self._context.shared.past, self._context.path
        progress: list[events.StepCommitted | events.Restored] = [
            *past.latest_beneath(events.SnapshotRestored, path),
            *past.latest_beneath(events.StepCommitted, path),
            *past.latest_beneath(events.CheckpointRestored, path),
        ]
        newest = max(progress, key=lambda event: event.seq, default=None)
        saves: list[events.CheckpointSaved | events.CheckpointRestored] = [
            *past.latest_beneath(events.CheckpointSaved, path),
            *past.latest_beneath(events.CheckpointRestored, path),
        ]
        self._saved_step = max((save.step for save in saves), default=0)
        logged = past.latest(events.NumbersLogged, path)
        self._logged_step = logged.step if logged else 0
        return TookOver(
            self.term.earlier_controllers if self.term else 0,
            transcripts,
            self.record.milestones,
            step=newest.step if newest else 0,
            round=newest.round if isinstance(newest, events.StepCommitted) else 0,
            saved_step=self._saved_step,
        )

    def missed_events(self, replica: Context, unheard: list[object]) -> list[events.Event]:
        """What a rank has said while no controller listened, as the events that the journal lacks.

        An agent learns a second or two late what has been written, so the first of these may be there too.
        """
        past = self._context.shared.past
        known = past.latest(events.StepCommitted, replica.path)
        known_step = known.step if known and known.attempt == replica.attempt else 0
        missed: list[events.Event] = []
        for message in unheard:
            match message:
                case messages.Committed(step=step) | events.StepCommitted(step=step) if step <= known_step:
                    # The journal has this step, and so also whatever the rank said before it.
                    missed.clear()
                case messages.Committed():
                    missed += filter(None, [message.event()])
                    for step, numbers in message.logged.items():
                        if step > self._logged_step:
                            missed.append(events.NumbersLogged(step, dict(numbers)))
                case events.NumbersLogged(step=step) if step <= self._logged_step:
                    pass
                case messages.Saved(step, folder, seconds) if step > self._saved_step:
                    missed.append(events.CheckpointSaved(step, folder, seconds))
                case events.Event():
                    missed.append(message)
        # Every replica reports the same means, and the journal has them once.
        steps = [event.step for event in missed if isinstance(event, events.NumbersLogged)]
        self._logged_step = max([self._logged_step, *steps])
        return missed

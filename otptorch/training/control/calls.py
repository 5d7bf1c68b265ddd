"""Calling a job's trainer from the controller's process, as in `tree["job"].trainer.weights.call_one()`.

A call goes to every replica as a notice. The next sync at which all have heard of it makes it due, and each
then runs the endpoint before its next step. So a call that changes the state changes it alike everywhere.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import trio

from otptorch.actors.errors import ActorDied
from otptorch.actors.transport.exceptions import rebuild_exception
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.roster import LiveRoster
from otptorch.training.protocol import messages, takeover
from otptorch.training.protocol.membership import Standing

# So many calls may await their answers at once. Further callers wait their turn.
_MAILBOX = 64


@dataclass(eq=False)
class _OpenCall:
    """One call, from when it is sent until no replica can need to be told of it again."""

    message: messages.TrainerCall
    # The first word that it has been made, which says who answers, and that answer.
    made: messages.CallMade | None = None
    answer: messages.CallMade | None = None
    # This is set once the caller has its answer, or can never have one.
    is_settled: trio.Event = field(default_factory=trio.Event)
    # A call of an earlier controller has no caller, so it is settled even before it has been made.
    is_inherited: bool = False


class TrainerCalls:
    """Owns one job's open calls, numbers them, and decides when each caller has waited long enough."""

    def __init__(self, path: str, roster: LiveRoster) -> None:
        self._path = path
        self._roster = roster
        self._mailbox = trio.Semaphore(_MAILBOX)
        self._last_number = 0
        # A call is kept until a later step has been committed, since the one that it followed may be lost.
        self._open: dict[int, _OpenCall] = {}
        self._is_closed = False

    async def call(self, endpoint: str, args: Any, kwargs: Any, *, wants_result: bool) -> Any:
        """Send a call to every replica, and wait for the answer.

        Raises what the endpoint raised, as an ActorError, or ActorDied if no answer can come.
        """
        arguments = cloudpickle.dumps((args, kwargs))
        if len(arguments) > messages.CALL_BYTES:
            raise ValueError(
                f"The arguments of {endpoint}() are over {messages.CALL_BYTES >> 20} MiB. "
                "Write them to a file, and pass its path."
            )
        await self._mailbox.acquire()
        self._last_number += 1
        call = _OpenCall(messages.TrainerCall(self._last_number, endpoint, arguments, wants_result))
        self._open[self._last_number] = call
        for attempt in self._roster.attempts.values():
            if self._roster.entry(attempt).standing in (Standing.JOINED, Standing.ADMITTED):
                attempt.group.members[0].tell(call.message)
        self.review()
        await call.is_settled.wait()
        if call.answer is None and call.made:
            raise ActorDied(f"{self._path}/replica-{call.made.answerer}", "died before it answered")
        if call.answer is None:
            raise ActorDied(self._path, "has ended its training")
        if call.answer.error:
            raise rebuild_exception(self._path, endpoint, pickle.loads(call.answer.error))
        return pickle.loads(call.answer.result) if call.answer.result else None

    def take_over(self, event: takeover.TookOver) -> None:
        """Reopen an earlier controller's calls. Their callers are gone, but all replicas must make them, or
        none.
        """
        calls = takeover.known_calls(event)
        self._last_number = event.last_number(calls[-1].number if calls else 0)
        for call in calls:
            self._open[call.number] = _OpenCall(call, is_inherited=True)
            self._open[call.number].is_settled.set()
        made = max(event.said(messages.CallMade), key=lambda each: each.number, default=None)
        for call in calls:
            if made and call.number <= made.number:
                self._open[call.number].made = messages.CallMade(call.number, made.step, made.answerer)
        for replica, transcripts in event.transcripts.items():
            for message in takeover.missing_calls(transcripts[0], calls):
                self._roster.attempts[replica].group.members[0].tell(message)

    def tell(self, joiner: ReplicaAttempt) -> None:
        """Send a replica that joins the calls that are open, since none is due until all have heard of it."""
        for call in self._open.values():
            joiner.group.members[0].tell(call.message)

    def hear(self, replica: int, made: messages.CallMade) -> None:
        """That replica has made a call. One that wants a result is answered only by the replica chosen for
        that.
        """
        call = self._open.get(made.number)
        if call:
            call.made = messages.CallMade(made.number, made.step, made.answerer)
            # Calls are made in order, so the earlier ones have been made too, though we never heard of it.
            for number, earlier in self._open.items():
                if earlier.is_inherited and number < made.number:
                    earlier.made = call.made
            if not call.is_settled.is_set() and (replica == made.answerer or not call.message.wants_result):
                call.answer = made
            self.review()

    def close(self) -> None:
        """The job has ended, so fail the calls that still wait."""
        self._is_closed = True
        self.review()

    def review(self) -> None:
        """Wake the callers who need wait no longer, and drop the calls that can no longer be lost.

        Call it when a step has been committed, or an attempt has ended.
        """
        machine = self._roster.machine
        for number, call in list(self._open.items()):
            is_lost = call.made is not None and call.made.answerer not in machine.members
            if (call.answer or is_lost or self._is_closed) and not call.is_settled.is_set():
                call.is_settled.set()
                self._mailbox.release()
            if call.is_inherited and not call.made:
                continue
            if call.is_settled.is_set() and (call.made is None or machine.step > call.made.step):
                del self._open[number]


class TrainerEndpoint:
    """One endpoint of the object that the training function gave to `replica.serve`.

    Both verbs raise ActorError if it raises, and ActorDied if training ends before it is called.
    """

    def __init__(self, calls: Callable[[], TrainerCalls], name: str) -> None:
        self._calls = calls
        self._name = name

    async def call_one(self, *args: Any, **kwargs: Any) -> Any:
        """Run it on all replicas, and return one's result. Raises ActorDied if that one dies just then."""
        return await self._calls().call(self._name, args, kwargs, wants_result=True)

    async def broadcast(self, *args: Any, **kwargs: Any) -> None:
        """Run it on all replicas, and return once any of them has."""
        await self._calls().call(self._name, args, kwargs, wants_result=False)


class TrainerHandle:
    """A job's trainer, as `tree["job"].trainer` gives it. Each attribute is a `TrainerEndpoint`."""

    def __init__(self, calls: Callable[[], TrainerCalls]) -> None:
        self._calls = calls

    def __getattr__(self, name: str) -> TrainerEndpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        return TrainerEndpoint(self._calls, name)

"""A stand-in for a detached run's agents and ledger, and for the controller that takes over from them."""

from collections import defaultdict

from otptorch.journal.events import CheckpointRestored, CheckpointSaved, Restored, StepCommitted
from otptorch.runtime.takeover.transcript import Transcript, topic_of
from otptorch.training.protocol import membership, messages, takeover

FAULTS_WITHOUT_A_CONTROLLER = {"kill", "lost_host", "failed_collective", "failed_heal", "hang", "partition"}
FAULTS_WITHOUT_A_CONTROLLER |= {"mid_snapshot"}


class Takeovers:
    """Keeps what outlasts a controller, kills the controller, and starts the next from what it kept."""

    def __init__(self, world):
        self.is_controller_down = False
        self._world = world
        self._count = 0
        # All messages of each rank, in both directions. They are compacted only if a takeover comes.
        self._messages = defaultdict(list)
        self._lost = set()
        self._deferred = []
        self._last_call = 0
        # What the journal has.
        self._step = self._saved_step = 0

    def record(self, rank, message):
        """The rank's agent passes this on, in either direction."""
        self._messages[rank].append(message)
        return message

    def _transcript_of(self, rank):
        transcript = Transcript()
        for message in self._messages[rank]:
            transcript.add(topic_of(message), message)
        return transcript.messages()

    def journal(self, event):
        if isinstance(event, StepCommitted | Restored):
            self._step = event.step
        if isinstance(event, CheckpointSaved | CheckpointRestored):
            self._saved_step = max(self._saved_step, event.step)

    def next_call(self):
        self._last_call += 1
        return self._last_call

    def lose_host(self, attempt):
        self._lost.add(attempt)

    def defer(self, event, *arguments):
        """If the controller is down, keep this event for the next one, and return True."""
        if self.is_controller_down:
            self._deferred.append((event, arguments))
        return self.is_controller_down

    def kill_controller(self):
        """Of the orders on their way to each rank, any number of the last are lost."""
        world = self._world
        self.is_controller_down = True
        for attempt in world.attempts.values():
            for rank in attempt.ranks:
                for _ in range(world.chance.randint(0, len(rank.from_roster))):
                    world.seen["lost order"] += 1
                    if isinstance(rank.from_roster.pop(), messages.Release):
                        attempt.is_released = False
        world.soon(self._take_over, world.chance.choice([0, 3, 30]))

    def _take_over(self, delay):
        world = self._world
        ranks = [rank for attempt in world.attempts.values() if attempt.is_alive for rank in attempt.ranks]
        if delay or any(rank.from_roster for rank in ranks):
            world.soon(self._take_over, max(0, delay - 1))
            return
        self.is_controller_down = False
        self._count += 1
        for attempt in [each for each in world.attempts.values() if each in self._lost]:
            world.seen["lost between controllers"] += 1
            world.remove(attempt, has_returned=False)
        transcripts = {
            replica: [self._transcript_of(rank) for rank in attempt.ranks]
            for replica, attempt in world.attempts.items()
        }
        milestones = world.roster.milestones
        event = takeover.TookOver(self._count, transcripts, milestones, self._step, 0, self._saved_step)
        world.roster = world.new_roster()
        for replica in transcripts:
            world._tell_roster(membership.AttemptStarted(replica))
        self._repeat_calls(event)
        dissolutions = world.seen["Dissolve"]
        world._tell_roster(event)
        world.seen["quorum outlives a controller"] += world.roster.is_training and (
            world.seen["Dissolve"] == dissolutions
        )
        deferred, self._deferred = self._deferred, []
        for each, arguments in deferred:
            world.soon(each, *arguments)

    def _repeat_calls(self, event):
        """As `TrainerCalls` does. A call that no agent has had is lost with its caller."""
        world = self._world
        calls = takeover.known_calls(event)
        world._calls[:] = [call for call in world._calls if call in calls or self._was_made(call)]
        self._last_call = event.last_number(calls[-1].number if calls else 0)
        for replica, transcripts in event.transcripts.items():
            for call in takeover.missing_calls(transcripts[0], calls):
                world._send_to_ranks(world.attempts[replica], call, 0)

    def _was_made(self, call):
        ranks = [rank for attempt in self._world.attempts.values() for rank in attempt.ranks]
        return any(call.number <= rank.machine.progress.calls for rank in ranks)

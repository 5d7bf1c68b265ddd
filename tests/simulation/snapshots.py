"""Stand-ins for the agents' memory and for a rank's copying, round the real rules of snapshots."""

from collections import defaultdict
from typing import NamedTuple

from otptorch.journal.events import QuorumChanged, SnapshotsStarted
from otptorch.training.protocol import actions, snapshots
from otptorch.training.protocol.snapshots import SlotLabel, SlotTurns, Vote, block_name
from tests.simulation.checks import require


class Moment:
    """Anything else may happen before the rank goes on."""


class Block(NamedTuple):
    generation: int
    label: SlotLabel | None = None
    share: object = None


class Memory:
    """The blocks of all hosts. Each rank has a host of its own, and its second one is the next rank's."""

    def __init__(self, world):
        self._world = world
        self._hosts = defaultdict(dict)
        self._oldest = 0
        # The attempts that have made a snapshot whole or resumed from one, and the newest such.
        self._relied_on = {}

    def hosts_of(self, rank):
        ranks = self._world.shape.ranks
        return (rank.replica, rank.number), (rank.replica, (rank.number + 1) % max(ranks, 2))

    def note(self, event):
        """The controller has journalled this."""
        self._oldest = max(self._oldest, snapshots.outdated_before(event) or 0)
        if isinstance(event, QuorumChanged) and len(event.participants) > 1:
            require(self._newest() is None, "a snapshot from before a comparison could be resumed from")
            self._relied_on.clear()

    def lose(self, host):
        self._hosts.pop(host, None)
        self._relied_on.clear()

    def _newest(self, checkpoint_step=0):
        blocks = [block for host in self._hosts.values() for block in host.values()]
        found = [
            (each.share, each.label) for each in blocks if each.label and each.generation >= self._oldest
        ]
        return snapshots.newest_snapshot(found, self._world.shape.ranks, checkpoint_step)

    def map(self, rank, quorum):
        own = self._hosts[self.hosts_of(rank)[0]]
        for name in (block_name(rank.replica, rank.number, slot) for slot in range(2)):
            if name in own and own[name].generation >= self._oldest:
                own[name] = own[name]._replace(generation=quorum)

    def write(self, rank, host, name, share=None):
        """Without a `share`, only the label is cleared."""
        label = SlotLabel(name, rank.number, 0) if share else None
        self._hosts[host][name.block(rank.number)] = Block(name.quorum, label, share)
        newest, relied_on = self._newest(), self._relied_on.get(rank.attempt)
        is_kept = relied_on is None or (newest is not None and newest.name >= relied_on)
        require(is_kept, "a death now would leave no whole snapshot")
        if newest and newest.name == name:
            self._relied_on[rank.attempt] = name

    def to_resume_from(self, attempt):
        """A snapshot's name and its shares, or None."""
        newest = self._newest(self._world.roster.checkpoint_step)
        if newest is None:
            return None
        shares = [places[0] for _, places in newest.shares]
        require(len({each.progress.step for each in shares}) == 1, "a snapshot is of several steps")
        self._relied_on[attempt] = newest.name
        return newest.name, shares


class Taker:
    """As state/snapshots/taking.py. A rank is now and then unready, slow or without room."""

    def __init__(self, rank):
        self.turns = SlotTurns(rank.replica)
        self.is_doomed = False
        self._rank = rank
        self._has_written = self._is_sending = False
        self._reported = None

    def before_step(self, copy):
        """`copy` gives the rank's share."""
        rank, turns = self._rank, self.turns
        world, machine = rank.world, rank.machine
        if not turns.is_time_to_meet(
            machine.quorum_number, rank.progress.saved_step, is_alone=machine.is_alone
        ):
            return
        vote = Vote(
            has_missed=not self._has_written,
            is_sending=self._is_sending,
            wait=world.chance.random() < 0.05,
            interval=world.chance.random() < 0.8,
        )
        # All that counts is that the ranks get the same numbers, so sums stand in for the greatest.
        name = turns.decide(Vote(*(yield actions.Tally(vote))), rank.progress.step)
        if turns.whole and turns.whole.quorum == turns.quorum != self._reported:
            self._reported = turns.quorum
            yield actions.Send(SnapshotsStarted(turns.whole.step, turns.quorum, True))
        if name is None:
            return
        self._has_written = False
        if world.chance.random() < 0.05:
            return
        own, second = world.memory.hosts_of(rank)
        world.memory.map(rank, name.quorum)
        world.memory.write(rank, own, name)
        if self.is_doomed:
            world.seen["death in a snapshot"] += 1
            world._fault_kill(rank.attempt)
        yield Moment()
        share = copy()
        world.memory.write(rank, own, name, share)
        self._has_written = self._is_sending = True
        world.soon(self._send, second, name, [None, share])

    def _send(self, host, name, parts):
        world = self._rank.world
        if self._rank.attempt.is_alive:
            world.memory.write(self._rank, host, name, parts[0])
            self._is_sending = len(parts) > 1
            if self._is_sending:
                world.soon(self._send, host, name, parts[1:])

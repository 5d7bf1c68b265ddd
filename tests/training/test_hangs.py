"""The hang watch's deadlines, on a mock clock. Ranks here are stand-ins; test_faults.py has real ones."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio

from otptorch.runtime import wire
from otptorch.runtime.debuggers import Debuggers
from otptorch.runtime.remote_pdb import PdbEntered
from otptorch.training import Timeouts
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.faults import Injector
from otptorch.training.control.hangs import HangWatch
from otptorch.training.protocol.membership import RosterEntry, Standing
from otptorch.training.protocol.messages import Pulse
from otptorch.training.protocol.script_roster import ScriptRoster


class StandInHost:
    async def is_cut_off(self, *, quiet):
        return False


class StandInRank:
    alive = True
    host = StandInHost()

    def __init__(self, replica, rank):
        self.path, self.rank, self.pulse = f"{replica}/{rank}", rank, Pulse()
        self.events = []
        self.emit = self.events.append

    async def inspect(self, *, stack):
        return wire.Inspected(0, stack="a stack")

    def set(self, **fields):
        self.pulse = replace(self.pulse, **fields)


class StandInJob:
    def __init__(self, nursery, replicas, ranks, *, plain=False, can_mark=True, **timeouts):
        self.convicted, self.spared = [], []
        self.ranks = [[StandInRank(replica, rank) for rank in range(ranks)] for replica in range(replicas)]
        self.all = [rank for members in self.ranks for rank in members]
        # This is also the watch's roster. Its entries are those of a real machine.
        self.machine = ScriptRoster(replicas, 1, ranks)
        self.machine.step = 1
        self.members = set()
        self.attempts = {}
        for replica, members in enumerate(self.ranks):
            self.attempts[replica] = ReplicaAttempt(replica, SimpleNamespace(members=members), print)
            self.machine.entries[replica] = RosterEntry(replica, Standing.ADMITTED, quorum=1)
        self.debuggers = Debuggers()
        self.watch = HangWatch(self, Timeouts(**timeouts), self.debuggers, plain=plain, can_mark=can_mark)
        nursery.start_soon(self.watch.run)

    def entry(self, attempt):
        return self.machine.entries[attempt.replica]

    def is_running(self, attempt):
        return attempt.replica in self.attempts

    def handle(self, stalled):
        verdicts = self.convicted if stalled.cause else self.spared
        verdicts.append(f"{stalled.replica}/{stalled.rank}")

    def hold_the_state(self):
        for entry in self.machine.entries.values():
            entry.step = 1

    async def wait(self, seconds):
        for _ in range(seconds):
            for rank in self.all:
                self.watch.hear(rank, rank.pulse)
            await trio.sleep(1)
        return sorted(set(self.convicted))

    async def train(self, steps, seconds):
        for step in range(1, steps + 1):
            for rank in self.all:
                rank.set(progress=step, stepped=True, collectives={"0": step})
            assert await self.wait(seconds) == []


@pytest.mark.parametrize(("step_seconds", "deadline"), [(1, 60), (30, 300)])
async def test_the_deadline_is_learned_from_the_longest_step(nursery, autojump_clock, step_seconds, deadline):
    job = StandInJob(nursery, 2, 1)
    await job.train(5, step_seconds)
    job.ranks[0][0].set(waiting=True)
    assert await job.wait(deadline - 15) == []
    assert await job.wait(30) == ["1/0"]


@pytest.mark.parametrize("hang", [None, 20])
async def test_a_slow_first_step_gets_the_start_up_allowance_and_no_more(nursery, autojump_clock, hang):
    job = StandInJob(nursery, 2, 1, hang=hang)
    job.ranks[0][0].set(waiting=True, stepped=True)
    assert await job.wait(1700) == []
    assert await job.wait(200) == ["1/0"]


async def test_the_watch_outlives_an_attempt_that_ends_while_it_is_inspected(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1, hang=20)
    await job.train(3, 1)
    silent = job.all.pop()

    async def end_meanwhile(*, stack):
        job.watch.forget([silent])
        del job.attempts[1], job.machine.entries[1]
        return wire.Inspected(0)

    silent.inspect = end_meanwhile
    job.ranks[0][0].set(waiting=True)
    assert await job.wait(30) == [] and list(job.attempts) == [0]
    job.ranks[0][0].set(waiting=False)
    assert await job.wait(30) == ["0/0"]


async def test_a_slow_section_gets_its_allowance_and_teaches_nothing(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1)
    await job.train(3, 1)
    job.ranks[0][0].set(waiting=True)
    job.ranks[1][0].set(allowance=900)
    assert await job.wait(800) == []
    job.ranks[1][0].set(allowance=None)
    assert await job.wait(70) == ["1/0"]


async def test_time_in_the_debugger_counts_against_no_rank_and_teaches_nothing(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 2)
    await job.train(3, 1)
    job.ranks[0][0].set(waiting=True)
    job.debuggers.hear(job.ranks[1][0], PdbEntered("train.py:7"))
    assert await job.wait(300) == []
    job.debuggers.forget(job.ranks[1][0])
    job.debuggers.hear(StandInRank(9, 0), PdbEntered("another job's rank"))
    assert await job.wait(30) == []
    assert await job.wait(45) != []


async def test_a_fault_for_a_missing_rank_names_the_replica_that_it_defaults_to(nursery):
    injector = Injector(StandInJob(nursery, 3, 2), 2, plain=False, takes_snapshots=True)
    with pytest.raises(LookupError, match="No rank 5 of replica 2 is running"):
        injector.inject("kill", None, 5)


async def test_a_rank_that_waits_for_its_sibling_who_waits_for_a_hung_peer_is_innocent(
    nursery, autojump_clock
):
    job = StandInJob(nursery, 2, 2, hang=20)
    await job.train(3, 1)
    job.ranks[0][0].set(waiting=True)
    job.ranks[0][1].set(collectives={"0": 4})
    job.ranks[1][1].set(collectives={"0": 4})
    assert await job.wait(30) == ["1/0"]


async def test_in_a_chain_of_groups_the_culprit_is_the_one_who_waits_for_nobody(nursery, autojump_clock):
    job = StandInJob(nursery, 1, 3, plain=True, hang=20)
    await job.train(5, 1)
    for rank, counts in zip(job.all, [{"ab": 2}, {"ab": 1, "bc": 2}, {"bc": 1}], strict=True):
        rank.set(collectives={"0": 5} | counts)
    assert await job.wait(30) == ["0/2"]


async def test_a_plain_script_is_left_alone_until_someone_waits(nursery, autojump_clock):
    job = StandInJob(nursery, 1, 2, plain=True)
    await job.train(5, 1)
    assert await job.wait(4000) == []
    job.all[0].set(collectives={"0": 6})
    assert await job.wait(250) == []


async def test_a_rank_may_fetch_data_while_the_rest_wait_at_the_first_barrier(nursery, autojump_clock):
    job = StandInJob(nursery, 1, 2, plain=True, hang=20)
    job.all[0].set(collectives={"0": 0})
    job.all[1].set(collectives={"0": 1})
    assert await job.wait(1700) == []
    assert await job.wait(200) == ["0/0"]


async def test_in_a_pipeline_the_culprit_is_the_one_outside_a_collective(nursery, autojump_clock):
    job = StandInJob(nursery, 1, 3, plain=True, hang=20)
    await job.train(5, 1)
    for rank, count in zip(job.all, [12, 15, 11], strict=True):  # The middle stage both sends and receives.
        rank.set(collectives={"0": count}, communicating=rank is not job.all[1])
    assert await job.wait(30) == ["0/1"]


async def test_scripts_that_all_evaluate_at_once_get_longer(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1, can_mark=False, hang=20)
    await job.train(3, 1)
    assert await job.wait(190) == []
    assert await job.wait(20) == ["0/0", "1/0"]


async def test_a_timeout_that_the_script_chose_is_honoured(nursery, autojump_clock):
    job = StandInJob(nursery, 1, 2, plain=True)
    await job.train(5, 1)
    job.all[0].set(collectives={"0": 6}, patience=1000)
    assert await job.wait(990) == []
    assert await job.wait(20) == ["0/1"]


@pytest.mark.parametrize(("first_step", "allowed"), [(1, 20), (6, 60)])
async def test_a_newcomer_that_hangs_in_its_first_step_does_not_get_all_of_its_startup(
    nursery, autojump_clock, first_step, allowed
):
    job = StandInJob(nursery, 2, 1, hang=10, startup=600)
    veteran, newcomer = job.all
    veteran.set(progress=1)
    await job.wait(first_step)
    veteran.set(progress=2, stepped=True, waiting=True)
    newcomer.set(progress=1)
    assert await job.wait(allowed - 7) == []
    assert await job.wait(9) == [newcomer.path]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_the_last_holders_are_spared_a_learned_deadline_and_told_to_save_once(
    nursery, autojump_clock, replicas
):
    job = StandInJob(nursery, replicas, 2)
    job.hold_the_state()
    await job.train(3, 1)
    for ranks in job.ranks:  # Each rank 0 evaluates, and they begin a moment apart.
        ranks[1].set(collectives={"0": 4})
        ranks[0].set(progress=4)
        await job.wait(3)
    evaluating = [ranks[0].path for ranks in job.ranks]
    assert await job.wait(1700) == [] and job.spared == evaluating
    assert [event.event for event in job.all[0].events] == ["hang_suspected"]
    assert await job.wait(200) == evaluating


async def test_a_holder_whose_peer_waits_with_the_same_step_is_not_spared(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1)
    job.hold_the_state()
    await job.train(3, 1)
    job.ranks[0][0].set(waiting=True)
    assert await job.wait(70) == ["1/0"] and job.spared == []


async def test_after_the_loop_a_rank_may_stand_still_for_the_start_up_allowance(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1, hang=3, startup=100)
    await job.train(3, 1)
    for entry in job.machine.entries.values():
        entry.standing = Standing.RELEASED
    assert await job.wait(90) == []
    job.all[0].set(progress=4)
    assert await job.wait(20) == ["1/0"]


async def test_an_injected_hang_that_strikes_after_the_loop_is_found_as_soon_as_any(nursery, autojump_clock):
    job = StandInJob(nursery, 2, 1, hang=3, startup=100)
    await job.train(3, 1)
    job.attempts[0].doomed_at = trio.current_time()
    for entry in job.machine.entries.values():
        entry.standing = Standing.RELEASED
    assert await job.wait(6) == ["0/0"]

"""Random trees in which everything happens at once. Times are whole seconds, so that they often coincide."""

import itertools
import math
import random
from contextlib import suppress

import pytest
import trio
import trio.testing

import otptorch as otp

STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]
CALM = 20  # From this time on, workers behave.


@pytest.fixture
def for_seeds(monkeypatch):
    """Runs `await scenario(rng)` on a mock clock for each seed. The seed also fixes Trio's own choices."""
    monkeypatch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)

    def run(scenario, count):
        results = []
        for seed in range(count):
            monkeypatch.setattr("trio._core._run._r", random.Random(seed))
            clock = trio.testing.MockClock(autojump_threshold=0)
            try:
                results.append(trio.run(scenario, random.Random(seed), clock=clock))
            except BaseException as error:
                error.add_note(f"with seed {seed}")
                raise
        return results

    return run


class Storm:
    """A random tree of unreliable workers, which note every broken promise in `violations`."""

    def __init__(self, rng, *, stubborn=False, interrupt=False):
        self.rng = rng
        self.stubborn = stubborn  # Whether some workers outlast their grace.
        self.interrupt = interrupt
        self.interrupted = False
        self.tree = None
        self.live = set()
        self.violations = []
        self.specs = {}
        self.requested = set()  # Paths whose place and state a request may have changed.
        self.starts = 0
        self._numbers = itertools.count()
        self.spec = self.supervisor("root", depth=2)

    def options(self, auto_shutdown):
        restart = self.rng.choice(["permanent", "permanent", "transient", "temporary"])
        allowed = restart != "permanent" and auto_shutdown != "never"
        return {"restart": restart, "significant": allowed and self.rng.random() < 0.2}

    def supervisor(self, path, depth, **options):
        rng = self.rng
        auto_shutdown = rng.choice(["never", "any_significant", "all_significant"])
        children = []
        for _ in range(rng.randint(2, 4)):
            below, chosen = f"{path}/c{next(self._numbers)}", self.options(auto_shutdown)
            nested = depth and rng.random() < 0.3
            children.append(
                self.supervisor(below, depth - 1, **chosen) if nested else self.worker(below, **chosen)
            )
        self.specs[path] = otp.Supervisor(
            path.rpartition("/")[2],
            children,
            strategy=rng.choice(STRATEGIES if path == "root" else [*STRATEGIES, *STRATEGIES, "escalate"]),
            max_restarts=rng.choice([4, 100, 100] if path == "root" else [0, 2, 100]),
            auto_shutdown=auto_shutdown,
            backoff=rng.choice([None, otp.Backoff(1, 4, jitter=0)]),
            **options,
        )
        return self.specs[path]

    def worker(self, path, **options):
        name = path.rpartition("/")[2]
        self.specs[path] = otp.Worker(name, self.work, path, shutdown=3, start_timeout=3, **options)
        return self.specs[path]

    async def pause(self, *seconds):
        await trio.sleep(self.rng.choice(seconds))
        for _ in range(self.rng.randrange(4)):
            await trio.lowlevel.checkpoint()

    def misbehaves(self, chance):
        return self.tree and trio.current_time() < CALM and self.rng.random() < chance

    async def work(self, path, task_status):
        if path in self.live:
            self.violations.append(f"{path} runs twice")
        self.live.add(path)
        self.starts += 1
        started = False
        try:
            await (self.pause(1, 3, 4) if self.misbehaves(0.2) else self.pause(0))
            if self.misbehaves(0.1):
                raise RuntimeError("no start")
            task_status.started()
            started = True
            while trio.current_time() < CALM:
                await self.pause(1, 2)
                if self.interrupt and self.misbehaves(0.05):
                    self.interrupted = True
                    raise KeyboardInterrupt
                if self.misbehaves(0.15):
                    raise self.rng.choice([RuntimeError, RuntimeError, otp.Shutdown, SystemExit])
            await trio.sleep_forever()
        except trio.Cancelled:
            if started and not self.stubborn:
                self.check_turn_to_stop(path)
            with trio.CancelScope(shield=True):
                await (self.pause(3, 5, 9) if self.stubborn and self.misbehaves(0.4) else self.pause(0, 0, 1))
            if self.misbehaves(0.1):
                raise RuntimeError("in clean-up") from None
            raise
        finally:
            self.live.discard(path)

    def check_turn_to_stop(self, path):
        parent = path.rpartition("/")[0]
        order = [f"{parent}/{child.name}" for child in self.specs[parent].children]
        if path in order and path not in self.requested:
            for later in set(order[order.index(path) + 1 :]) - self.requested:
                if any(f"{other}/".startswith(f"{later}/") for other in self.live):
                    self.violations.append(f"{path} was stopped before {later}")

    async def make_requests(self):
        supervisors = [path for path, spec in self.specs.items() if isinstance(spec, otp.Supervisor)]
        while trio.current_time() < CALM:
            await self.pause(0, 1, 2)
            parent = self.rng.choice(supervisors)
            if parent not in self.tree:
                continue
            name = self.rng.choice(["added", "added", self.specs[parent].children[-1].name])
            self.requested.add(path := f"{parent}/{name}")
            verb = self.rng.choice(["start", "terminate", "restart", "delete"])
            if path not in self.specs:
                self.worker(path, **self.options("never"))
            patience = self.rng.choice([0, 1, math.inf])
            with suppress(otp.ChildError, otp.StartFailed), trio.move_on_after(patience):
                request = getattr(self.tree[parent], f"{verb}_child")
                await request(self.specs[path] if verb == "start" else name)

    def check_settled(self, handle):
        """Handles tell the truth, and no exit of a permanent child has gone unanswered."""
        if not isinstance(handle, otp.SupervisorHandle):
            assert handle.running == (handle.path in self.live)
            return {handle.path} & self.live
        found = set()
        for child in handle.children() if handle.running else []:
            restart = self.specs[child.path].restart
            assert child.running or restart != "temporary", child
            assert child.running or restart != "permanent" or child.path in self.requested, child
            found |= self.check_settled(child)
        return found

    def check_over(self):
        assert self.violations == []
        assert self.live == set()


@pytest.mark.parametrize("stubborn", [False, True], ids=["prompt", "stubborn"])
@pytest.mark.parametrize("callers", [0, 3], ids=["alone", "with_requests"])
def test_a_tree_settles_after_any_storm(for_seeds, callers, stubborn):
    async def scenario(rng):
        storm, survived = Storm(rng, stubborn=stubborn), False
        with suppress(otp.GaveUp), trio.fail_after(10_000):
            async with otp.open_tree(storm.spec) as storm.tree:
                async with trio.open_nursery() as nursery:
                    for _ in range(callers):
                        nursery.start_soon(storm.make_requests)
                await trio.sleep(1000)
                assert storm.check_settled(storm.tree["root"]) == storm.live
                survived = storm.tree["root"].running
        storm.check_over()
        return survived

    # Both endings must be common, or the storm tests little.
    assert 20 < sum(for_seeds(scenario, 80)) < 80


@pytest.mark.parametrize("ending", ["leave", "cancel", "raise"])
def test_a_tree_can_be_ended_in_the_middle_of_anything(for_seeds, ending):
    async def scenario(rng):
        storm, error = Storm(rng), LookupError("the block's own")
        raised = caught = None
        with trio.CancelScope() as scope:
            try:
                async with otp.open_tree(storm.spec) as storm.tree:
                    with trio.move_on_after(rng.randrange(CALM)):
                        await storm.make_requests()
                    await storm.pause(0)
                    if ending != "leave" and rng.random() < 0.5:
                        scope.cancel()
                    if ending == "raise":
                        raise (raised := error)
                    if ending == "cancel":
                        scope.cancel()
                        await trio.sleep_forever()
            except (otp.GaveUp, LookupError) as problem:
                caught = problem
        storm.check_over()
        assert caught is error if raised else caught is not error

    for_seeds(scenario, 80)


def test_keyboard_interrupt_in_any_worker_ends_the_tree_bare(for_seeds):
    async def scenario(rng):
        storm, caught = Storm(rng, interrupt=True), False
        try:
            with suppress(otp.GaveUp):
                async with otp.open_tree(storm.spec) as storm.tree:
                    await storm.make_requests()
                    await trio.sleep(1000)
        except KeyboardInterrupt:
            caught = True
        storm.check_over()
        assert caught == storm.interrupted
        return caught

    assert sum(for_seeds(scenario, 60)) > 20


def test_cancellation_at_every_turn_of_the_loop_stops_in_reverse(for_seeds):
    turns = itertools.count()

    async def scenario(rng):
        stack, violations, crashes = [], [], ["d"]

        async def work(name, task_status):
            stack.append(name)
            try:
                await trio.lowlevel.checkpoint()
                task_status.started()
                if name in crashes:
                    crashes.clear()
                    raise RuntimeError
                await trio.sleep_forever()
            except trio.Cancelled:
                with trio.CancelScope(shield=True):
                    await trio.lowlevel.checkpoint()
                if stack[-1] != name:
                    violations.append((name, stack[:]))
                raise
            finally:
                stack.remove(name)

        def workers(names):
            return [otp.Worker(name, work, name) for name in names]

        inner = otp.Supervisor("inner", workers("bcd"), strategy="one_for_all")
        spec = otp.Supervisor("root", [*workers("a"), otp.Supervisor("outer", [inner])])

        async def hold():
            async with otp.open_tree(spec):
                await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            for _ in range(next(turns)):
                await trio.lowlevel.checkpoint()
            reached = len(stack), bool(crashes)
            nursery.cancel_scope.cancel()
        assert (stack, violations) == ([], [])
        return reached

    reached = for_seeds(scenario, 70)
    assert (reached[0], reached[-1]) == ((0, True), (4, False))  # From before the start to after the restart.


def test_a_supervisor_gives_up_at_the_first_failure_too_many_for_its_window(for_seeds):
    async def scenario(rng):
        allowed, within = rng.randrange(4), rng.randint(1, 12)
        times = list(itertools.accumulate(rng.randrange(8) for _ in range(12)))
        fatal = [t for n, t in enumerate(times) if sum(t - u <= within for u in times[:n]) >= allowed]
        remaining = iter(times)

        async def work():
            await trio.sleep_until(next(remaining, math.inf))
            raise RuntimeError

        spec = otp.Supervisor("root", [otp.Worker("w", work)], max_restarts=allowed, within=within)
        with suppress(otp.GaveUp):
            async with otp.open_tree(spec):
                await trio.sleep_until(1000)
        assert trio.current_time() == (fatal[0] if fatal else 1000)
        return bool(fatal)

    assert 20 < sum(for_seeds(scenario, 150)) < 140


def test_simultaneous_failures_cost_one_restart_for_each_group(for_seeds):
    async def scenario(rng):
        strategy = rng.choice(STRATEGIES)
        failing = rng.sample(range(6), rng.randint(2, 6))
        answered = []

        async def work(number):
            if number in failing and trio.current_time() == 0:
                await trio.sleep(1)
                raise RuntimeError
            await trio.sleep_forever()

        def note(exit):
            answered.append(int(exit.name))

        workers = [otp.Worker(str(number), work, number) for number in range(6)]
        spec = otp.Supervisor("root", workers, strategy=strategy, max_restarts=6, decide=note)
        async with otp.open_tree(spec) as tree:
            await trio.sleep(2)
            assert all(child.running for child in tree["root"].children())
        if strategy == "one_for_one":
            assert sorted(answered) == sorted(failing)
        elif strategy == "one_for_all":
            assert len(answered) == 1
        else:  # A restart covers all later siblings, so only an earlier one can need another.
            assert answered == sorted(set(answered), reverse=True)
            assert answered[-1] == min(failing)

    for_seeds(scenario, 60)

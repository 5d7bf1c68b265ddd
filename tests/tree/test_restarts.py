"""What otptorch adds to OTP's restarts: `escalate`, `decide` and back-off."""

import gc
import random
import weakref

import pytest
import trio

import otptorch as otp
from otptorch.tree import policy


async def test_escalate_restarts_nothing_and_passes_the_failure_up(puppets, autojump_clock):
    inner = otp.Supervisor("inner", puppets.workers("ab"), strategy="escalate")
    async with otp.open_tree(otp.Supervisor("root", [inner, puppets.worker("c")])) as tree:
        assert await puppets.crash("a") == ["stop b", "start a", "start b"]
        assert tree["root/inner"].attempt == 2


async def test_escalate_ignores_an_exit_that_needs_no_restart(puppets, autojump_clock):
    children = [puppets.worker("a", restart="transient"), puppets.worker("b", restart="temporary")]
    async with otp.open_tree(otp.Supervisor("root", children, strategy="escalate")) as tree:
        assert await puppets.end("a") + await puppets.crash("b") == []
        assert tree["root"].running


async def test_decide_hears_of_failures_only(puppets, autojump_clock):
    heard, error = [], ValueError("bad batch")
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"), decide=heard.append)):
        await puppets.end("a")
        await puppets.end("a", otp.Shutdown())
        await puppets.end("a", error)
    [exit] = heard
    assert (exit.path, exit.name, exit.attempt, exit.reason) == ("root/a", "a", 3, "crash")
    assert exit.error is error
    assert str(exit) == "root/a raised ValueError: bad batch"


@pytest.mark.parametrize(
    ("answer", "restart", "restarted"),
    [
        (None, "permanent", True),
        (None, "temporary", False),
        ("restart", "temporary", True),
        ("restart_free", "temporary", True),
        ("stop", "permanent", False),
    ],
)
async def test_decide_overrides_the_restart_type_unless_it_answers_none(
    puppets, autojump_clock, answer, restart, restarted
):
    spec = otp.Supervisor("root", puppets.workers("a", restart=restart), decide=lambda exit: answer)
    async with otp.open_tree(spec):
        assert await puppets.crash("a") == ["start a"] * restarted


@pytest.mark.parametrize(("answer", "restarts"), [("escalate", 0), ("restart", 2), ("restart_free", 10)])
async def test_only_a_free_restart_spends_no_budget(autojump_clock, answer, restarts):
    attempts = []

    async def work():
        attempts.append(None)
        raise RuntimeError

    def decide(exit):
        return answer if exit.attempt <= 10 else "escalate"

    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(otp.Supervisor("r", [otp.Worker("w", work)], max_restarts=2, decide=decide)):
            await trio.sleep(1)
    assert len(attempts) == restarts + 1


async def test_decide_can_give_up_in_its_own_words(puppets, autojump_clock):
    spec = otp.Supervisor("root", puppets.workers("a"), decide=lambda exit: policy.GiveUp("it is hopeless"))
    with pytest.raises(otp.GaveUp, match="root gave up: it is hopeless"):
        async with otp.open_tree(spec):
            await puppets.crash("a")


async def test_decide_can_restart_a_transient_supervisor_that_gave_up(puppets, autojump_clock):
    inner = otp.Supervisor("inner", puppets.workers("a"), max_restarts=0, restart="transient")
    spec = otp.Supervisor("root", [inner], decide=lambda exit: {"gave_up": "restart"}[exit.reason])
    async with otp.open_tree(spec):
        assert await puppets.crash("a") == ["start a"]


@pytest.mark.parametrize(
    ("decide", "complaint"),
    [
        (lambda exit: "restrat", "Did you mean 'restart'?"),
        (lambda exit: False, "unknown decision False"),
        (lambda exit: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_broken_decide_gives_up_without_hiding_the_failure(
    puppets, autojump_clock, decide, complaint
):
    with pytest.raises(otp.GaveUp) as caught:
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("ab"), decide=decide)):
            await puppets.crash("a")
    assert complaint in str(caught.value).splitlines()[0]
    assert caught.value.cause.message == "a broke"
    assert puppets.log == ["stop b"]


async def test_leaving_a_failed_start_stopped_does_not_strand_the_rest_of_its_group(puppets, autojump_clock):
    children = [puppets.worker("a"), puppets.worker("b", fail_starts=[2]), puppets.worker("c")]
    answers = {"a": "restart", "b": "stop"}
    spec = otp.Supervisor("root", children, strategy="one_for_all", decide=lambda exit: answers[exit.name])
    async with otp.open_tree(spec):
        assert await puppets.crash("a") == ["stop c", "stop b", "start a", "b fails to start", "start c"]


async def waits(backoff, count, *, lifetime=0, within=3600):
    """The waits before the first `count` restarts of a worker that always crashes."""
    starts, enough = [], trio.Event()

    async def work():
        starts.append(trio.current_time())
        if len(starts) > count:
            enough.set()
        await trio.sleep(lifetime)
        raise RuntimeError

    spec = otp.Supervisor("r", [otp.Worker("w", work)], max_restarts=1000, within=within, backoff=backoff)
    async with otp.open_tree(spec):
        await enough.wait()
    return [starts[n + 1] - starts[n] - lifetime for n in range(count)]


async def test_backoff_grows_to_its_maximum(autojump_clock):
    assert await waits(otp.Backoff(1, 10, factor=3, jitter=0), 5) == pytest.approx([1, 3, 9, 10, 10])


async def test_backoff_starts_over_once_the_restarts_have_left_the_window(autojump_clock):
    assert await waits(otp.Backoff(1, jitter=0), 3, lifetime=61, within=60) == pytest.approx([1, 1, 1])


async def test_a_number_is_the_first_wait(autojump_clock):
    first, second = await waits(2, 2)
    assert 1.6 <= first <= 2 and 3.2 <= second <= 4


async def test_jitter_spreads_the_waits_and_leaves_the_random_module_alone(autojump_clock):
    state = random.getstate()
    delays = await waits(otp.Backoff(10, factor=1, jitter=0.5), 200)
    assert 4.999 <= min(delays) < 6 and 9 < max(delays) <= 10.001
    assert random.getstate() == state


def patient(children, **rules):
    return otp.Supervisor("root", children, backoff=otp.Backoff(10, factor=1, jitter=0), **rules)


async def test_siblings_and_requests_are_served_during_a_backoff(puppets, autojump_clock):
    async with otp.open_tree(patient(puppets.workers("ab"))) as tree:
        await puppets.crash("a")
        await trio.sleep(1)
        await puppets.crash("b")
        await tree["root"].start_child(puppets.worker("c"))
        await trio.sleep(100)
        assert puppets.timeline() == [(1, "start c"), (10, "start a"), (11, "start b")]


async def test_a_group_stops_at_once_and_starts_after_the_backoff(puppets, autojump_clock):
    async with otp.open_tree(patient(puppets.workers("abc"), strategy="rest_for_one")):
        assert await puppets.crash("b") == ["stop c"]
        await trio.sleep(5)
        assert await puppets.crash("a") == []
        await trio.sleep(100)
        assert puppets.timeline() == [(15, "start a"), (15, "start b"), (15, "start c")]


@pytest.mark.parametrize(
    ("verb", "timeline"), [("terminate_child", []), ("delete_child", []), ("restart_child", [(0, "start a")])]
)
async def test_a_request_replaces_the_restart_that_a_child_waits_for(puppets, autojump_clock, verb, timeline):
    async with otp.open_tree(patient(puppets.workers("a"))) as tree:
        await puppets.crash("a")
        with pytest.raises(otp.ChildError) as caught:
            await tree["root"].start_child(puppets.worker("a"))
        assert caught.value.code == "already_present"
        await getattr(tree["root"], verb)("a")
        await trio.sleep(100)
        assert puppets.timeline() == timeline


async def test_a_significant_child_in_backoff_keeps_its_supervisor_up(puppets, autojump_clock):
    children = puppets.workers("ab", restart="transient", significant=True)
    async with otp.open_tree(patient(children, auto_shutdown="all_significant")) as tree:
        await puppets.crash("a")
        await puppets.end("b")
        await trio.sleep(11)
        assert tree["root/a"].running


async def test_a_stop_does_not_wait_for_a_backoff(puppets, autojump_clock):
    async with otp.open_tree(patient(puppets.workers("a"))):
        await puppets.crash("a")
    assert (trio.current_time(), puppets.log) == (0, [])


async def test_a_request_cannot_make_a_crash_vanish(autojump_clock):
    busy, attempts = trio.Event(), []

    async def crash_once():
        attempts.append(None)
        await trio.sleep(2 if len(attempts) == 1 else 1000)
        raise RuntimeError

    async def slow(task_status):
        busy.set()
        await trio.sleep(3)
        task_status.started()

    async with otp.open_tree(otp.Supervisor("root", [otp.Worker("a", crash_once)])) as tree:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tree["root"].start_child, otp.Worker("slow", slow, restart="temporary"))
            await busy.wait()
            with pytest.raises(otp.ChildError) as caught:
                await tree["root"].delete_child("a")  # Asked before the crash, and served after it.
        await trio.sleep(1)
        assert (caught.value.code, len(attempts)) == ("running", 2)


async def test_a_remembered_failure_does_not_keep_the_workers_variables(autojump_clock):
    class Model:
        pass

    models = []

    def step(model):
        raise MemoryError

    async def train():
        model = Model()
        models.append(weakref.ref(model))
        await trio.sleep(1)
        try:
            step(model)
        except MemoryError as error:
            raise RuntimeError from error

    with pytest.raises(otp.GaveUp) as caught:
        async with otp.open_tree(otp.Supervisor("root", [otp.Worker("train", train)])):
            await trio.sleep_forever()
    gc.collect()
    assert [model() for model in models] == [None] * 4
    assert "in step" in str(caught.value)


async def test_a_task_that_caught_the_same_exception_lives_on(puppets, autojump_clock):
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"))):
        try:
            raise RuntimeError("its traceback begins in this very test")
        except RuntimeError as error:
            shared = error
        assert await puppets.end("a", shared) == ["start a"]

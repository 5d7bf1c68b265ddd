"""How `open_tree` and `run` end, and what they raise."""

import signal
import subprocess
import sys

import pytest
import trio
import trio.testing

import otptorch as otp
from tests.support import ROOT


def nest(children, **rules):
    return otp.Supervisor("root", [otp.Supervisor("inner", children, **rules)], max_restarts=1)


async def test_gave_up_cancels_the_block_and_leads_to_the_first_failure(puppets, autojump_clock):
    errors = [ValueError("first"), OSError("second"), OSError("third"), KeyError("last")]
    with pytest.raises(otp.GaveUp) as caught:
        async with otp.open_tree(nest(puppets.workers("a"), max_restarts=1)):
            for error in errors:
                await puppets.end("a", error)
            pytest.fail("the block went on")
    chain = [(link.path, link.reason) for link in caught.value.chain]
    assert chain == [("root", "gave_up"), ("root/inner", "gave_up"), ("root/inner/a", "crash")]
    assert caught.value.__cause__ is errors[0]
    assert caught.value.cause.message == "first"
    assert "The last failure: root/inner/a raised KeyError" in str(caught.value)


async def test_the_chain_forgets_failures_that_have_left_the_window(puppets, autojump_clock):
    with pytest.raises(otp.GaveUp) as caught:
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("abc"), max_restarts=1, within=60)):
            await puppets.crash("a")
            await trio.sleep(61)
            await puppets.crash("b")
            await puppets.crash("c")
    assert caught.value.cause.message == "b broke"


async def test_waiting_for_a_root_that_gives_up_does_not_return(puppets, autojump_clock):
    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"), max_restarts=0)) as tree:
            puppets.order("a", RuntimeError())
            await tree.wait()
            pytest.fail("the block went on")


async def test_giving_up_is_not_forgotten_if_the_block_is_left_meanwhile(puppets, autojump_clock):
    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("ab", stops_in=1), max_restarts=0)):
            assert await puppets.crash("a") == ["stop b"]


async def test_leaving_the_block_excuses_a_supervisor_that_stayed_down(puppets, autojump_clock):
    inner = otp.Supervisor("inner", puppets.workers("a"), max_restarts=0, restart="transient")
    async with otp.open_tree(otp.Supervisor("root", [inner])) as tree:
        await puppets.crash("a")
        assert (await tree["root/inner"].wait()).reason == "gave_up"


async def test_neither_a_restart_nor_leaving_the_block_mends_a_final_failure(puppets, autojump_clock):
    with pytest.raises(otp.GaveUp, match="root/a gave up: its files are lost"):
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"))) as tree:
            loss = otp.Exit("root/a", 1, "gave_up", why="its files are lost")
            tree._root.shared.unmended.add(loss, is_final=True)
            await puppets.crash("a")
            attempt = tree["root/a"].attempt
    assert attempt == 2


async def test_a_root_that_shuts_down_cleanly_lets_the_block_go_on(puppets, autojump_clock):
    children = [puppets.worker("a"), puppets.worker("job", restart="transient", significant=True)]
    async with otp.open_tree(otp.Supervisor("root", children, auto_shutdown="any_significant")) as tree:
        assert await puppets.end("job") == ["stop a"]
        assert (await tree.wait()).reason == "shutdown"
        await trio.sleep(5)
    assert trio.current_time() == 5


@pytest.mark.parametrize("error", [ValueError(), ExceptionGroup("mine", [ValueError()]), SystemExit(2)])
async def test_the_blocks_own_exception_passes_through_untouched(puppets, autojump_clock, error):
    earlier = KeyError()
    with pytest.raises(type(error)) as caught:
        async with otp.open_tree(nest(puppets.workers("ab"))):
            try:
                raise earlier
            except KeyError:
                raise error  # noqa: B904
    assert repr(caught.value) == repr(error)  # Trio's cancel scopes copy a group.
    assert caught.value.__context__ is earlier
    assert puppets.log[2:] == ["stop b", "stop a"]


class Abort(BaseException):
    pass


@pytest.mark.parametrize("error", [KeyboardInterrupt(), Abort()], ids=repr)
async def test_keyboard_interrupt_and_its_like_end_the_tree_and_restart_nothing(
    puppets, autojump_clock, error
):
    with pytest.raises(type(error)) as caught:
        async with otp.open_tree(nest(puppets.workers("abc"), decide=lambda exit: "restart")):
            await puppets.end("b", error)
    assert caught.value is error
    assert puppets.log == ["stop c", "stop a"]


@pytest.fixture
def ctrl_c():
    """Sends this process SIGINT. Trio handles it only in place of Python's own handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("moment", ["start", "decide", "stop"])
def test_ctrl_c_at_any_moment_stops_every_child_in_order(ctrl_c, moment):
    stopped = []

    def press_at(now):
        if now == moment:
            ctrl_c()

    class Slow(otp.Worker):
        async def run(self, context):
            press_at("start")
            try:
                return await super().run(context)
            finally:
                press_at("stop")
                await trio.lowlevel.cancel_shielded_checkpoint()

    async def work(name):
        try:
            await trio.sleep_forever()
        finally:
            stopped.append(name)

    async def crash():
        raise RuntimeError

    async def main():
        children = [otp.Worker("a", work, "a"), Slow("b", work, "b")]
        spec = otp.Supervisor("root", children, decide=lambda exit: press_at("decide"))
        async with otp.open_tree(spec) as tree:
            await tree["root"].start_child(otp.Worker("c", crash, restart="temporary"))
            await trio.testing.wait_all_tasks_blocked()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert stopped == ["b", "a"]


async def test_a_failed_drain_still_stops_the_children(puppets, autojump_clock):
    class Draining(otp.Supervisor):
        async def run(self, context, drain=None):
            return await super().run(context, self.drain)

        async def drain(self):
            raise OSError("cannot drain")

    with pytest.raises(otp.GaveUp, match="cannot drain"):
        async with otp.open_tree(Draining("root", puppets.workers("ab"))):
            puppets.take()
    assert puppets.log == ["stop b", "stop a"]


async def test_a_bug_in_an_allocators_task_ends_the_tree(puppets, autojump_clock):
    class Buggy:
        def request(self, context):
            context.shared.spawn(self.hold)
            return self

        async def hold(self):
            await trio.sleep(1)
            raise ZeroDivisionError

        async def release(self):
            puppets.log.append("release")

    with pytest.raises(ZeroDivisionError):
        async with otp.open_tree(nest(puppets.workers("a"), on=Buggy())):
            await trio.sleep_forever()
    assert puppets.log == ["start a", "stop a", "release"]


def flaky(name, failures, ended, **options):
    """A transient worker that crashes `failures` times and then returns."""
    attempts = iter(range(failures))

    async def work():
        await trio.lowlevel.checkpoint()
        if next(attempts, None) is not None:
            raise RuntimeError(f"{name} broke")
        ended.append(name)

    return otp.Worker(name, work, restart="transient", **options)


@pytest.fixture
def run(tmp_path):
    return lambda spec: otp.run(spec, run_dir=tmp_path, console=False)


def test_run_returns_once_nothing_is_left_running_or_waiting_to(run):
    ended = []
    inner = otp.Supervisor("inner", [flaky("b", 2, ended)], backoff=0.001)
    run(otp.Supervisor("root", [flaky("a", 0, ended), inner, otp.Supervisor("empty")]))
    assert ended == ["a", "b"]


def test_run_takes_any_child_as_its_root(run):
    ended = []
    run(otp.Supervisor("empty"))
    run(flaky("a", 0, ended))
    with pytest.raises(otp.GaveUp, match="b broke"):
        run(flaky("b", 1, ended))
    assert ended == ["a"]


def test_run_raises_for_a_root_that_gave_up(run):
    with pytest.raises(otp.GaveUp) as caught:
        run(nest([flaky("a", 99, [])]))
    assert [link.path for link in caught.value.chain] == ["root", "root/inner", "root/inner/a"]


def test_run_raises_at_the_end_for_the_outermost_supervisor_that_stayed_down(run):
    ended = []
    inner = otp.Supervisor("inner", [flaky("a", 99, ended)], max_restarts=0)
    outer = otp.Supervisor("outer", [inner], max_restarts=0, restart="transient")
    with pytest.raises(otp.GaveUp) as caught:
        run(otp.Supervisor("root", [outer, flaky("b", 50, ended)], max_restarts=50))
    assert [link.name for link in caught.value.chain] == ["outer", "inner", "a"]
    assert ended == ["b"]


def test_run_forgives_a_supervisor_that_gave_up_and_was_restarted(run):
    ended = []
    run(nest([flaky("a", 1, ended)], max_restarts=0))
    assert ended == ["a"]


def test_the_first_example_restarts_its_worker_and_finishes(tmp_path):
    example = [sys.executable, ROOT / "examples/first_supervisor.py"]
    result = subprocess.run(example, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert "restarting pipeline/reader" in result.stdout
    assert "total: 45" in result.stdout

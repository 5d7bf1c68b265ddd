import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.cluster import Local
from otptorch.journal import causes
from otptorch.runtime.stacks import Stacks
from tests.support import ROOT, events, is_gone, until

pytestmark = pytest.mark.usefixtures("no_leftovers")


def park():
    threading.Event().wait()


async def exit_of(child, **options):
    async with otp.open_tree(otp.Supervisor("root", [child], decide=lambda _: "stop"), **options) as tree:
        return await tree["root"].children()[0].wait()


def transient(fn, *args, **options):
    return otp.Process("p", fn, *args, restart="transient", **options)


async def test_a_function_that_returns_exits_normally_from_its_main_thread(tmp_path):
    def work(path):
        path.write_text(f"{os.getpid()} {threading.current_thread() is threading.main_thread()}")

    assert (await exit_of(transient(work, tmp_path / "f"))).reason == "normal"
    pid, on_main_thread = (tmp_path / "f").read_text().split()
    assert int(pid) != os.getpid() and on_main_thread == "True"


async def test_shutdown_is_its_own_reason():
    def work():
        raise otp.Shutdown

    assert (await exit_of(transient(work))).reason == "shutdown"


async def test_shutdown_from_a_task_of_the_function_is_no_crash():
    async def leave():
        raise otp.Shutdown

    async def work():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave)

    assert (await exit_of(transient(work))).reason == "shutdown"


async def test_exit_code_comes_with_the_last_of_stderr():
    exit = await exit_of(transient(sys.exit, "no such dataset"))
    assert (exit.reason, exit.cause) == ("crash", causes.Exited(1, "no such dataset\n"))


async def test_a_segfault_comes_with_the_stack():
    def touch_nothing():
        signal.raise_signal(signal.SIGSEGV)

    cause = (await exit_of(transient(touch_nothing))).cause
    assert cause.signal == "SIGSEGV" and "touch_nothing" in cause.stack


async def test_a_frozen_process_gives_the_whole_stack_of_its_main_thread(tmp_path):
    def churn():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for _ in range(8):
            threading.Thread(target=park, daemon=True).start()
        os.nice(3)  # This thread alone, so that the others wake before it.
        (tmp_path / "ready").touch()
        while True:
            sum(number for number in range(10))

    async with otp.open_tree(otp.Process("p", churn)) as tree:
        await until((tmp_path / "ready").exists)
        (member,) = tree._root.shared.service(Stacks).members
        for _ in range(30):
            os.kill(tree["p"].pid, signal.SIGSTOP)
            await until(lambda: psutil.Process(tree["p"].pid).status() == psutil.STATUS_STOPPED)
            stack = (await member.inspect(stack=True)).stack
            assert "in churn" in stack.partition("Current thread")[2]


async def test_running_out_of_memory_is_named():
    assert isinstance((await exit_of(transient(bytearray, 1 << 60))).cause, causes.OutOfMemory)


@pytest.mark.parametrize("awkward", ["lock", "two_arguments", "bad_str", "surrogate"])
async def test_any_exception_arrives_with_type_message_and_traceback(awkward):
    def work():
        class OnlyHere(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")
                self.lock = threading.Lock() if awkward == "lock" else None

        if awkward == "bad_str":
            OnlyHere.__str__ = lambda self: 1 / 0
        raise OnlyHere("one", "two\udc80" if awkward == "surrogate" else "two")

    cause = (await exit_of(transient(work))).cause
    assert cause.type == "OnlyHere" and "in work" in cause.traceback
    assert cause.message.startswith("<exception str() failed>" if awkward == "bad_str" else "one and two")


async def test_a_crashed_process_that_will_not_exit_is_killed():
    def work():
        threading.Thread(target=park).start()
        raise ValueError("boom")

    assert (await exit_of(transient(work, shutdown=0.2))).cause.message == "boom"


async def test_descendants_are_gone_before_the_replacement_starts(tmp_path):
    pids, verdict = tmp_path / "pids", tmp_path / "verdict"

    def work():
        if pids.exists():
            verdict.write_text(str([psutil.pid_exists(int(pid)) for pid in pids.read_text().split()]))
            park()
        plain = subprocess.Popen(["sleep", "600"])
        own_session = subprocess.Popen(["sleep", "600"], start_new_session=True)
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        pids.write_text(f"{plain.pid} {own_session.pid} {daemon}")
        signal.raise_signal(signal.SIGSEGV)

    async with otp.open_tree(otp.Supervisor("root", [otp.Process("p", work)])):
        assert await until(lambda: verdict.exists() and verdict.read_text()) == "[False, False, False]"


async def test_a_siblings_death_spares_a_live_process_its_daemons(tmp_path):
    keeper = otp.Command(
        "keeper", ["sh", "-c", "(setsid sleep 600 & echo $! > pid); sleep 600"], cwd=tmp_path
    )
    async with otp.open_tree(otp.Supervisor("root", [keeper, transient(park)])) as tree:
        daemon = int(await until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        await tree["root"].terminate_child("p")
        assert not is_gone(daemon)
    assert is_gone(daemon)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_stop_unwinds_the_function(tmp_path, is_async):
    def blocking():
        try:
            (tmp_path / "up").touch()
            time.sleep(600)
        finally:
            (tmp_path / "cleaned").touch()

    async def asynchronous():
        try:
            (tmp_path / "up").touch()
            await trio.sleep_forever()
        finally:
            (tmp_path / "cleaned").touch()

    async with otp.open_tree(otp.Process("p", asynchronous if is_async else blocking, shutdown=60)) as tree:
        await until((tmp_path / "up").exists)
    assert (tmp_path / "cleaned").exists() and (await tree.wait()).reason == "shutdown"


async def test_a_process_that_ignores_sigterm_gets_its_grace_at_any_depth_and_then_sigkill(tmp_path):
    deaf = otp.Command("c", ["sh", "-c", "trap '' TERM; touch up; sleep 600"], cwd=tmp_path, shutdown=0.7)
    async with otp.open_tree(otp.Supervisor("root", [otp.Supervisor("inner", [deaf])])) as tree:
        await until((tmp_path / "up").exists)
        pid, start = tree["root/inner/c"].pid, time.monotonic()
    assert time.monotonic() - start >= 0.7 and is_gone(pid)


async def test_a_strangers_sigterm_is_a_crash():
    async with otp.open_tree(otp.Supervisor("root", [transient(park)])) as tree:
        os.kill(tree["root/p"].pid, signal.SIGTERM)
        assert (await tree["root/p"].wait()).cause.signal == "SIGTERM"


async def test_output_goes_to_a_file_for_each_attempt_and_to_the_console_as_text(tmp_path, capsys):
    def work():
        print("out \x1b]0;title\x07")
        print("err", file=sys.stderr, end="")

    await exit_of(transient(work), run_dir=tmp_path)
    (log,) = tmp_path.glob("output/*/root/p.1.log")
    assert sorted(log.read_text().splitlines()) == ["err", "out \x1b]0;title\x07"]
    assert capsys.readouterr() == ("[root/p] out \\x1b]0;title\\x07\n", "[root/p] err\n")


@pytest.mark.parametrize(
    ("child", "words"),
    [
        (otp.Command("c", ["no-such-program"]), "cannot run 'no-such-program'"),
        (otp.Process("p", print, preload=["no_such_module"]), "No module named 'no_such_module'"),
    ],
)
async def test_what_cannot_run_is_a_failed_start(child, words):
    with pytest.raises(otp.StartFailed, match=words):
        async with otp.open_tree(otp.Supervisor("root", [child])):
            pass


async def test_preloaded_modules_are_imported_once_and_random_numbers_are_not_shared(tmp_path):
    def work(name):
        warm = "numpy.random" in sys.modules
        (tmp_path / name).write_text(f"{warm} {os.getppid()} {sys.modules['numpy.random'].rand()}")

    children = [otp.Process(name, work, name, preload=["numpy.random"], restart="transient") for name in "ab"]
    async with otp.open_tree(otp.Supervisor("root", children)) as tree:
        for child in tree["root"].children():
            await child.wait()
    a, b = ((tmp_path / name).read_text().split() for name in "ab")
    assert a[:2] == b[:2] and a[0] == "True" and a[2] != b[2]


async def test_a_parent_spoiled_by_a_thread_means_a_cold_start(tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True, name='pool').start()"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        assert "threaded" not in sys.modules

    assert (await exit_of(transient(work, preload=["threaded"]), run_dir=tmp_path)).reason == "normal"
    assert "pool" in events(tmp_path, "cold_start")[0].reason


@pytest.mark.parametrize("victim", ["warm parent", "agent"])
async def test_the_death_of_the_machinery_is_survived_and_leaves_nothing(victim, tmp_path):
    def work():
        (tmp_path / str(os.getpid())).write_text(str(subprocess.Popen(["setsid", "sleep", "600"]).pid))
        park()

    async with otp.open_tree(otp.Supervisor("root", [otp.Process("p", work)])) as tree:
        first = tree["root/p"].pid
        helper = int(await until(lambda: (f := tmp_path / str(first)).exists() and f.read_text()))
        parent = psutil.Process(first).parent()
        (parent if victim == "warm parent" else parent.parent()).kill()
        await until(lambda: tree["root/p"].running and tree["root/p"].pid != first)
        await until(lambda: is_gone(first) and is_gone(helper))


@pytest.mark.parametrize(
    ("signum", "kind"),
    [
        (signal.SIGKILL, causes.LostHost),
        (signal.SIGSTOP, causes.LostHost),
        (signal.SIGTERM, causes.Preempted),
    ],
)
@pytest.mark.sampled
async def test_losing_an_allocation_restarts_its_supervisor_on_a_new_one(tmp_path, signum, kind):
    held = otp.Supervisor("held", [otp.Process("p", park)], on=Local(lease=2), restart="transient")
    budget = 0 if kind is causes.Preempted else 1
    async with otp.open_tree(otp.Supervisor("root", [held], max_restarts=budget), run_dir=tmp_path) as tree:
        first = tree["root/held/p"].pid
        os.kill((await until(lambda: events(tmp_path, "allocation_granted")))[0].agents[0], signum)
        assert isinstance((await tree["root/held"].wait()).cause, kind)
        await until(lambda: tree["root/held"].running)
        assert is_gone(first) and tree["root/held/p"].attempt == 2
    assert len(events(tmp_path, "allocation_granted")) == len(events(tmp_path, "allocation_released")) == 2


STAND_IN_TORCH = """
from types import SimpleNamespace
version = SimpleNamespace(cuda="13.0", hip=None)
default_generator = SimpleNamespace(seed=int)
cuda = SimpleNamespace(_is_in_bad_fork=lambda: True, device_count=lambda: GPUS)
"""


@pytest.mark.parametrize("gpus", [0, 1])
async def test_a_parent_that_has_started_the_gpu_runtime_means_a_cold_start(tmp_path, monkeypatch, gpus):
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH.replace("GPUS", str(gpus)))
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        assert ("torch" not in sys.modules) == bool(gpus)

    assert (await exit_of(transient(work, preload=["torch"]), run_dir=tmp_path)).reason == "normal"
    assert ["GPU runtime" in event.reason for event in events(tmp_path, "cold_start")] == [True] * gpus


def test_nothing_needs_the_calls_that_condas_python_lacks():
    sources = [path.read_text() for path in (ROOT / "otptorch").rglob("*.py")]
    assert re.findall(r"\b(?:os|signal)\.(?:pidfd_|memfd_|MFD_|P_PIDFD)\w*", "".join(sources)) == []

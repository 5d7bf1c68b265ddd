"""The agent and its fork servers at their limits, and what a fork inherits from them."""

import gc
import os
import resource
import signal
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

import otptorch as otp
from otptorch.cluster import Local
from otptorch.runtime import placement, servers
from tests.support import is_gone, until

pytestmark = pytest.mark.usefixtures("no_leftovers")


def park():
    threading.Event().wait()


def warm_parent(handle):
    return psutil.Process(handle.pid).parent()


def sleeper(name):
    return otp.Command(name, ["sleep", "600"])


async def test_a_stop_signal_straight_after_the_fork_is_not_lost(tmp_path, monkeypatch):
    (tmp_path / "hasty.py").write_text(
        "import os, signal\nos.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(otp.StartFailed, match="SIGTERM"):
        async with otp.open_tree(otp.Process("p", park, preload=["hasty"])):
            pass


async def test_the_users_value_of_a_variable_set_for_preloading_is_put_back(monkeypatch):
    def work():
        assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "0"

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "0")
    async with otp.open_tree(otp.Process("p", work)) as tree:
        assert (await tree.wait()).reason == "normal"


@pytest.mark.parametrize("chosen", [None, 12345])
async def test_a_fork_collects_garbage_as_python_or_a_preloaded_module_chose(tmp_path, monkeypatch, chosen):
    (tmp_path / "tuned.py").write_text(f"import gc\ngc.set_threshold({chosen})" if chosen else "")
    monkeypatch.syspath_prepend(tmp_path)
    expected = chosen or gc.get_threshold()[0]

    def work():
        assert gc.isenabled() and gc.get_threshold()[0] == expected

    async with otp.open_tree(otp.Process("p", work, preload=["tuned"])) as tree:
        assert (await tree.wait()).reason == "normal"


async def test_a_warm_parent_that_cannot_start_harms_no_sibling():
    async with otp.open_tree(otp.Supervisor("root", [sleeper("c")])) as tree:
        with pytest.raises(otp.StartFailed, match="size of env"):
            await tree["root"].start_child(otp.Process("p", park, env={"LONG": "x" * (4 << 20)}))
        assert tree["root/c"].running and tree["root/c"].attempt == 1


async def test_the_soft_limit_on_files_binds_each_process_and_not_their_number():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = psutil.Process().num_fds() + 32
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    try:
        async with otp.open_tree(otp.Supervisor("root", [sleeper(f"c{n}") for n in range(soft)])) as tree:
            assert resource.prlimit(tree["root/c0"].pid, resource.RLIMIT_NOFILE) == (soft, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_an_agent_out_of_descriptors_says_so_and_lives_on():
    async with otp.open_tree(otp.Supervisor("root", [sleeper("c")])) as tree:
        host = warm_parent(tree["root/c"]).parent()
        _, hard = host.rlimit(resource.RLIMIT_NOFILE)
        failures = []
        for limit in range(host.num_fds() + 1, hard):  # So that each step of a start is the one to fail.
            host.rlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                await tree["root"].start_child(sleeper("d"))
                break
            except otp.StartFailed as error:
                failures.append(str(error))
        assert failures and all("ulimit" in failure for failure in failures)
        assert tree["root/c"].attempt == 1


def allocated(name, function=park, *args):
    return otp.Supervisor(name, [otp.Process("p", function, *args)], on=Local())


async def restarted(handle, pid):
    await until(lambda: handle.running and handle.pid != pid)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.sampled
async def test_a_lost_fork_server_costs_one_allocation_at_most(signum, tmp_path):
    def with_helper():
        (tmp_path / str(os.getpid())).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        park()

    async def lose_branch():
        pid = lost.pid
        helper = int(
            await until(lambda: (tmp_path / str(pid)).exists() and (tmp_path / str(pid)).read_text())
        )
        warm_parent(lost).send_signal(signum)
        if signum == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)
        await restarted(lost, pid)
        await until(lambda: is_gone(helper))

    async with otp.open_tree(otp.Supervisor("root", [allocated("a"), allocated("b", with_helper)])) as tree:
        kept, lost = tree["root/a/p"], tree["root/b/p"]
        branch = warm_parent(kept)
        shared = branch.parent()
        assert warm_parent(lost) != branch and warm_parent(lost).parent() == shared
        await lose_branch()
        assert warm_parent(lost).parent() == shared

        shared.send_signal(signum)
        await lose_branch()
        assert is_gone(shared.pid) and kept.attempt == 1

        # The branch that outlived the shared server still serves its host's restarts.
        os.kill(pid := kept.pid, signal.SIGKILL)
        await restarted(kept, pid)
        assert warm_parent(kept) == branch


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.sampled
async def test_the_loss_of_the_machines_agent_kills_nothing_in_an_allocation(signum, monkeypatch):
    monkeypatch.setattr(placement, "_MACHINE_LEASE", 2)
    async with otp.open_tree(otp.Supervisor("root", [allocated("a")])) as tree:
        kept = tree["root/a/p"]
        machines_agent = warm_parent(kept).parent().parent()
        machines_agent.send_signal(signum)
        await tree["root"].start_child(allocated("b"))
        await until(lambda: is_gone(machines_agent.pid))
        assert kept.attempt == 1 and not is_gone(kept.pid)


async def test_a_frozen_fork_server_is_replaced_when_a_fork_is_asked_of_it():
    async with otp.open_tree(otp.Supervisor("root", [sleeper("c")])) as tree:
        frozen = warm_parent(tree["root/c"])
        frozen.suspend()
        with pytest.raises(otp.StartFailed, match="warm parent"):
            await tree["root"].start_child(sleeper("d"))
        assert warm_parent(await tree["root"].start_child(sleeper("d"))) != frozen


SLOW_DEATH = """
import os, signal, time

def die(*_):
    os.closerange(3, 1024)
    os.mkdir(os.path.dirname(__file__) + "/closed")
    time.sleep(1)
    os._exit(1)

signal.signal(signal.SIGWINCH, die)
"""


async def test_a_dying_fork_server_fails_only_one_start(tmp_path, monkeypatch):
    """The kernel closes a process's sockets before it reports its death. This one lingers between the two."""
    (tmp_path / "slow_death.py").write_text(SLOW_DEATH)
    monkeypatch.syspath_prepend(tmp_path)

    def child(name):
        return otp.Process(name, park, preload=["slow_death"], restart="temporary")

    async with otp.open_tree(otp.Supervisor("root", [child("c")])) as tree:
        dying = warm_parent(tree["root/c"])
        await tree["root"].terminate_child("c")
        dying.send_signal(signal.SIGWINCH)
        await until((tmp_path / "closed").exists)
        with suppress(otp.StartFailed):
            await tree["root"].start_child(child("d"))
        assert warm_parent(await tree["root"].start_child(child("e"))) != dying


@pytest.mark.thorough
async def test_idle_warm_parents_do_not_pile_up():
    def child(name):
        return otp.Process(name, park, env={"NAME": name}, restart="temporary")

    async with otp.open_tree(otp.Supervisor("root", [child("busy")])) as tree:
        root, parents = tree["root"], []
        for name in map(str, range(servers._IDLE_SERVERS + 1)):
            parents.append(warm_parent(await root.start_child(child(name))).pid)
            await root.terminate_child(name)
        await until(lambda: is_gone(parents[0]))
        await root.start_child(child("0"))
        assert tree["root/busy"].running and not any(map(is_gone, parents[1:]))

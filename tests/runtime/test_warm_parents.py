"""The agent and its fork servers at their limits, and what a fork inherits from them."""

import gc
import os
import resource
import threading

import psutil
import pytest

import otptorch as otp
from otptorch.runtime import agent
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


@pytest.mark.long
async def test_idle_warm_parents_do_not_pile_up():
    def child(name):
        return otp.Process(name, park, env={"NAME": name}, restart="temporary")

    async with otp.open_tree(otp.Supervisor("root", [child("busy")])) as tree:
        root, parents = tree["root"], []
        for name in map(str, range(agent._IDLE_SERVERS + 1)):
            parents.append(warm_parent(await root.start_child(child(name))).pid)
            await root.terminate_child(name)
        await until(lambda: is_gone(parents[0]))
        await root.start_child(child("0"))
        assert tree["root/busy"].running and not any(map(is_gone, parents[1:]))

"""The vendors' own libraries, asked what they can answer without a GPU. Each gets a process to itself."""

import os
import subprocess
import sys

import pytest

from otptorch.native.gpu import discovery
from tests.native.support import vendor

pytestmark = pytest.mark.skipif(
    any(map(discovery.has_device_file, discovery.PLATFORMS)),
    reason="these answers are for a host without a GPU",
)

PRELUDE = """
import os
from otptorch.native import gpu

def failure(call):
    try:
        call()
    except gpu.errors.GpuError as error:
        return f"{type(error).__name__} {error.code} {error}"
"""


def answers(code, prefix=(), **env):
    command = [*map(str, prefix), sys.executable, "-c", PRELUDE + code]
    env = os.environ | {"NCCL_SOCKET_IFNAME": "lo"} | {name: str(value) for name, value in env.items()}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_nccl_gives_its_version_and_an_id_and_refuses_to_connect():
    version, ids, refusal = answers(
        "library = gpu.collectives('cuda')\n"
        "print(library.version(), library.can_connect, library.can_shrink)\n"
        "print(len(id := library.unique_id()), id != library.unique_id())\n"
        "print(failure(lambda: library.connect(id, 0, 1, 30).wait()))",
        OTPTORCH_COLLECTIVES_LIBRARY=vendor("pypi/nvidia/nccl/lib/libnccl.so.2"),
    )
    assert (version, ids) == ("(2, 32, 7) True True", "128 True")
    assert refusal.startswith("CollectiveError 1 ") and "unhandled cuda error" in refusal


ABANDON_AN_ID = """
import psutil
from otptorch.native.gpu import bootstrap, polling

def held():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()

library.unique_id()  # The first one also sets the library up.
before = held()
unique_id = library.unique_id()
with bootstrap.listening(unique_id):
    print(held()[0] - before[0])
print(polling.until(lambda: held() == before, 30))
"""


def test_nccls_listener_and_its_thread_end_though_no_rank_came():
    path = vendor("pypi/nvidia/nccl/lib/libnccl.so.2")
    code = f"library = gpu.collectives('cuda'){ABANDON_AN_ID}"
    assert answers(code, OTPTORCH_COLLECTIVES_LIBRARY=path) == ["1", "True"]


def test_rccls_listener_and_its_thread_end_though_no_rank_came():
    path = vendor("debian/usr/lib/*/librccl.so.1")
    loader = [vendor("debian/usr/lib/*/ld-linux*"), "--library-path", path.parent]
    code = f"library = gpu.collectives('hip'){ABANDON_AN_ID}"
    assert answers(code, loader, OTPTORCH_COLLECTIVES_LIBRARY=path)[-2:] == ["1", "True"]


def test_the_copy_of_nccl_that_is_already_loaded_is_the_one_used():
    path = vendor("pypi/nvidia/nccl/lib/libnccl.so.2")
    assert answers("print(gpu.collectives('cuda').path)", LD_PRELOAD=path) == [str(path.resolve())]


def test_nvidias_stub_driver_has_every_function_and_no_error_text():
    [refusal] = answers(
        "print(failure(gpu.driver('cuda').device_count))",
        OTPTORCH_DRIVER_LIBRARY=vendor("conda/targets/*/lib/stubs/libcuda.so"),
    )
    assert refusal == "GpuError 34 cuInit failed with error (34): no text"


def test_hip_has_every_function_and_finds_no_device():
    [refusal] = answers(
        "print(failure(gpu.driver('hip').device_count))",
        OTPTORCH_DRIVER_LIBRARY=vendor("conda/lib/libamdhip64.so.6"),
    )
    assert refusal.startswith("GpuError 100 hipInit failed with hipErrorNoDevice")


def test_an_old_rccl_gives_its_version_and_an_id_and_is_told_to_be_too_old():
    path = vendor("debian/usr/lib/*/librccl.so.1")
    # It was built for a newer C library than this host may have, so it runs under its own loader.
    loader = [vendor("debian/usr/lib/*/ld-linux*"), "--library-path", path.parent]
    *_, version, refusal = answers(
        "library = gpu.collectives('hip')\n"
        "print(library.version()[:2], len(id := library.unique_id()), library.can_shrink)\n"
        "print(failure(lambda: library.connect(id, 0, 1, 30)))",
        loader,
        OTPTORCH_COLLECTIVES_LIBRARY=path,
    )
    assert version == "(2, 13) 128 False"
    assert refusal.startswith("Unavailable") and "no non-blocking mode" in refusal

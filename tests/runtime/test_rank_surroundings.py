"""What an agent does for `otptorch launch`'s ranks: copies of their output, and binding them to a GPU."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from otptorch.runtime import binding, wire
from otptorch.runtime.output_copies import open_copies

# There is no GPU to be near, so this stands in for torch's choice of CPUs.
STAND_IN_FOR_TORCH = """
import os, sys, types
from otptorch.runtime import binding, wire

def near(*, gpu_index, numa_options):
    assert (gpu_index, numa_options) == (1, "socket"), "no such GPU"
    return {max(os.sched_getaffinity(0))}

numa = types.SimpleNamespace(NumaOptions=str, AffinityMode=str, _get_logical_cpus_to_bind_to=near)
sys.modules["torch.numa"] = types.SimpleNamespace(binding=numa)
binding.bind(wire.Binding(1, False, "socket"))
print(*os.sched_getaffinity(0), flush=True)
binding.bind(wire.Binding(2, False, "socket"))
"""


def launch_with(*copies):
    return wire.LaunchSpec("rank", "/", {}, None, cold=False, copies=list(copies))


@pytest.mark.parametrize("size", [1, 3, 100])
async def test_a_copy_is_the_same_however_the_output_is_cut_up(tmp_path, size):
    output = b"an apple\r\na pear\n\xff apple 1%\rapple 2%"
    whole, filtered = tmp_path / "new/whole", tmp_path / "filtered"
    launch = launch_with(wire.OutputCopy(1, str(whole)), wire.OutputCopy(1, str(filtered), "[0]:", ["apple"]))
    with ExitStack() as owned:
        for copy in open_copies(launch, owned):
            for start in range(0, len(output), size):
                await copy.write(output[start : start + size])
            await copy.write(b"")
    assert whole.read_bytes() == output
    assert filtered.read_bytes() == b"[0]:an apple\n[0]:\xff apple 1%\n[0]:apple 2%\n"


async def test_a_log_that_cannot_be_opened_is_an_error_and_a_full_disk_is_not():
    with ExitStack() as owned:
        with pytest.raises(OSError, match="Give --log-dir a folder"):
            open_copies(launch_with(wire.OutputCopy(1, "/dev/null/stdout.log")), owned)
        (copy,) = open_copies(launch_with(wire.OutputCopy(1, "/dev/full")), owned)
        await copy.write(b"a line\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"CUDA_VISIBLE_DEVICES": "1"}), ({"HIP_VISIBLE_DEVICES": "4, 6"}, {"HIP_VISIBLE_DEVICES": "6"})],
)
def test_a_virtual_local_rank_sees_only_its_own_gpu(monkeypatch, before, after):
    monkeypatch.setattr(os, "environ", dict(before))
    binding.bind(wire.Binding(1, True, None))
    assert os.environ == after
    with pytest.raises(ValueError, match="Lower --nproc-per-node"):
        binding.bind(wire.Binding(1, True, None))


def test_a_process_is_bound_to_the_cpus_that_torch_chooses():
    done = subprocess.run([sys.executable, "-c", STAND_IN_FOR_TORCH], capture_output=True, text=True)
    assert done.stdout.split() == [str(max(os.sched_getaffinity(0)))]
    assert "no such GPU" in done.stderr and "finds no CPUs near GPU 2" in done.stderr

"""A replacement finds what torch.compile made for the attempt before it."""

import os
import signal

import pytest

from otptorch.cluster import Local, Slurm
from otptorch.training import Checkpoints
from tests.training import probes
from tests.training.loops import finish, loop_job


@pytest.mark.thorough
def test_a_replacement_compiles_nothing_again(otptorch):
    def before(replica):
        import torch
        from torch._dynamo.utils import counters
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

        # An extern kernel alone, so that no C++ compiler is needed.
        torch.compile(torch.mm)(torch.ones(8, 8), torch.ones(8, 8))
        probes.note("cache", hits=counters["inductor"]["fxgraph_cache_hit"], triton=triton_cache_dir(0))

    cache = otptorch.folder / "cache"
    run = otptorch(loop_job({"before": before}, replicas=1, compile_cache=cache))
    run.wait_for("step_committed")
    os.kill(run.pid(0), signal.SIGKILL)
    run.wait_for("step_committed", attempt=2)
    finish(run)
    assert [entry["hits"] for entry in probes.notes(run.folder, "cache")] == [0, 1]
    assert list((cache / "replica-0/fxgraph").iterdir())
    [triton] = {entry["triton"] for entry in probes.notes(run.folder, "cache")}
    assert not triton.startswith(str(cache))


def test_it_is_kept_beside_the_checkpoints_when_hosts_may_change(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    assert loop_job(checkpoints=checkpoints, on=Local()).compile_cache is None
    assert loop_job(checkpoints=checkpoints, on=Slurm()).compile_cache == tmp_path / "compile-cache"

"""Each spec in supervisors/ at its real size: whether its bytes fit its memory and its timeouts.

The bytes are counted by real_size.py. The hardware, the rates and the allowances below are assumptions.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from otptorch.cli.run import load_spec
from otptorch.cluster import Kubernetes, Slurm
from otptorch.training.protocol.donors import _JOINERS_AT_ONCE
from tests.cluster.test_kubernetes_pod import order
from tests.support import ROOT

pytestmark = pytest.mark.thorough

SPECS = sorted((ROOT / "supervisors").glob("*.py"))
GIB = 1 << 30
# Bytes a second: from one host, as on half of a 10 Gb/s link, and from a whole replica to storage.
NETWORK = STORAGE = 0.5e9
C4_FILES, C4_BYTES = 1024, 330e9

# `gpu` is one rank's memory. `activations` is for that many `tokens`, and for FSDP's, NCCL's and the driver's
# buffers. CUDA graphs keep all those through a sync. `process` is a rank's host memory apart from our copies.
LARGE = {"parameters": 8_030_261_248, "tokens": 8192, "activations": 32 * GIB, "process": 6 * GIB}
ASSUMED = {
    "llama3_8b_slurm": LARGE | {"gpu": 80e9, "host": 512 * GIB},
    "llama3_8b_skypilot": LARGE | {"gpu": 80e9},
    "llama3_8b_kubernetes": LARGE | {"gpu": 64e9},  # One die of an MI250.
    # Its four replicas share one small GPU and one laptop.
    "small_llama": {"parameters": 2_229_504, "tokens": 128, "activations": GIB, "process": GIB}
    | {"gpu": 8 * GIB / 4, "host": 8 * GIB / 4},
}


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-size")
    env = {"PYTHONPATH": str(ROOT), "LOCAL_RANK": "0", "HF_HOME": str(folder / "hf")}
    argv = [sys.executable, "-m", "tests.cluster.real_size", *SPECS]
    output = subprocess.check_output(argv, cwd=folder, env=os.environ | env, text=True)
    return folder, json.loads(output.splitlines()[-1])


@pytest.fixture(params=SPECS, ids=lambda path: path.stem)
def spec(request, counted, monkeypatch):
    """The job, the bytes of one of its ranks, and what is assumed for it."""
    folder, ranks = counted
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("KUBECONFIG", str(folder / "absent"))
    name = request.param.stem
    return load_spec(str(request.param)), SimpleNamespace(**ranks[name]), SimpleNamespace(**ASSUMED[name])


def sync_seconds(job, rank):
    """In a ring, each member sends nearly twice its data."""
    return 2 * (job.replicas - 1) / job.replicas * rank.summed * job.procs_per_host / NETWORK


def save_seconds(job, rank):
    if job.checkpoints is None:
        return 0
    return rank.state * job.ranks / STORAGE


def test_the_whole_model_is_built_and_sharded_over_a_replica(spec):
    job, rank, assumed = spec
    assert (rank.parameters, rank.tokens) == (assumed.parameters, assumed.tokens)
    assert rank.weights == rank.summed == 4 * rank.parameters / job.ranks


def test_a_sync_and_a_save_fit_on_each_gpu(spec):
    _, rank, assumed = spec
    assert rank.peak > 2 * rank.weights + rank.optimizer  # So the gradients were counted.
    assert rank.peak + assumed.activations < 0.9 * assumed.gpu


def test_a_host_can_stage_a_save_while_it_syncs_and_heals(spec):
    job, rank, assumed = spec
    host = getattr(assumed, "host", None) or int(job.on.memory.rstrip("Gi+")) * GIB
    snapshots = min(_JOINERS_AT_ONCE, job.replicas - 1) * rank.optimizer
    assert job.procs_per_host * (assumed.process + rank.on_host + rank.staged + snapshots) < 0.9 * host


def test_each_transfer_ends_within_its_timeout(spec):
    job, rank, _ = spec
    first_heal = math.ceil(math.log2(job.replicas)) * rank.state * job.procs_per_host / NETWORK
    assert first_heal < job.timeouts.heal
    assert first_heal + sync_seconds(job, rank) < job.timeouts.for_collective
    assert save_seconds(job, rank) < job.timeouts.startup
    # The first half of a drain may go to finishing the round.
    assert sync_seconds(job, rank) + save_seconds(job, rank) < job.shutdown / 2


def test_the_scheduler_leaves_time_for_a_drain_and_room_for_checkpoints(spec):
    job, rank, _ = spec
    match job.on:
        case Slurm():
            assert job.on.warning > job.shutdown
        case Kubernetes():
            manifests = (ROOT / "supervisors/kubernetes/controller.yaml").read_text()
            *_, claim, controller = yaml.safe_load_all(manifests)
            for pod in (job.on.manifests(order())[0], controller["spec"]["template"]):
                assert pod["spec"]["terminationGracePeriodSeconds"] > job.shutdown
            assert int(job.on.scope()["grace"]) > job.shutdown  # What they get if the controller was killed.
            volume = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Ti")) << 40
            assert C4_BYTES + (job.checkpoints.keep + 1) * rank.state * job.ranks < volume


def test_the_data_is_read_from_a_folder(spec):
    """real_size.py has read a batch from such a folder, and would have ended at any use of the network."""
    job, rank, _ = spec
    if rank.dataset != "demo":
        # A relative path that a host lacks would be taken for a name on Hugging Face.
        assert rank.dataset == "c4" and Path(rank.dataset_path).is_absolute()
        # Otherwise every rank reads all the files, and throws most of each away.
        assert C4_FILES % (job.replicas * job.ranks) == 0

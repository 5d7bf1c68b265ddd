"""Llama 3 8B through SkyPilot: 4 replicas with 8 GPUs each, which sync every 20 steps.

It has not been run at this size, on a GPU or in a cloud. The tests check the spec, and that SkyPilot's
parser accepts its task.

Run it from a checkout of otptorch, on a machine in the hosts' own network: see docs/guides/skypilot.md. First
name your region and bucket below, and put the tokenizer in the bucket's Llama-3.1-8B/. Hosts read their data
from the bucket too, so fetch C4, which is about 300 GB, and copy it to the bucket's c4/:

    hf download allenai/c4 --repo-type dataset --include README.md --include "en/*" --local-dir c4

Then build the hosts' wheel, and start:

    pip wheel --no-deps --wheel-dir dist .
    otptorch run supervisors/llama3_8b_skypilot.py
    otptorch run supervisors/llama3_8b_skypilot.py:with_faults    # a collective fault every 180 s
"""

import sys
from dataclasses import replace

from otptorch.cluster import SkyPilot
from otptorch.training import DiLoCo, Faults, Timeouts, Titan, TrainingJob

INFRA = "gcp/us-central1"
BUCKET = "gs://your-bucket"
GPUS = 8


def config():
    from torchtitan.models.llama3.config_registry import llama3_8b

    config = llama3_8b()
    config.hf_assets_path = "/data/Llama-3.1-8B"
    config.dataloader.dataset_path = "/data/c4"  # With None, every rank streams it from Hugging Face.
    config.dump_folder = "/tmp/titan"
    config.parallelism.data_parallel_shard_degree = GPUS
    config.profiler.enable_profiling = False
    return config


# Replicas heal from each other. To outlast the loss of all four, add Checkpoints on a shared file system.
job = TrainingJob(
    "llama",
    Titan(config),
    replicas=4,
    min_replicas=2,
    procs_per_host=GPUS,
    sync=DiLoCo(every=20),
    # At the start, one replica sends its 160 GB of state to each of the other three.
    timeouts=Timeouts(heal=1200),
    # Half of a drain is for a last sync, in which each host sends 48 GB.
    shutdown=300,
    on=SkyPilot(
        infra=INFRA,
        accelerators="H100",
        memory="512+",
        file_mounts={"~/dist": "dist", "/data": {"source": BUCKET, "mode": "MOUNT"}},
        setup=f"""
            set -e
            PATH=~/.local/bin:$PATH  # Where SkyPilot puts uv.
            uv venv --python {sys.version_info.major}.{sys.version_info.minor} ~/otptorch
            uv pip install --python ~/otptorch "$(ls ~/dist/otptorch-*.whl)[titan]"
        """,
        python="~/otptorch/bin/python",
    ),
)


def with_faults():
    # At this rate a replica can be struck four times in ten minutes, which is no reason for new hosts.
    return replace(job, faults=Faults(every=180, kinds=["abort"]), max_restarts=6)

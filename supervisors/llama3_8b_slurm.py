"""Llama 3 8B on Slurm: 4 replicas of 8 GPUs, syncing every 20 steps. It has not been run at this size.

    otptorch run supervisors/llama3_8b_slurm.py --run-dir runs/llama
    otptorch run supervisors/llama3_8b_slurm.py:with_faults    # aborts a collective every 180 s

Set the partition to your cluster's. Its nodes need 8 GPUs of 80 GB, and 512 GiB of memory. Start it from a
folder that all nodes mount, with the tokenizer in assets/hf/Llama-3.1-8B and the data in assets/c4. Training
downloads nothing, so first fetch C4, which is about 300 GB:

    hf download allenai/c4 --repo-type dataset --include README.md --include "en/*" --local-dir assets/c4
"""

from dataclasses import replace
from pathlib import Path

from otptorch.cluster import Slurm
from otptorch.training import Checkpoints, DiLoCo, Faults, Timeouts, Titan, TrainingJob

ASSETS = Path("assets").absolute()


def config():
    from torchtitan.models.llama3.config_registry import llama3_8b

    config = llama3_8b()
    config.hf_assets_path = f"{ASSETS}/hf/Llama-3.1-8B"
    config.dataloader.dataset_path = f"{ASSETS}/c4"  # With None, every rank streams it from Hugging Face.
    return config


job = TrainingJob(
    "llama",
    Titan(config),
    replicas=4,
    procs_per_host=8,
    min_replicas=2,
    sync=DiLoCo(every=20),
    checkpoints=Checkpoints("outputs/llama3-8b/checkpoints", every=500),
    # At the start, one replica sends its 160 GB of state to each of the other three.
    timeouts=Timeouts(heal=1200),
    # Half of a drain is for a last sync and a save of those 160 GB. Slurm's warning must come before that.
    shutdown=900,
    on=Slurm(partition="gpu", time="24:00:00", warning=960, gpus=8, options=["--exclusive"]),
)

with_faults = replace(job, faults=Faults(every=180, kinds=["abort"]))

"""Llama 3 8B on Slurm: 4 replicas of 8 GPUs, syncing every 20 steps. It has not been run at this size.

    otptorch run supervisors/llama3_8b_slurm.py --run-dir runs/llama
    otptorch run supervisors/llama3_8b_slurm.py:with_faults    # aborts a collective every 180 s

Start it from a folder that all nodes mount, with the tokenizer in assets/hf/Llama-3.1-8B. Set the
partition and the sizes to your cluster's.
"""

from dataclasses import replace

from otptorch.cluster import Slurm
from otptorch.training import Checkpoints, DiLoCo, Faults, Titan, TrainingJob

job = TrainingJob(
    "llama",
    Titan("torchtitan.models.llama3.config_registry:llama3_8b"),
    replicas=4,
    procs_per_host=8,
    min_replicas=2,
    sync=DiLoCo(every=20),
    checkpoints=Checkpoints("outputs/llama3-8b/checkpoints", every=500),
    on=Slurm(partition="gpu", time="24:00:00", gpus=8, cpus=64, memory="0", options=["--exclusive"]),
)

with_faults = replace(job, faults=Faults(every=180, kinds=["abort"]))

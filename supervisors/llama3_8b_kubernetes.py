"""Llama 3 8B on 32 Kubernetes nodes with 8 AMD GPUs each: 4 replicas that sync every 20 steps.

It has not been run at this size, or on a GPU. The tests check the spec, and that Kubernetes accepts its pods.

Put this file, the tokenizer in Llama-3.1-8B/ and the data in c4/ on the volume of kubernetes/controller.yaml.
Training downloads nothing, so first fetch C4, which is about 300 GB:

    hf download allenai/c4 --repo-type dataset --include README.md --include "en/*" --local-dir /data/c4

In both files, name an image that has ROCm's torch and otptorch[titan,kubernetes]. Then apply the manifest.
For a collective fault every 180 s, end the spec's path there with :with_faults.
"""

from dataclasses import replace

from otptorch.cluster import Kubernetes
from otptorch.training import Checkpoints, DiLoCo, Faults, Titan, TrainingJob

IMAGE = "registry.example/otptorch:latest"
DATA = "/data"
HOSTS_PER_REPLICA, GPUS_PER_HOST = 8, 8


def config():
    from torchtitan.models.llama3.config_registry import llama3_8b

    config = llama3_8b()
    config.hf_assets_path = f"{DATA}/Llama-3.1-8B"
    config.dataloader.dataset_path = f"{DATA}/c4"  # With None, every rank streams it from Hugging Face.
    config.dump_folder = f"{DATA}/titan"
    config.parallelism.data_parallel_shard_degree = HOSTS_PER_REPLICA * GPUS_PER_HOST
    config.profiler.enable_profiling = False
    return config


job = TrainingJob(
    "llama",
    Titan(config),
    replicas=4,
    min_replicas=2,
    hosts_per_replica=HOSTS_PER_REPLICA,
    procs_per_host=GPUS_PER_HOST,
    sync=DiLoCo(every=20),
    checkpoints=Checkpoints(f"{DATA}/checkpoints", every=200),
    # Half of a drain is for a last sync and a save of 160 GB. The pods' grace period must outlast it.
    shutdown=900,
    # Add to the template what your cluster needs for RDMA.
    on=Kubernetes(
        image=IMAGE,
        gpu_resource="amd.com/gpu",
        cpus=64,
        memory="512Gi",
        template={
            "spec": {
                "terminationGracePeriodSeconds": 930,
                "containers": [{"volumeMounts": [{"name": "data", "mountPath": DATA}]}],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "otptorch"}}],
            }
        },
    ),
)


def with_faults():
    # At this rate a replica can be struck four times in ten minutes, which is no reason for new hosts.
    return replace(job, faults=Faults(every=180, kinds=["abort"]), max_restarts=6)

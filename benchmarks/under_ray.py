"""Runs train.py as TorchFT replicas under Ray Train, which replaces only the replicas that have failed."""

import os
import runpy
import sys
from pathlib import Path

import ray
import ray.train
from ray.train.torch import TorchTrainer
from ray.train.v2.torch.torchft_config import TorchftConfig


def train(config):
    os.environ["REPLICA_GROUP_ID"] = str(ray.train.get_context().get_world_rank())
    # Ray numbers the workers of the whole job, but to TorchFT each is the only rank of its replica.
    os.environ.update(RANK="0", WORLD_SIZE="1")
    runpy.run_path(config["script"])["main"](config["log_path"])


def main(replicas, heartbeat_ms, poll_seconds, script, log_path):
    folder = Path(log_path).parent
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=poll_seconds)
    # Ray keeps an idle process ready for each CPU that it is told of, so there are enough for replacements.
    ray.init(
        num_cpus=2 * int(replicas),
        include_dashboard=False,
        log_to_driver=False,  # Forwarding TorchFT's many lines would take time from the steps.
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder / "ray"),
    )
    lighthouse = {"min_replicas": 1, "join_timeout_ms": 60000, "heartbeat_timeout_ms": int(heartbeat_ms)}
    TorchTrainer(
        train,
        train_loop_config={"script": script, "log_path": log_path},
        scaling_config=ray.train.ScalingConfig(num_workers=int(replicas)),
        torch_config=TorchftConfig(lighthouse_kwargs=lighthouse, backend="gloo"),
        run_config=ray.train.RunConfig(
            storage_path=str(folder / "results"), failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])

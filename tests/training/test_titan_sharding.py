"""A replica of several GPUs, as far as TorchTitan gets with a fake process group and meta tensors."""

import subprocess
import sys

import pytest

_SHARD_LLAMA = """
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from otptorch.training.compat import titan_cpu
from otptorch.training.titan import trainer as titan
from torchtitan.distributed import ParallelDims, utils

config = titan.configure("torchtitan.models.llama3.config_registry:llama3_debugmodel", "cuda")
titan_cpu.use_cpu()  # For the device mesh alone. The config stays the one for a GPU.
dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
utils.set_spmd_backend(config.parallelism.spmd_backend)
config.model_spec.model.update_from_config(config=config)
with torch.device("meta"):
    model = config.model_spec.model.build()
config.model_spec.parallelize_fn(
    model,
    parallel_dims=ParallelDims.from_config(config.parallelism, 8),
    training=config.training,
    parallelism=config.parallelism,
    compile_config=config.compile,
    ac_config=config.activation_checkpoint,
    dump_folder=config.dump_folder,
)
print({each.numel() // each.to_local().numel() for each in model.parameters()})
"""


@pytest.mark.thorough
def test_the_config_for_gpus_shards_every_parameter_over_eight_ranks():
    output = subprocess.check_output([sys.executable, "-c", _SHARD_LLAMA], text=True)
    assert output.splitlines()[-1] == "{8}"

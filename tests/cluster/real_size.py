"""Builds one rank of each spec at its real size, on meta tensors, and prints what it holds as JSON.

    python -m tests.cluster.real_size SPEC.py...

Run it in an empty folder. The trainer is TorchTitan's own, from the config that a GPU would get. The state,
the sync algorithm and the mean are ours. What stands in for the rest: torch's fake process group, a small
tokenizer, and a few documents in the layout of C4. No forward or backward pass is run.
"""

import gzip
import json
import os
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import adam
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from otptorch.cli.run import load_spec
from otptorch.training import EveryStep
from otptorch.training.compat import titan_cpu
from otptorch.training.demo.corpus import prepare
from otptorch.training.loop.averaging.means import BucketMemory, Means
from otptorch.training.state import algorithms
from otptorch.training.state.state import State
from otptorch.training.state.tensors import local
from otptorch.training.titan import trainer as titan

C4_CARD = """\
---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/c4-train.*.json.gz
- config_name: not-downloaded
  data_files:
  - split: train
    path: other/*.json.gz
---
"""


class Memory(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local shards.
        result = operation(*args, **(kwargs or {}))
        self.count(result)
        return result

    def count(self, tensors):
        for tensor in tensors_in(tensors):
            storage = tensor.untyped_storage()
            if type(tensor) is torch.Tensor and tensor.is_meta and storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def on_host(self, like, dtype=None):
        """Stands in for a tensor in host memory, which is not counted."""
        tensor = torch.empty(local(like).shape, dtype=dtype or like.dtype, device="meta")
        storage = tensor.untyped_storage()
        if storage in self._known:
            self.now -= storage.nbytes()
            weakref.finalize(storage, self._add, storage.nbytes())
        self._known.add(storage)
        return tensor

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


class StandInPeers:
    """Stands in for the other replicas, and counts the bytes that are summed with them."""

    device = torch.device("meta")

    def __init__(self):
        self.bytes = 0

    def sum(self, tensor):
        self.bytes += tensor.nbytes
        return tensor


def tensors_in(state):
    return [local(leaf) for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]


def size(state):
    return sum(tensor.nbytes for tensor in tensors_in(state))


def stand_in_c4():
    folder = Path("c4").absolute()
    (folder / "en").mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text(C4_CARD)
    documents = (json.dumps({"text": "the quick brown fox " * 500}) + "\n") * 1000
    (folder / "en/c4-train.00000-of-00001.json.gz").write_bytes(gzip.compress(documents.encode()))
    return str(folder)


def build_on_meta(config, ranks):
    from torchtitan.tools import utils

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    titan_cpu.use_cpu()  # For the device mesh. The config stays the one for a GPU.
    utils.device_type = "meta"
    utils.get_local_device = lambda: torch.device("cpu")
    adam._device_dtype_check_for_fused = lambda parameter: None  # It has a kernel for meta tensors too.
    config.dump_folder = "dump"
    config.debug.seed = 0
    return titan.build(config)


def measure(job):
    config = titan.configure(job.workload.config, "cuda")
    facts = {"dataset": config.dataloader.dataset, "dataset_path": config.dataloader.dataset_path}
    if config.dataloader.dataset == "c4":
        config.dataloader.dataset_path = stand_in_c4()
        config.hf_assets_path = str(prepare(Path.cwd(), None))
    adapter = build_on_meta(config, job.ranks)
    trainer = adapter.trainer
    facts["tokens"] = next(iter(trainer.dataloader))[1].numel()

    memory, peers = Memory(), StandInPeers()
    algorithms._host_copy = memory.on_host
    state = State(adapter.model_parts, adapter.stateful, job.sync)
    facts["parameters"] = sum(each.numel() for each in state.parameters)
    facts["weights"] = size(state.parameters)
    facts["optimizer"] = size(state.export_object("optimizer"))
    # Under CUDA graphs, TorchTitan keeps the gradients from step to step.
    for parameter in state.trained:
        parameter.grad = torch.empty_like(parameter)

    whole = [state.parameters, state.buffers, state.export_objects()]
    memory.count([whole, state.algorithm.last_synced(), [each.grad for each in state.trained]])
    with memory:
        algorithm = state.algorithm
        means = Means(
            peers,
            BucketMemory(peers.device),
            algorithm.like(),
            None,
            in_place=isinstance(job.sync, EveryStep),
            room=algorithm.room_for_means,
        )
        for bucket in means.buckets(range(len(state.trained))):
            terms = {place: algorithm.offer(place) for place in bucket}
            means.average(terms, 1, job.replicas)
        algorithm.apply(means.results, range(len(state.trained)))
        del means, terms
        # TorchTitan's state_dict gathers its fused attention weights, so this is more than the rank's share.
        facts["staged"] = size([state.export_objects(), [part.state_dict() for part in state.parts]])
    facts["peak"], facts["summed"] = memory.peak, peers.bytes
    facts["on_host"] = 0
    if not isinstance(job.sync, EveryStep):
        facts["on_host"] = size([algorithm.last_synced(), algorithm.room_for_means])
        # The outer step brings three tensors to the device at a time, which meta tensors do not show.
        facts["peak"] += 3 * max(map(size, state.trained))
    facts["state"] = size(whole)
    trainer.close()
    dist.destroy_process_group()
    return facts


def refuse_the_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("A spec has used the network.", file=sys.stderr, flush=True)
        os._exit(1)  # An exception might be taken for an outage, and swallowed.


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    print(json.dumps({Path(path).stem: measure(load_spec(path)) for path in sys.argv[1:]}))

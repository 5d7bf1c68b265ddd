"""Which of a replica's ranks get the same samples, where they hold different layers."""

import json
from pathlib import Path

import pytest

from otptorch.training import TrainingJob

pytestmark = pytest.mark.long


def two_stages(replica):
    """Each rank has a layer of its own. It records what each way of splitting a model is given to read."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    from otptorch.training.loop.data.parts import DefaultPart
    from otptorch.training.protocol.sync import UnfitLoop

    dist.init_process_group("gloo")
    data_mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]

    def layer(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 2)

    stage = layer(replica.rank)
    replica.manage(stage, torch.optim.SGD(stage.parameters()))

    def default_part(model):
        part = DefaultPart(replica.rank, replica.size)
        part.learn(model, {each: name for name, each in model.named_parameters()}, replica._driver.ranks)
        try:
            return part()
        except UnfitLoop:
            return "refused"

    found = {
        "copies": default_part(layer(0)),
        "other names": default_part(torch.nn.ModuleDict({str(replica.rank): layer(0)})),
        "sharded stages": default_part(fully_shard(layer(0), mesh=data_mesh)),
    }
    data = torch.arange(16.0).view(8, 2)
    with pytest.raises(UnfitLoop, match="data_mesh="):
        len(replica.loader(data, 2))
    for batch in replica.batches(replica.loader(data, 2, data_mesh=data_mesh)):
        found.setdefault("samples", []).extend(batch[:, 0].tolist())
        stage(batch).sum().backward()
        replica.step()
    Path(f"{replica.rank}.json").write_text(json.dumps(found))


def test_the_stages_of_a_pipeline_get_the_same_samples_or_none(otptorch):
    run = otptorch(TrainingJob("job", two_stages, procs_per_host=2))
    run.wait()
    first, second = (json.loads((run.folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["samples"] == second["samples"] and sorted(first["samples"]) == list(range(0, 16, 2))
    assert (first["copies"], second["copies"]) == ([0, 2], [1, 2])
    assert [each[way] for each in (first, second) for way in ("other names", "sharded stages")] == [
        "refused"
    ] * 4

"""`otptorch export`, and the names that a checkpoint gives to tensors."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict

from otptorch.cli import main
from otptorch.training import EveryStep
from otptorch.training.protocol.progress import Progress
from otptorch.training.state.checkpoint import contents, folder
from otptorch.training.state.checkpoint.disks import Disk
from otptorch.training.state.state import State

DATA = Path(__file__).parent.parent / "data"
ALONE = SimpleNamespace(rank=0, size=1, group=None)
load_file = pytest.importorskip("safetensors.torch").load_file


def trained():
    inner = torch.nn.ModuleDict({"module": torch.nn.Linear(3, 5), "tied": torch.nn.Linear(3, 5)})
    inner.tied.weight = inner.module.weight
    inner.register_buffer("flags", torch.tensor([True, False, True]))
    inner.register_buffer("third", torch.ones(3, dtype=torch.bfloat16) / 3)
    inner.register_buffer("none", torch.ones(0, 2))
    inner.register_buffer("count", torch.tensor(7))
    model = torch.compile(torch.nn.Sequential(checkpoint_wrapper(inner)))
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def saved(tmp_path):
    model, optimizer = trained()
    partial = folder.new_partial(tmp_path / "saves", 3)
    state = State([model], {"optimizer": optimizer}, EveryStep())
    contents.write(contents.collect(state, Progress(step=3), {}), Disk(), partial, ALONE)
    files = folder.checksums(partial.iterdir())
    return folder.publish(partial, folder.Manifest(2, 3, 1, 1, "job", files=files)), model, optimizer


def test_torchs_own_state_dict_functions_find_the_model_and_the_optimizer_under_their_names(saved):
    checkpoint, model, optimizer = saved
    weights, moments = get_state_dict(*trained())
    loaded = {"model": weights, "optimizer": {"state": moments["state"]}}
    for each in moments["state"].values():
        each["exp_avg"].zero_()
    dcp.load(loaded, checkpoint_id=checkpoint, no_dist=True)
    expected = get_state_dict(model, optimizer)
    torch.testing.assert_close(loaded, {"model": expected[0], "optimizer": {"state": expected[1]["state"]}})


def test_the_file_has_the_plain_models_state(saved, tmp_path, capsys):
    checkpoint, model, optimizer = saved
    assert main(["export", str(checkpoint.parent), str(tmp_path / "out.safetensors")]) == 0
    expected = get_state_dict(model, optimizer)[0]
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, rtol=0, atol=0)
    assert "0.module.weight" in expected and "8 tensors" in capsys.readouterr().out


@pytest.mark.parametrize("checkpoint", ["checkpoint-v1/step-00000008", "run-7ae5578/saves/step-00000004"])
def test_format_1_is_exported_whole_even_if_it_was_sharded(checkpoint, tmp_path):
    assert main(["export", str(DATA / checkpoint), str(tmp_path / "out.safetensors")]) == 0
    exported = load_file(tmp_path / "out.safetensors")
    stored = {name: torch.empty_like(tensor) for name, tensor in exported.items()}
    dcp.load({"model": stored}, checkpoint_id=DATA / checkpoint, no_dist=True)
    assert len(stored) >= 2 and all(torch.equal(exported[name], stored[name]) for name in stored)


def test_what_cannot_be_exported_is_refused_and_leaves_the_target_as_it_was(saved, tmp_path, capsys):
    target = tmp_path / "out.safetensors"
    target.write_text("earlier")
    damaged = shutil.copytree(saved[0], tmp_path / "damaged")
    next(damaged.glob("*.distcp")).write_bytes(b"x")
    for source, out, words in [
        (damaged, target, "is damaged"),
        (tmp_path / "nothing", target, "there is no checkpoint"),
        (saved[0], tmp_path / "no/such.safetensors", "No such file"),
        (saved[0], tmp_path / "saves", "Is a directory"),
    ]:
        assert main(["export", str(source), str(out)]) == 2 and words in capsys.readouterr().err
    assert target.read_text() == "earlier" and not list(tmp_path.glob(".export*"))


@pytest.mark.parametrize(("name", "status"), [("weight", 2), ("running_mean", 0)])
def test_a_tensor_that_differs_between_ranks_is_named_and_a_trained_one_is_refused(
    name, status, tmp_path, capsys
):
    keys = ["model.weight", "model.running_mean", "optimizer.state.weight.exp_avg", f"rank1.model.{name}"]
    partial = folder.new_partial(tmp_path / "saves", 3)
    dcp.save({key: torch.ones(2) for key in keys}, checkpoint_id=partial, no_dist=True)
    folder.publish(partial, folder.Manifest(2, 3, 1, 2, "job", files=folder.checksums(partial.iterdir())))
    target = tmp_path / "out.safetensors"
    assert main(["export", str(tmp_path / "saves"), str(target)]) == status
    assert target.exists() == (status == 0)
    assert name in "".join(capsys.readouterr()).splitlines()[-1]

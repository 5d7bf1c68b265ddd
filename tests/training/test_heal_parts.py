"""What a heal copies, with the donor and the joiner in one process."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from otptorch.training import LocalSGD
from otptorch.training.rank.devices import side_stream
from otptorch.training.state.heal.parts import DonatedState, load, update_bulk
from otptorch.training.state.state import State


def side(device="cpu", dtype=torch.float32):
    model = torch.nn.Linear(4, 4, device=device)
    model.frozen = torch.nn.ParameterList(
        torch.nn.Parameter(torch.rand(shape, device=device).to(dtype), requires_grad=False)
        for shape in [(1 << 16,), (3,), (0, 2)]
    )
    optimizer = torch.optim.Adam([model.weight, model.bias])
    model(torch.rand(4, device=device)).sum().backward()
    optimizer.step()
    return State([model], {"optimizer": optimizer}, LocalSGD())


def moment(state):
    return state.stateful["optimizer"].state[state.trained[0]]["exp_avg"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("part", [slice(None), slice(1, 2)], ids=["all", "one"])
def test_a_frozen_parameter_that_is_written_during_the_copy_is_sent_again(dtype, part):
    donor, joiner = side(dtype=dtype), side(dtype=dtype)
    donated = DonatedState(donor, trains_on=True)
    bulk = tree_map_only(torch.Tensor, torch.clone, donated.bulk()["bulk"])
    donor.frozen[0].data[part].add_(1)
    rest = donated.rest(trains_on=True)["rest"]
    update_bulk(bulk, rest)
    load(joiner, bulk, rest)
    assert [*rest["frozen"]] == [0] and all(map(torch.equal, donor.frozen, joiner.frozen))


def test_an_optimizers_state_goes_into_the_one_that_the_joiner_has():
    donor, joiner = side(), side()
    donated, place = DonatedState(donor, trains_on=True), moment(joiner)
    load(joiner, donated.bulk()["bulk"], donated.rest(trains_on=True)["rest"])
    assert moment(joiner).data_ptr() == place.data_ptr() and torch.equal(place, moment(donor))


def test_a_donor_in_the_middle_of_a_step_gives_the_buffers_from_before_it():
    donor = side()
    donor.parts[0].register_buffer("mean", torch.zeros(1))
    donor.begin_step()
    donor.parts[0].mean.add_(1)
    rest = DonatedState(donor, trains_on=False).rest(trains_on=False)["rest"]
    assert rest["buffers"][0].item() == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_a_donors_copy_follows_a_step_that_is_still_running_on_another_stream():
    state = side("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        moment(state).fill_(7)
    donated = DonatedState(state, trains_on=True)
    with side_stream():
        tensors = donated.bulk()["bulk"]["optimizer"]
    assert tensors["['state'][0]['exp_avg']"].eq(7).all()

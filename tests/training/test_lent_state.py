"""What a loan holds, with both of its sides in one process."""

import pytest
import torch

from otptorch.training.loop.algorithms import Weights
from otptorch.training.rank.lender import _side_stream
from otptorch.training.rank.loan import Loan, load_bulk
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
    state = State([model], {"optimizer": optimizer})
    return state, Weights(state.trained)


def moment(state):
    return state.stateful["optimizer"].state[state.trained[0]]["exp_avg"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("part", [slice(None), slice(1, 2)], ids=["all", "one"])
def test_a_frozen_parameter_that_is_written_during_the_copy_is_sent_again(dtype, part):
    donor, joiner = side(dtype=dtype), side(dtype=dtype)
    loan = Loan(*donor)
    load_rest = load_bulk(*joiner, loan.bulk())
    donor[0].frozen[0].data[part].add_(1)
    load_rest(rest := loan.rest())
    assert [*rest["frozen"]] == [0] and all(map(torch.equal, donor[0].frozen, joiner[0].frozen))


def test_an_inner_state_goes_into_the_one_that_the_joiner_has():
    donor, joiner = side(), side()
    loan, place = Loan(*donor), moment(joiner[0])
    load_bulk(*joiner, loan.bulk())(loan.rest())
    assert moment(joiner[0]).data_ptr() == place.data_ptr() and torch.equal(place, moment(donor[0]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_a_snapshot_follows_a_step_that_is_still_running_on_another_stream():
    state, algorithm = side("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        moment(state).fill_(7)
    loan = Loan(state, algorithm)
    with _side_stream(0):
        inner = loan.bulk()["inner"]
    assert inner["['state'][0]['exp_avg']"][0].eq(7).all()

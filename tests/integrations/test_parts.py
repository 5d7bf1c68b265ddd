"""Parts of the integrations that need no job."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler

from otptorch.integrations.common.counting import CountedMean
from otptorch.training.protocol import history
from otptorch.training.protocol.history import HistoryKeeper, HistoryNews, HistoryWanted


@pytest.mark.parametrize("counts", [(1, 7, 3), (0, 2, 5)])
def test_without_a_job_weighed_batches_give_the_mean_over_all_tokens(counts):
    weight = torch.nn.Parameter(torch.ones(()))
    tokens = torch.arange(float(sum(counts)))
    counted = CountedMean()
    for _ in range(2):
        weight.grad = None
        for batch in tokens.split(counts):
            counted.note(len(batch))
            loss = (weight * batch).sum() / max(1, len(batch))
            (counted.weigh(loss) / len(counts)).backward()
        counted.end_step([weight], len(counts))
        assert weight.grad == pytest.approx(tokens.mean())


@pytest.mark.parametrize("count", [-1, 0.5])
def test_a_count_must_be_a_whole_number(count):
    with pytest.raises(ValueError, match="Use a whole number"):
        CountedMean().note(count)


def asked(keeper, *known, rank=0, is_training=True):
    return keeper.answer(rank, HistoryWanted(frozenset(known)), is_training=is_training)


def test_a_replacement_gets_the_records_that_it_lacks_and_only_while_the_job_trains():
    keeper = HistoryKeeper(ranks=2)
    keeper.keep(0, HistoryNews(3, {"a": b"1"}, is_whole=True))
    keeper.keep(0, HistoryNews(9, {"b": b"2"}))
    assert asked(keeper) == HistoryNews(9, {"a": b"1", "b": b"2"})
    assert asked(keeper, "a") == HistoryNews(9, {"b": b"2"})
    assert asked(keeper, rank=1) == asked(keeper, is_training=False) == HistoryNews()
    keeper.keep(0, HistoryNews(2, is_whole=True))
    assert asked(keeper) == HistoryNews(2)


def test_a_history_with_a_gap_is_not_handed_out(monkeypatch):
    monkeypatch.setattr(history, "_MOST_BYTES", 4)
    keeper = HistoryKeeper(ranks=2)
    keeper.keep(0, HistoryNews(9, {"b": b"2"}))
    assert asked(keeper) == HistoryNews()
    keeper.keep(0, HistoryNews(10, {"a": b"too long"}, is_whole=True))
    keeper.keep(0, HistoryNews(11))
    assert asked(keeper) == HistoryNews()


def decay(step, *, num_training_steps):
    return 1 - step / num_training_steps


@pytest.mark.parametrize(
    ("make", "follows_optimizer", "expected"),
    [
        (partial(lr_scheduler.LambdaLR, lr_lambda=partial(decay, num_training_steps=400)), True, 100),
        (partial(lr_scheduler.OneCycleLR, max_lr=1, epochs=2, steps_per_epoch=21), True, 11),
        (partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=40), False, None),
        (partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1), True, None),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=40), True, None),
    ],
)
def test_an_accelerate_scripts_last_step_is_known_only_from_a_schedule_that_ends(
    make, follows_optimizer, expected
):
    from otptorch.integrations.accelerate.schedulers import planned_steps

    scheduler = make(torch.optim.SGD([torch.nn.Parameter(torch.ones(()))], lr=1, momentum=0.9))
    prepared = SimpleNamespace(scheduler=scheduler, step_with_optimizer=follows_optimizer)
    assert planned_steps([prepared], ranks=4) == expected

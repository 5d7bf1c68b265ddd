import random

import pytest
import torch

from otptorch.training.loop.averaging.exact import ExactSum


def integers(exact, place, scale, last):
    out = torch.empty(exact.size(place), dtype=torch.int64)
    exact.write_integers(place, scale, last, out=out)
    return out


def total(groups, like, terms):
    """Each group of terms is summed by itself, as by one replica, which never adds its last one."""
    sums = [ExactSum(like, terms) for _ in groups]
    for each, group in zip(sums, groups, strict=True):
        for term in group:
            assert each.measure(term)
            if term is not group[-1]:
                each.add(term)
    lasts = [group[-1] if group else [None] * len(like) for group in groups]
    results = []
    for place, scale in enumerate(map(max, zip(*(each.scales for each in sums), strict=True))):
        parts = [integers(each, place, scale, last[place]) for each, last in zip(sums, lasts, strict=True)]
        results.append(sums[0].quotient(place, scale, sum(parts), 1) if scale else None)
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e28])
def test_the_sum_is_the_same_however_its_terms_are_dealt_and_is_right(dtype, scale):
    chance = random.Random(0)
    torch.manual_seed(0)
    terms = [[torch.randn(5, 7, dtype=dtype).t() * scale * 10 ** chance.uniform(-8, 8)] for _ in range(12)]
    (first,) = total([terms], terms[0], 12)
    for replicas in (2, 5, 13):
        chance.shuffle(terms)
        assert torch.equal(total([terms[n::replicas] for n in range(replicas)], terms[0], 12)[0], first)
    right = sum(term.to(torch.complex128) for (term,) in terms)
    assert (first - right).abs().max() <= max(torch.finfo(dtype).eps, 2**-34) * right.abs().max()


def test_small_elements_beside_large_ones_keep_their_precision():
    term = torch.tensor([1.0, 1e-3, -3e-6])
    assert torch.allclose(total([[[term] for _ in range(4)]], [term], 4)[0], 4 * term, rtol=1e-6, atol=0)


def test_the_most_terms_at_the_largest_digits_do_not_overflow():
    term = torch.tensor([1 - 2**-24, -1 + 2**-24])
    each = ExactSum([term], 2**15)
    each.measure([term])
    (scale,) = each.scales
    assert torch.equal(each.quotient(0, scale, integers(each, 0, scale, term) * 2**15, 2**15), term)


def test_an_unused_tensor_has_no_sum_and_a_term_that_is_not_finite_is_turned_down():
    like = [torch.ones(2), torch.ones(2), torch.ones(0)]
    unused, zero, empty = total([[[None, torch.zeros(2), torch.ones(0)]], []], like, 2)
    assert unused is None and zero.tolist() == [0, 0] and empty.tolist() == []
    assert not ExactSum(like, 2).measure([torch.tensor([1, torch.nan]), None, None])

import random

import pytest
import torch

from otptorch.training.loop.exact import ExactSum


def total(groups, like, terms):
    """Each group of terms is summed by itself, as by one replica."""
    sums = [ExactSum(like, terms) for _ in groups]
    for each, group in zip(sums, groups, strict=True):
        assert all(each.add(term) for term in group)
    scales = bytes(map(max, zip(*(each.scales for each in sums), strict=True)))
    return sums[0].quotient(sum(each.as_integers(scales) for each in sums), scales, 1)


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
    assert torch.allclose(total([[[term]] * 4], [term], 4)[0], 4 * term, rtol=1e-6, atol=0)


def test_the_most_terms_at_the_largest_digits_do_not_overflow():
    term = torch.tensor([1 - 2**-24, -1 + 2**-24])
    each = ExactSum([term], 2**15)
    each.add([term])
    scales = bytes(each.scales)
    assert torch.equal(each.quotient(each.as_integers(scales) * 2**15, scales, 2**15)[0], term)


def test_an_unused_tensor_has_no_sum_and_a_term_that_is_not_finite_is_turned_down():
    like = [torch.ones(2), torch.ones(2), torch.ones(0)]
    unused, zero, empty = total([[[None, torch.zeros(2), torch.ones(0)]], []], like, 2)
    assert unused is None and zero.tolist() == [0, 0] and empty.tolist() == []
    assert not ExactSum(like, 2).add([torch.tensor([1, torch.nan]), None, None])

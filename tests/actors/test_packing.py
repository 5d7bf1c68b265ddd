"""What a received value keeps of its message's memory."""

import os
import weakref

import numpy as np
import pytest
import torch

from otptorch.actors.transport.packing import pack, unpack
from otptorch.net import segments


@pytest.fixture(autouse=True)
def no_spares():
    yield
    segments.release_spares()


def received(value, *, shared=True):
    """The value as it arrives, and a weak reference to its message's memory."""
    packed = pack(value, "a value", limit=1 << 30)
    if shared:
        payload = segments.attach(os.dup(packed.shared.fd), packed.size)
    else:
        payload = np.array(packed.shared.contents).data
    return unpack(payload), weakref.ref(payload.obj)


@pytest.mark.parametrize("shared", [True, False], ids=["shared memory", "socket"])
@pytest.mark.parametrize("size", [1, 1 << 15, (1 << 19) + 1])
@pytest.mark.parametrize("arange", [torch.arange, np.arange], ids=["tensor", "array"])
def test_keeping_a_small_part_does_not_keep_the_message(arange, size, shared):
    (large, small), message = received([arange(4 * size + (1 << 16)), arange(size)], shared=shared)
    assert message() is not None, "the large part is not copied"
    del large
    assert message() is None
    small += 1
    assert (small == arange(size) + 1).all()


def test_a_segment_is_reused_only_when_no_receiver_has_it():
    size = (1 << 20) + 5
    first, _ = received(torch.full([size], 1))
    first[0] = 7
    second, _ = received(torch.full([size], 2))
    assert first[1:].unique().tolist() == [1] and second.unique().tolist() == [2]
    address = first.data_ptr()
    assert address % (2 << 20) < 4096, "huge pages need the message to be aligned"
    del first, second
    for _ in range(2):
        assert received(torch.full([size], 3))[0].unique().tolist() == [3]
    assert len(segments._pool._segments) == 2


def test_messages_beyond_the_limit_on_mappings_are_copied(monkeypatch):
    monkeypatch.setattr(segments, "_MAPPING_LIMIT", len(segments._mappings))
    kept = [received(np.full(1 << 18, number))[0] for number in range(3)]
    assert [array[-1] for array in kept] == [0, 1, 2] and len(segments._pool._segments) == 1

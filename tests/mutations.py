"""Seeded damage to real input, for the fuzz tests. FUZZ_SEED and FUZZ_SCALE vary and lengthen them."""

import copy
import math
import os
import random

_INTEGERS = [0, -1, 7, 2**31, 2**53, -(2**53), 2**63 - 1, -(2**63), 2**64 - 1]
_FLOATS = [0.0, -1.5, 5e-324, 1e-300, 1e12, -1e12, 1.7e308, -1.7e308, math.inf, math.nan]
_TEXTS = ["", " ", "/", "\n", "\0\x1b[2J", "a/" * 200, "9" * 5000, "job", "job/replica-1", "$\\x$", "\ud800"]
_TIMES = ["0001-01-01T00:00:00+23:00", "1971-01-01", "9998-12-31T23:59:59Z", "9999-12-31T23:59:59-23:00"]
_ANY = [None, True, [], [[]], [None], {}, {"kind": "new"}, *_INTEGERS, *_FLOATS, *_TEXTS]


def chances(count):
    """A generator of random numbers for each case."""
    seed, scale = os.environ.get("FUZZ_SEED", ""), int(os.environ.get("FUZZ_SCALE", "1"))
    return (random.Random(f"{seed} {number}") for number in range(count * scale))


def with_bad_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 1, 4, 50])] = chance.choice(
            [b"", b"\xff", chance.randbytes(1), chance.randbytes(4), data[other : other + 20]]
        )
    return bytes(data)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def with_a_bad_field(chance, value, *, huge=()):
    """A copy with one field gone or changed. Most keep their type, and so get past the decoder."""
    holder, key = chance.choice(list(_places(value := copy.deepcopy(value))) or [([None], 0)])
    alike = {int: [*_INTEGERS, *huge], float: _FLOATS, str: _TIMES if key == "timestamp" else _TEXTS}
    if (roll := chance.random()) < 0.1:
        del holder[key]
    else:
        holder[key] = chance.choice(_ANY if roll < 0.25 else alike.get(type(holder[key]), [[], {}, None]))
    return value


def disordered(chance, items):
    """With some left out, repeated or moved."""
    items = list(items)
    for _ in range(chance.choice([0, 1, 5, 30])):
        at, size = chance.randrange(len(items) + 1), chance.choice([1, 1, 1, 10])
        part = items[at : at + size]
        if chance.random() < 0.6:
            del items[at : at + size]
        if chance.random() < 0.7:
            items[(to := chance.randrange(len(items) + 1)) : to] = part
    return items

"""A profile of a trainer by wall time: how long each action of the protocol took, and when.

A sampling profiler cannot say where one step's stall comes from, because that step is one in dozens. This
times every action, so that the steps round a heal can be picked out afterwards.
"""

import os
import statistics
import time
from collections import Counter, defaultdict
from typing import NamedTuple

# What each action is for. The others are counted as "the rest".
PARTS = {
    "Receive": "waiting for the quorum",
    "ShareHeaders": "group and headers",
    "Compare": "comparing states",
    "Average": "averaging",
    "Confirm": "averaging",
    "Apply": "updating",
    "Update": "updating",
}


class Span(NamedTuple):
    began: float
    seconds: float
    replica: int
    action: str


def record(folder, replica):
    """In a trainer: from now on, write a line for each action."""
    from otptorch.training.loop.driver import Driver

    carry_out = Driver._do
    log = (folder / f"timeline-{os.getpid()}").open("a", buffering=1)

    def timed(driver, action):
        began = time.time()
        result = carry_out(driver, action)
        log.write(f"{began} {time.time() - began} {replica.index} {type(action).__name__}\n")
        return result

    Driver._do = timed


def read(folder):
    lines = (line for path in folder.glob("timeline-*") for line in path.read_text().split("\n")[:-1])
    return [
        Span(float(began), float(seconds), int(replica), action)
        for began, seconds, replica, action in map(str.split, lines)
    ]


def _parts_of(spans, replicas, since, until):
    """The mean over these replicas of the seconds in each part."""
    seconds = Counter()
    for span in spans:
        if span.replica in replicas and since <= span.began < until:
            seconds[PARTS.get(span.action, "the rest")] += span.seconds / len(replicas)
    return seconds


def profile(spans, windows):
    """Milliseconds in each part, as the median of some windows. Each is (replicas, since, until)."""
    samples = defaultdict(list)
    for window in windows:
        seconds = _parts_of(spans, *window)
        for part in dict.fromkeys([*PARTS.values(), "the rest"]):
            samples[part].append(seconds[part])
    return {part: round(1000 * statistics.median(values), 1) for part, values in samples.items()}

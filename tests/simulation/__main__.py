"""Runs many schedules: `python -m tests.simulation --schedules 1000000`, or one again with `--first SEED`."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World

_CHUNK = 500


def _collect_seldom():
    """Most of a world is in use until its end, so the usual frequent collections would free little."""
    gc.freeze()
    gc.set_threshold(20_000)


def run(seeds):
    """Returns how often each thing was seen in those schedules, and a line for each that failed."""
    seen, failures = Counter(), []
    for seed in seeds:
        world = World(seed)
        try:
            seen.update(world.run().seen)
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}, in {world.shape}")
    return seen, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    options = parser.parse_args()
    seeds, began = range(options.first, options.first + options.schedules), time.monotonic()
    seen, failed = Counter(), 0
    # From Python 3.14 on the default is a fork server, whose workers could not find `run` in this module.
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.processes, forking, initializer=_collect_seldom) as pool:
        chunks = (seeds[at : at + _CHUNK] for at in range(0, len(seeds), _CHUNK))
        for counts, failures in pool.map(run, chunks):
            seen += counts
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    print(", ".join(f"{name} {count}" for name, count in sorted(seen.items())))
    print(f"{len(seeds) - failed} schedules held and {failed} did not, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

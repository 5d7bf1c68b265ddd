"""The soak: jobs of random shapes under faults of every kind. A failure leaves its run folder behind."""

import argparse
import io
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from tests.soak.episode import Episode
from tests.support import controllers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--each", type=int, default=100, help="faults in one job")
parser.add_argument("--seed", type=int, default=0, help="of the first job; each next one adds 1")
parser.add_argument("--hang", type=float, default=3, help="the jobs' hang timeout")
options = parser.parse_args()

seed, faults = options.seed, Counter()
while faults.total() < options.faults:
    folder, began = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-")), time.monotonic()
    print(f"seed {seed}, in {folder}: ", end="", flush=True)
    with redirect_stdout(io.StringIO()), controllers(folder) as start:
        episode = Episode(start, random.Random(seed), options.hang, is_detached=seed % 2 == 0)
        episode.play(min(options.each, options.faults - faults.total()))
    print(f"{episode.name}: {episode.faults.total()} faults in {time.monotonic() - began:.0f} s", flush=True)
    shutil.rmtree(folder)
    seed, faults = seed + 1, faults + episode.faults
print(f"{faults.total()} faults, and all held:", dict(faults.most_common()))

"""The rows of `make bench` that kill replicas or call an actor, with their tensors on this host's GPU.

    python -m gpu_kit.rows ROW FOLDER

The scripts are those in benchmarks/, whose headers define the figures. They run for a shorter time here, and
without the peers. Whatever a script printed is kept in FOLDER.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.figures import text
from gpu_kit.faults import PATIENCE, require
from gpu_kit.report import note

STEPS = 50


def measure(results, script, *words):
    """Runs benchmarks/SCRIPT.py, and returns the figures in its first line."""
    argv = [sys.executable, f"benchmarks/{script}.py", *map(str, words)]
    output = subprocess.check_output(argv, text=True, timeout=PATIENCE)
    results.write_text(output)
    return json.loads(output.splitlines()[0])


def argument(results):
    figures = measure(results, "actors", "otptorch", "--restarts", 1)
    note(text(figures["tensor_gbs"], "GB/s"))


def goodput(every, kills, results):
    figures = measure(results, "recovery", "otptorch", "--every", every, "--kills", kills)
    clocked = figures["clocked"]
    note(f"goodput {text(clocked['goodput'])}, with steps of {text(figures['step_ms'], 'ms')}")
    note(f"the survivors stall for {text(clocked['stall_steps'], 'steps')}")
    note(f"{clocked['rejoined']} of {clocked['kills']} rejoined, after {text(clocked['rejoin_s'], 's')}")
    require(not figures["diverged"], f"the replicas differed at {figures['diverged']} steps")


def dealt_kills(results):
    figures = measure(results, "dealt_kills", "--steps", STEPS)
    killed, calm = figures["killed_s"], figures["calm_s"]
    note(
        f"{killed} s with {figures['kills']} kills, and {calm} s with none: {killed / calm:.2f} times as long"
    )


def heal(results):
    figures = measure(results, "dealt_kills", "--steps", STEPS, "--ballast-mib", 128)
    require(figures, f"no replica healed within {STEPS} steps")
    note(f"the copy takes {figures['copy_s']} s, and the survivors stall for {figures['stall_steps']} steps")


def diloco_heal(results):
    figures = measure(results, "rounds", "--mib", 1024, "--kills", 1)
    step = figures["step_s"]
    note(f"the survivors stall for {figures['copy_stall_s'] / step:.2f} steps while a joiner copies")
    note(f"and for {figures['stall_s'] / step:.2f} up to its first sync, with steps of {step} s")
    require(not figures["diverged"], f"the replicas differed after {figures['diverged']} syncs")


ROWS = {
    "argument": argument,
    "kill-5s": partial(goodput, 5, 4),
    "kill-1s": partial(goodput, 1, 12),
    "dealt-kills": dealt_kills,
    "heal": heal,
    "diloco-heal": diloco_heal,
}

if __name__ == "__main__":
    row, logs = sys.argv[1:]
    ROWS[row](Path(logs) / f"row-{row}.jsonl")

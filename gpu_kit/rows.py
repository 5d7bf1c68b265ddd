"""The rows of `make bench` other than the steps, with otptorch's tensors on this host's GPU.

    python -m gpu_kit.rows ROW FOLDER

The scripts are those in benchmarks/, whose headers define the figures. They run for a shorter time here. Only
the 64 MiB argument is measured under the peers too. Whatever a script printed is kept in FOLDER.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.figures import text
from benchmarks.sitting import IS_ISOLATED, json_lines
from gpu_kit.faults import PATIENCE, require
from gpu_kit.report import note

STEPS = 50
HOSTS = 1024


def results_path(logs, row):
    return logs / f"row-{row}.jsonl"


def measure(results, script, *words):
    """Runs benchmarks/SCRIPT.py, and returns its first figures."""
    argv = [sys.executable, f"benchmarks/{script}.py", *map(str, words)]
    output = subprocess.check_output(argv, text=True, timeout=PATIENCE)
    results.write_text(output)
    return next(json_lines(results))


def argument(results):
    figures = measure(results, "actors", "otptorch", "--restarts", 1)
    note(text(figures["tensor_gbs"], "GB/s"))


def peer_argument(peer, results):
    """The peers listen on every interface that they find, so the kit gives them a network of their own."""
    require(os.environ.get(IS_ISOLATED) == "1", "run the peers through the kit, which closes them off")
    # Ray leaves a token in the home folder, and its logs in the temporary one.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(HOME=folder, TMPDIR=folder)
        theirs = measure(results, "actors", peer, "--restarts", 1)["tensor_gbs"]
    note(f"{text(theirs, 'GB/s')}, with a tensor in host memory")
    our_results = results_path(results.parent, "argument")
    if our_results.exists():
        ours = next(json_lines(our_results))["tensor_gbs"]
        note(f"otptorch is {text(ours / theirs, 'x')} as fast")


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


def many_hosts(hosts_per_replica, results):
    figures = measure(results, "scale", "--only", HOSTS // hosts_per_replica, hosts_per_replica)
    note(f"{text(figures['quorum_ms'], 'ms')} from a death to the next quorum")
    note(f"the controller takes {text(figures['cores'], 'cores')} and {text(figures['mib'], 'MiB')}")
    note("simulated, with no GPU")


ROWS = {
    "argument": argument,
    "argument-monarch": partial(peer_argument, "monarch"),
    "argument-ray": partial(peer_argument, "ray"),
    "kill-5s": partial(goodput, 5, 4),
    "kill-1s": partial(goodput, 1, 12),
    "dealt-kills": dealt_kills,
    "heal": heal,
    "diloco-heal": diloco_heal,
    "hosts-by-1": partial(many_hosts, 1),
    "hosts-by-4": partial(many_hosts, 4),
}

if __name__ == "__main__":
    row, logs = sys.argv[1:]
    ROWS[row](results_path(Path(logs), row))

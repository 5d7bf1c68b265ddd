"""Records what a launcher gave it in `seen/ATTEMPT.RANK.json`, and imports no torch, so as to be quick.

With FAIL_ONCE set, the last rank fails in the first attempt.
With AWAIT_SIGNAL, the last attempt ends on a signal.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "cwd": Path.cwd().name, "signal": None}
folder = Path(os.environ.get("SEEN", "seen"))


def record():
    folder.mkdir(exist_ok=True)
    (folder / f"{attempt}.{rank}.part").write_text(json.dumps(seen))
    (folder / f"{attempt}.{rank}.part").rename(folder / f"{attempt}.{rank}.json")


def on_signal(signum, frame):
    time.sleep(0.2)  # A save takes time, which the grace must allow.
    seen["signal"] = signal.Signals(signum).name
    record()
    os._exit(0)


for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"):
    signal.signal(getattr(signal, name), on_signal)
for stream in (sys.stdout, sys.stderr):
    stream.write(f"witness {rank} has an apple, and {stream.name}\nwitness {rank} has a pear\n")
    stream.flush()
record()
if "FAIL_ONCE" in os.environ and attempt == 0:
    while rank != size - 1 or len(list(folder.glob("0.*.json"))) < size:
        time.sleep(0.01)
    sys.exit(3)
if "AWAIT_SIGNAL" in os.environ:
    time.sleep(600)

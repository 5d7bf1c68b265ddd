"""Rank 2 is the culprit, and the last to show it. The others handle exceptions of no consequence."""

import atexit
import os
import time
from pathlib import Path

import torch.distributed as dist


def tidy(seconds):
    try:
        raise FileNotFoundError("nothing to tidy")
    except FileNotFoundError:
        time.sleep(seconds)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


match os.environ["RANK"]:
    case "0":  # It is always handling one, but never the same for long.
        Path("polling").touch()
        while True:
            tidy(0.001)
    case "1":  # A victim, which handles one as it exits.
        wait_for("polling")
        wait_for("ready")
        atexit.register(tidy, 600)
        atexit.register(Path("exiting").touch)
        raise dist.DistNetworkError("a peer has gone")
    case "2":
        Path("ready").touch()
        wait_for("exiting")
        time.sleep(0.3)
        try:
            raise ValueError("a bad batch")
        finally:
            time.sleep(600)

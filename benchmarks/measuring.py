"""What the measuring scripts share. Some run in the peers' environment, so this needs only Python."""

import json
import statistics
import subprocess
import time
from contextlib import contextmanager


def show(figures):
    print(json.dumps(figures), flush=True)


def median_seconds(action, runs, warmup=0):
    samples = []
    for _ in range(warmup + runs):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[warmup:])


async def median_seconds_async(action, runs, warmup=0):
    samples = []
    for _ in range(warmup + runs):
        start = time.perf_counter()
        await action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[warmup:])


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s in vain for {what}.")
        time.sleep(0.1)
    return result


@contextmanager
def running(argv, **options):
    """Its output joins our stderr. The driver's process namespace ends whatever it leaves behind."""
    job = subprocess.Popen([str(word) for word in argv], stdin=subprocess.DEVNULL, stdout=2, **options)
    try:
        yield job
    finally:
        job.kill()
        job.wait()

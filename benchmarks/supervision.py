"""What in-process supervision costs, without a journal, beside the same work in bare Trio. JSON lines:

restart_us   from telling one worker to crash until its replacement runs (median of interleaved blocks)
children     with that many workers, the processor time for each to start, to crash and restart, and to stop
"""

import argparse
import gc
import statistics
import time
from contextlib import asynccontextmanager, suppress

import trio
import trio.testing

import otptorch as otp
from benchmarks.measuring import median_seconds_async, show

BLOCKS = 5


def under_otptorch(work, count):
    workers = [otp.Worker(str(number), work) for number in range(count)]
    return otp.open_tree(otp.Supervisor("root", workers, max_restarts=10**9))


@asynccontextmanager
async def under_trio(work, count):
    """The least that a supervisor does: a new task for each attempt, and one start after another."""

    async def attempt(task_status):
        task_status.started()
        with suppress(RuntimeError):
            await work()
        crashes.send_nowait(None)

    async def restart():
        async for _ in crashed:
            await nursery.start(attempt)

    crashes, crashed = trio.open_memory_channel(count)
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            await nursery.start(attempt)
        nursery.start_soon(restart)
        yield
        nursery.cancel_scope.cancel()


SYSTEMS = {"otptorch": under_otptorch, "trio": under_trio}


async def one_restart(supervise, runs):
    crash, is_back = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    async def work():
        is_back.unpark()
        await crash.park()
        raise RuntimeError

    async def restart():
        crash.unpark()
        await is_back.park()

    async with supervise(work, 1):
        await trio.testing.wait_all_tasks_blocked()
        return 1e6 * await median_seconds_async(restart, runs, runs // 10)


async def many_children(supervise, count):
    crash = trio.Event()

    async def work():
        if not crash.is_set():
            await crash.wait()
            raise RuntimeError
        await trio.sleep_forever()

    supervisor = supervise(work, count)
    gc.collect()
    begun = time.process_time()
    async with supervisor:
        started = time.process_time()
        crash.set()
        await trio.testing.wait_all_tasks_blocked()
        restarted = time.process_time()
    spans = {
        "start": started - begun,
        "restart": restarted - started,
        "stop": time.process_time() - restarted,
    }
    return {f"{phase}_us": 1e6 * seconds / count for phase, seconds in spans.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--restarts", type=int, default=2000, help="in each block")
    parser.add_argument("--children", type=int, nargs="+", default=[1000, 10_000, 100_000])
    options = parser.parse_args()
    blocks = [
        {name: trio.run(one_restart, supervise, options.restarts) for name, supervise in SYSTEMS.items()}
        for _ in range(BLOCKS)
    ]
    for name in SYSTEMS:
        show({"system": name, "restart_us": statistics.median(block[name] for block in blocks)})
    for count in options.children:
        for name, supervise in SYSTEMS.items():
            show({"system": name, "children": count} | trio.run(many_children, supervise, count))


if __name__ == "__main__":
    main()

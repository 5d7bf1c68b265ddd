"""The cost of a worker, for docs/supervision.md: `python -m tests.tree.measure COUNT`."""

import sys
import time

import trio
import trio.testing

import otptorch as otp


async def measure(count):
    crash = trio.Event()

    async def work():
        if not crash.is_set():
            await crash.wait()
            raise RuntimeError
        await trio.sleep_forever()

    spec = otp.Supervisor("root", [otp.Worker(str(n), work) for n in range(count)], max_restarts=count)
    marks = [time.process_time()]
    async with otp.open_tree(spec):
        marks.append(time.process_time())
        crash.set()
        await trio.testing.wait_all_tasks_blocked()
        marks.append(time.process_time())
    marks.append(time.process_time())
    for phase, start, end in zip(("start", "crash and restart", "stop"), marks, marks[1:], strict=False):
        print(f"{phase}: {(end - start) / count * 1e6:.0f} µs")


if __name__ == "__main__":
    trio.run(measure, int(sys.argv[1]))

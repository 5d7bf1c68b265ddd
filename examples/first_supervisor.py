"""A first supervisor: a reader that fails once is restarted, and the job still finishes."""

import trio

import otptorch as otp

unread = list(range(10))
failures = [ConnectionError("the data server hung up")]


async def read(numbers: trio.MemorySendChannel[int]) -> None:
    while unread:
        if unread[0] == 5 and failures:
            raise failures.pop()  # No try, no retry loop: that is the supervisor's job.
        await numbers.send(unread[0])
        unread.pop(0)
    numbers.close()


async def add_up(numbers: trio.MemoryReceiveChannel[int]) -> None:
    total = sum([number async for number in numbers])
    print(f"total: {total}")


send, receive = trio.open_memory_channel[int](0)

spec = otp.Supervisor(
    "pipeline",
    [
        # A transient child is restarted after a crash, but not after it returns.
        otp.Worker("adder", add_up, receive, restart="transient"),
        otp.Worker("reader", read, send, restart="transient"),
    ],
    max_restarts=3,
    within=60,
)

if __name__ == "__main__":
    otp.run(spec)  # Returns when nothing is left running.

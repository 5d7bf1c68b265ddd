"""A mesh of counters: the ways to call it, and what a caller sees when one is killed."""

import os
import signal

import trio

import otptorch as otp


class Counter(otp.Actor):
    def __init__(self) -> None:
        self.total = 0

    @otp.endpoint
    def add(self, n: int) -> int:
        self.total += n
        return self.total

    @otp.endpoint
    def crash(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


async def main() -> None:
    spec = otp.Supervisor("root", [otp.Mesh("counters", Counter, shape={"hosts": 2, "gpus": 2})])
    async with otp.open_tree(spec) as tree:
        counters = tree["root/counters"]
        await counters.add.broadcast(1)
        await counters.slice(hosts=1).add.call(10)
        print("totals:", dict(await counters.add.call(0)))

        try:
            await counters.slice(hosts=1, gpus=0).crash.call_one()
        except otp.ActorDied as error:
            print("lost", error.path)
        # This waits for the replacement, which counts from zero. The others keep their totals.
        print("totals:", dict(await counters.add.call(0)))


if __name__ == "__main__":
    trio.run(main)

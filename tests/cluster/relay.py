"""relay.py PORT HOST HOST_PORT: passes connections to 127.0.0.1:PORT on. Kill it, and the server is away."""

import sys
from contextlib import suppress

import trio


async def copy(source, sink, scope):
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    scope.cancel()


async def relay(client):
    async with (
        await trio.open_tcp_stream(sys.argv[2], int(sys.argv[3])) as server,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(copy, client, server, nursery.cancel_scope)
        nursery.start_soon(copy, server, client, nursery.cancel_scope)


async def main():
    listeners = await trio.open_tcp_listeners(int(sys.argv[1]), host="127.0.0.1")
    print("listening", flush=True)
    await trio.serve_listeners(relay, listeners)


if __name__ == "__main__":
    trio.run(main)

"""The same actor under otptorch, Monarch or Ray, or the floor with no library. One JSON line:

call_us     median round trip of an empty call to an actor in another process
mesh8_us    median call to 8 processes, all answers gathered
tensor_gbs  a 64 MiB tensor passed as an argument and read once; otptorch's is on a GPU if torch sees one
restart_ms  SIGKILL of a trainer process -> its replacement has taken one optimizer step
"""

import argparse
import contextlib
import os
import signal
import socket

from benchmarks.measuring import median_seconds, median_seconds_async, show

TENSOR_BYTES = 64 << 20
# Timed runs, and untimed ones before them.
CALLS, MESH_CALLS, TENSORS = (3000, 300), (500, 50), (7, 2)


def one_step():
    import torch

    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
    return os.getpid()


def otptorch(restarts):
    import torch
    import trio

    import otptorch as otp

    class Worker(otp.Actor):
        @otp.endpoint
        def ping(self):
            return 0

        @otp.endpoint
        def read(self, tensor):
            return float(tensor.sum())

        @otp.endpoint
        def step(self):
            return one_step()

    async def measure():
        meshes = [
            otp.Mesh(name, Worker, shape={"p": count}, preload=["torch", "torch._dynamo"])
            for name, count in [("one", 1), ("eight", 8)]
        ]
        async with otp.open_tree(otp.Supervisor("root", meshes, max_restarts=100)) as tree:
            one, eight = tree["root/one"], tree["root/eight"]
            tensor = torch.ones(TENSOR_BYTES // 4, device="cuda" if torch.cuda.is_available() else "cpu")
            result = {
                "call_us": 1e6 * await median_seconds_async(one.ping.call_one, *CALLS),
                "mesh8_us": 1e6 * await median_seconds_async(eight.ping.call, *MESH_CALLS),
                "tensor_gbs": TENSOR_BYTES
                / 1e9
                / await median_seconds_async(lambda: one.read.call_one(tensor), *TENSORS),
            }
            pid = await one.step.call_one()

            async def restart():
                nonlocal pid
                os.kill(killed := pid, signal.SIGKILL)
                while pid == killed:
                    with contextlib.suppress(otp.ActorDied):
                        pid = await one.step.call_one()

            return result | {"restart_ms": 1e3 * await median_seconds_async(restart, restarts)}

    return trio.run(measure)


def monarch(restarts):
    import monarch.actor as ma
    import torch

    ma.unhandled_fault_hook = lambda fault: None

    class Worker(ma.Actor):
        @ma.endpoint
        def ping(self):
            return 0

        @ma.endpoint
        def read(self, tensor):
            return float(tensor.sum())

        @ma.endpoint
        def step(self):
            return one_step()

    def spawn(count):
        return ma.this_host().spawn_procs({"p": count}).spawn("w", Worker)

    one, eight, tensor = spawn(1), spawn(8), torch.ones(TENSOR_BYTES // 4)
    result = {
        "call_us": 1e6 * median_seconds(lambda: one.ping.call_one().get(), *CALLS),
        "mesh8_us": 1e6 * median_seconds(lambda: eight.ping.call().get(), *MESH_CALLS),
        "tensor_gbs": TENSOR_BYTES / 1e9 / median_seconds(lambda: one.read.call_one(tensor).get(), *TENSORS),
    }
    pid = one.step.call_one().get()

    def restart():  # Generous: the replacement is asked for at once, with no time for detection.
        nonlocal pid
        os.kill(pid, signal.SIGKILL)
        pid = spawn(1).step.call_one().get()

    return result | {"restart_ms": 1e3 * median_seconds(restart, restarts)}


def ray(restarts):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    import torch

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)

    @ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
    class Worker:
        def ping(self):
            return 0

        def read(self, tensor):
            return float(tensor.sum())

        def step(self):
            return one_step()

    one, eight = Worker.remote(), [Worker.remote() for _ in range(8)]
    tensor = torch.ones(TENSOR_BYTES // 4)
    result = {
        "call_us": 1e6 * median_seconds(lambda: ray.get(one.ping.remote()), *CALLS),
        "mesh8_us": 1e6 * median_seconds(lambda: ray.get([w.ping.remote() for w in eight]), *MESH_CALLS),
        "tensor_gbs": TENSOR_BYTES / 1e9 / median_seconds(lambda: ray.get(one.read.remote(tensor)), *TENSORS),
    }
    pid = ray.get(one.step.remote())

    def restart():
        nonlocal pid
        os.kill(pid, signal.SIGKILL)
        pid = ray.get(one.step.remote())

    result["restart_ms"] = 1e3 * median_seconds(restart, restarts)
    ray.shutdown()
    return result


def floor(restarts):
    """No library: a Trio task against a blocking echo process, and fork from a warm parent."""
    import pickle

    import trio

    def echo():
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            ours.close()
            while data := theirs.recv(4096):
                theirs.sendall(pickle.dumps(pickle.loads(data)))
            os._exit(0)
        return ours, pid

    pairs = [echo() for _ in range(8)]

    async def calls(count, runs):
        socks = [trio.socket.from_stdlib_socket(s.dup()) for s, _ in pairs[:count]]

        async def call():
            for sock in socks:
                await sock.send(pickle.dumps(("ping", (), {})))
            for sock in socks:
                pickle.loads(await sock.recv(4096))

        return 1e6 * await median_seconds_async(call, *runs)

    result = {"call_us": trio.run(calls, 1, CALLS), "mesh8_us": trio.run(calls, 8, MESH_CALLS)}
    for _, pid in pairs:
        os.kill(pid, signal.SIGKILL)

    import torch
    import torch._dynamo  # The first optimizer imports it, which costs as much as torch itself.

    def restart():
        reader, writer = os.pipe()
        if os.fork() == 0:
            one_step()
            os.write(writer, b"x")
            os._exit(0)
        os.read(reader, 1)

    result["restart_ms"] = 1e3 * median_seconds(restart, restarts)
    source, target = torch.ones(TENSOR_BYTES // 4), torch.ones(TENSOR_BYTES // 4)
    result["tensor_gbs"] = TENSOR_BYTES / 1e9 / median_seconds(lambda: target.copy_(source).sum(), *TENSORS)
    return result


def main():
    systems = {system.__name__: system for system in (otptorch, monarch, ray, floor)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("system", choices=systems)
    parser.add_argument("--restarts", type=int, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    show({"system": options.system} | systems[options.system](options.restarts))


if __name__ == "__main__":
    main()

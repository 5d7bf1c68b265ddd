"""How the controller bears many hosts and processes. Prints a line of JSON for each case.

For simulated hosts of 8 ranks each (simulated_hosts.py), with a real controller, journal and Lighthouse:
  start_s       until every replica is in a quorum
  cores, mib    the controller's share of a core, at one sync a second, and its peak memory
  restart_ms    from a rank's death until all ranks of its replica have been asked for anew
  freed_ms      from that death until every other rank has been told to stop waiting for it
  quorum_ms     from that death until every other replica has been given the next quorum
The last three are medians, and hold the simulator's own time too.

For real processes in one supervisor:
  start_s, stop_s, the memory of the controller and of all the rest, and
  restart_ms    from a kill until the replacement runs
"""

import argparse
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import trio
from measuring import show
from simulated_hosts import Simulated, World

import otptorch as otp
from otptorch.journal.causes import Signalled
from otptorch.runtime import link
from otptorch.training import Timeouts, TrainingJob
from otptorch.training.protocol import messages

RANKS = 8
# A larger job gets the long lease and hang timeout that docs/reference/clusters.md asks for.
MOST_HOSTS_BY_DEFAULT = 1024
LONG_SECONDS = 600


def control(replicas, hosts, folder):
    on, timeouts = Simulated(address="127.0.0.1"), Timeouts()
    if replicas * hosts > MOST_HOSTS_BY_DEFAULT:
        on, timeouts = replace(on, lease=LONG_SECONDS), Timeouts(hang=LONG_SECONDS)
    sizes = {"replicas": replicas, "hosts_per_replica": hosts, "procs_per_host": RANKS}
    job = TrainingJob("job", id, **sizes, max_restarts=100, on=on, timeouts=timeouts)
    otp.run(job, run_dir=folder, console=False)


def simulate(replicas, hosts, seconds, faults):
    size = hosts * RANKS
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, Path(__file__).resolve(), "--control", str(replicas), str(hosts), folder]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=folder) as controller:
            try:
                world, began = World(controller.stdout), time.monotonic()
                world.run_until(lambda: len(world.training) == replicas)
                figures = {"start_s": round(time.monotonic() - began, 2)}
                world.spread_beats()
                idle(world, 1)
                process = psutil.Process(controller.pid)
                before = sum(process.cpu_times()[:2])
                idle(world, seconds)
                figures["cores"] = round((sum(process.cpu_times()[:2]) - before) / seconds, 3)
                timings = [fail(world, number % replicas, replicas, size) for number in range(faults)]
                for name, each in zip(
                    ("restart", "freed", "quorum"), zip(*timings, strict=True), strict=True
                ):
                    figures[f"{name}_ms"] = round(1000 * statistics.median(each), 1)
                peak = Path(f"/proc/{controller.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
                figures["mib"] = int(peak) >> 10
            finally:
                controller.kill()
    return {"case": f"{replicas * hosts} simulated hosts, as {replicas} replicas", **figures}


def idle(world, seconds):
    until = time.monotonic() + seconds
    world.run_until(lambda: time.monotonic() > until)


def fail(world, replica, replicas, size):
    victim = next(rank for rank in world.leaders if rank.name.startswith(f"{replica}-"))
    world.heard.clear()
    world.holds_back = True  # A real replacement takes longer to set up than the survivors to regroup.
    began = time.monotonic()
    victim.host.end(victim.id, Signalled("SIGKILL"))
    awaited = {link.Run: size, messages.Dissolve: (replicas - 1) * size, messages.Train: replicas - 1}
    world.run_until(lambda: all(world.heard.get(kind, 0) >= count for kind, count in awaited.items()))
    timings = [world.heard_at[kind] - began for kind in awaited]
    world.holds_back = False
    world.let_join()
    world.run_until(lambda: len(world.training) == replicas)
    idle(world, 1)
    return timings


async def real_processes(count, faults):
    children = [otp.Process(f"p{number}", time.sleep, 3600) for number in range(count)]
    began, restarts = time.monotonic(), []
    async with otp.open_tree(otp.Supervisor("root", children, max_restarts=faults)) as tree:
        figures = {"start_s": round(time.monotonic() - began, 2)}
        for number in range(faults):
            child, began = tree[f"root/p{number}"], time.monotonic()
            os.kill(child.pid, signal.SIGKILL)
            while not (child.attempt == 2 and child.running):
                await trio.sleep(0.0005)
            restarts.append(time.monotonic() - began)
        figures["restart_ms"] = round(1000 * statistics.median(restarts), 1)
        figures["mib"] = psutil.Process().memory_info().rss >> 20
        below = psutil.Process().children(recursive=True)
        figures["all_processes_mib"] = sum(each.memory_full_info().pss for each in below) >> 20
        began = time.monotonic()
    return {"case": f"{count} real processes", **figures, "stop_s": round(time.monotonic() - began, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only see that it works")
    parser.add_argument("--only", type=int, nargs=2, metavar=("REPLICAS", "HOSTS"), help="one simulated case")
    parser.add_argument("--control", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.control:
        return control(int(options.control[0]), int(options.control[1]), options.control[2])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    seconds, faults = (1, 2) if options.quick else (8, 7)
    if options.only:
        return show(simulate(*options.only, seconds, faults=3))
    for count in (8,) if options.quick else (8, 256):
        show(trio.run(real_processes, count, faults))
    for replicas, hosts in [(4, 2)] if options.quick else [(8, 1), (1024, 1), (2, 4), (256, 4)]:
        show(simulate(replicas, hosts, seconds, faults))
    return None


if __name__ == "__main__":
    main()

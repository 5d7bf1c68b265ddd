"""Hosts that are network namespaces on one bridge. Use it only in a network namespace of the test's own."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import wait_for

CONTROLLER = "10.99.0.1"
# The PID namespace ends whatever a failed scenario leaves.
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def ip(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def cut(name):
    """Its packets vanish, and no link goes down to tell anyone."""
    ip(f"link set to-{name} nomaster")


def mend(name):
    ip(f"link set to-{name} master switch")


@contextmanager
def _host(name, address):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        ours, theirs = (Path(f"/proc/{pid}/ns/net") for pid in (os.getpid(), holder.pid))
        wait_for(lambda: ours.readlink() != theirs.readlink())
        enter = ["nsenter", f"--net={theirs}"]
        ip(f"link add to-{name} type veth peer name eth0 netns {holder.pid}", f"link set to-{name} up")
        ip("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up", prefix=enter)
        mend(name)
        yield enter


@contextmanager
def hosts(count):
    """Gives the words that enter each host, by name. The host nN has the address 10.99.0.1N."""
    ip(
        "link set lo up",
        # Its own address, or it would take that of a port and change it when that port is cut.
        "link add switch address 02:00:00:00:00:01 type bridge",
        f"addr add {CONTROLLER}/24 dev switch",
        "link set switch up",
    )
    with ExitStack() as stack:
        numbers = range(1, count + 1)
        yield {
            f"n{number}": stack.enter_context(_host(f"n{number}", f"10.99.0.1{number}")) for number in numbers
        }

"""What tests on a real cluster check of a running job's sockets."""

import json
import re
import sys
from pathlib import Path

# The cluster's own programs. Every other socket in its private network is the job's.
_SCHEDULER = re.compile(r'"(slurmctld|slurmd|slurmstepd|srun|salloc)"')


def _on(bed, host, *argv):
    if host == "head":
        return bed.run(*argv)
    return bed.run("nsenter", "-t", (bed.scratch / host / "pid").read_text().strip(), "-n", *argv)


def _call(bed, host, targets):
    return json.loads(
        _on(bed, host, sys.executable, "-IS", Path(__file__).with_name("listeners.py"), *targets)
    )


def listeners(bed):
    """The job's listeners, each as its host, the name of its process, and its address."""
    found = []
    for host in ("head", *bed.nodes):
        for line in _on(bed, host, "ss", "-Hltnp").splitlines():
            process = re.search(r'users:\(\("([^"]*)"', line)
            if process and not _SCHEDULER.search(line):
                found.append((host, process[1], line.split()[3]))
    return found


def assert_closed(bed, stranger, gates):
    """From the node `stranger`, no listener of the job says more than a challenge.

    `gates` is how many servers the job should have behind gates. Gloo's listeners are called too. They are
    silent, though they check no proof.
    """
    found = listeners(bed)
    assert stranger not in {host for host, _, _ in found}
    exposed = [(host, address) for host, _, address in found if not address.startswith("127.0.0.1:")]
    assert all(address.startswith("10.77.0.") for _, address in exposed), exposed
    answers = _call(bed, stranger, [address for _, address in exposed])
    assert answers == {address: [] for _, address in exposed}, found
    on_loopback = {(host, address) for host, _, address in found}
    inner = [(host, f"127.0.0.1:{address.rpartition(':')[2]}") for host, address in exposed]
    servers = [server for server in inner if server in on_loopback]
    assert len(servers) >= gates, found
    return servers


def answers_on_loopback(bed, host, servers):
    """What the same calls get from the servers of one host, which shows that they would find an open one."""
    addresses = [address for its_host, address in servers if its_host == host]
    return {kind for kinds in _call(bed, host, addresses).values() for kind in kinds}


def bytes_received(bed, servers):
    """How much each of these servers has been sent, over the connections that it has now."""
    counts = []
    for host, address in servers:
        report = _on(bed, host, "ss", "-Htni", "src", address)
        counts.append(sum(map(int, re.findall(r"bytes_received:(\d+)", report))))
    return counts

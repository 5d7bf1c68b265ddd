"""Where each host runs `otptorch launch`: the controller's part, and all that the others do.

The controller opens the rendezvous, and offers its own host there as any other launcher does. A launcher that
is not the controller only offers its host, and serves until the job ends.
"""

import argparse
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from otptorch.cli.launch.command import HostCommand
from otptorch.cli.launch.rendezvous_options import RendezvousOptions
from otptorch.cluster.joined import secret
from otptorch.cluster.joined.allocator import JoinedHosts
from otptorch.cluster.joined.launcher import JoiningHost
from otptorch.cluster.joined.protocol import HostOffer
from otptorch.cluster.joined.rendezvous import Rendezvous
from otptorch.controller.session import to_heed
from otptorch.runtime import network
from otptorch.runtime.credentials import software
from otptorch.runtime.host import sys_path
from otptorch.training import TrainingJob
from otptorch.tree.exceptions import unwrapped
from otptorch.views.display.terminal import plain


def offer_of(options: argparse.Namespace, rdzv: RendezvousOptions, command: HostCommand) -> HostOffer:
    """What this host tells the controller as it joins. Its terms must be the same on all of a job's hosts.

    Each term's name and value complete the sentence "This host has ...", in the message of a refusal.
    """
    terms = {
        "the software": software(),
        "--rdzv-id": options.rdzv_id or "none",
        "--nnodes": f"{rdzv.least}:{rdzv.most}".removesuffix(f":{rdzv.least}"),
        "--rdzv-backend": "c10d" if rdzv.node_rank is None else "static",
        "--replicas": str(options.replicas).lower(),
        "as its script a": "program" if command.script.kind == "program" else "Python file or module",
    }
    if options.replicas is not None:  # Each rank syncs with the same rank of every other replica.
        terms["--nproc-per-node"] = str(command.procs)
    name = network.host_name()
    return HostOffer(
        terms, name, rdzv.node_rank, command.procs, str(Path.cwd()), sys_path(), pickle.dumps(command)
    )


def open_rendezvous(
    job: TrainingJob,
    rdzv: RendezvousOptions,
    offer: HostOffer,
    known_secret: bytes | None,
    listener: socket.socket,
    address: str,
) -> tuple[JoinedHosts, JoiningHost]:
    """For the controller: the job's allocator, and what offers the controller's own host to it."""
    known_secret = known_secret or secret.read_or_make_file()
    rendezvous = Rendezvous(listener, known_secret, offer.terms, job.on.lease)
    hosts = JoinedHosts(
        rendezvous=rendezvous,
        address=address,
        most_hosts=rdzv.most // (job.replicas or 1),
        by_node_rank=rdzv.node_rank is not None,
        join_timeout=rdzv.join_timeout,
        last_call=rdzv.last_call,
        lease=job.on.lease,
        gpus=job.on.gpus,
    )
    listening_on, port = rendezvous.address
    if listening_on in network.ANY_ADDRESS:
        listening_on = address
    own_host = JoiningHost(
        (listening_on, port),
        msgspec.structs.replace(offer, is_controller=True),
        known_secret=known_secret,
        address=rdzv.local_address,
        join_timeout=rdzv.join_timeout,
        say=lambda line: None,
    )
    return hosts, own_host


def other_host(rdzv: RendezvousOptions, offer: HostOffer, known_secret: bytes | None) -> JoiningHost:
    """For a launcher that is not the controller: what offers its host to the job."""
    return JoiningHost(
        (rdzv.host, rdzv.port),
        offer,
        known_secret=known_secret,
        address=rdzv.local_address,
        join_timeout=rdzv.join_timeout,
        say=_say,
    )


def _say(line: str) -> None:
    """A line of the launcher's own. It names the host, since `srun` shows all hosts' lines together."""
    with suppress(OSError):  # The terminal may have hung up.
        sys.stderr.write(plain(f"otptorch on {network.host_name()}: {line}\n"))


async def serve_as_host(host: JoiningHost, stop_signals: Collection[int], grace: float) -> int:
    """Lend this host to the job until that ends or a signal comes. Returns the exit status."""
    stopped_by = 0
    status = 0

    async def leave(signum: int) -> None:
        await host.leave(signum, grace)
        nursery.cancel_scope.cancel()

    async def watch(signals: AsyncIterator[int]) -> None:
        nonlocal stopped_by
        async for signum in signals:
            if not stopped_by:
                stopped_by = signum
                nursery.start_soon(leave, signum)
            elif signum == stopped_by == signal.SIGINT:  # The user will not wait for an orderly stop.
                nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(*to_heed(stop_signals)) as signals, unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, signals)
            farewell = await host.run()
            _say(farewell.why)
            status = farewell.status
            nursery.cancel_scope.cancel()
    if stopped_by:
        return 128 + stopped_by
    return status

"""What torchrun's flags say about where the hosts of a job meet, and which of them is the controller."""

import argparse
import math
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from otptorch.net.sockets import is_loopback, listen
from otptorch.runtime import network
from otptorch.tree.exits import SpecError

# torchrun's default ports, for each --rdzv-backend.
_STATIC_PORT = 29500
_C10D_PORT = 29400
# How long hosts wait for each other, and how long the job waits for more once it has the fewest that will do.
# --rdzv-conf changes them.
_JOIN_SECONDS = 900.0
_LAST_CALL_SECONDS = 30.0
_TRUE = ("1", "true", "t", "yes", "y")
_FALSE = ("0", "false", "f", "no", "n")


def host_range(text: str) -> tuple[int, int]:
    """The least and the most hosts that --nnodes allows."""
    match = re.fullmatch(r"\s*(\d+)(?::(\d+))?\s*", text)
    if match:
        least = int(match[1])
        most = int(match[2] or least)
        if 0 < least <= most:
            return least, most
    raise SpecError(f"--nnodes is {text!r}. Use a number of hosts, or MIN:MAX, as in 2:4.")


def endpoint_of(options: argparse.Namespace) -> tuple[str, int] | None:
    """The host and the port of --rdzv-endpoint, if it has effect."""
    text = (options.rdzv_endpoint or "").strip()
    if options.standalone or not text:
        return None
    match = re.fullmatch(r"(?:\[([\w.:]+)\]|([\w.:-]+?))(?::(\d{1,5}))?", text)
    if not match or int(match[3] or 0) > 65535:
        raise SpecError(f"--rdzv-endpoint is {text!r}. Use HOST or HOST:PORT, as in node1:29400.")
    usual_port = _STATIC_PORT if options.rdzv_backend == "static" else _C10D_PORT
    return match[1] or match[2], int(match[3] or usual_port)


def _settings(text: str | None) -> dict[str, str]:
    """The keys and values of --rdzv-conf."""
    settings = {}
    for item in filter(str.strip, (text or "").split(",")):
        key, _, value = item.partition("=")
        if not (key.strip() and value.strip()):
            raise SpecError(f"--rdzv-conf has {item!r}. Use KEY=VALUE, with commas between several.")
        settings[key.strip()] = value.strip()
    return settings


def _seconds(settings: dict[str, str], key: str, default: float) -> float:
    with suppress(ValueError):
        seconds = float(settings.get(key, default))
        if 0 <= seconds < math.inf:
            return seconds
    raise SpecError(f"--rdzv-conf has {key}={settings[key]}. Use a number of seconds.")


def _is_host(settings: dict[str, str]) -> bool | None:
    """What `is_host` in --rdzv-conf says, or None if it is not there."""
    if "is_host" not in settings:
        return None
    if settings["is_host"].lower() not in (*_TRUE, *_FALSE):
        raise SpecError(f"--rdzv-conf has is_host={settings['is_host']}. Use 1 or 0.")
    return settings["is_host"].lower() in _TRUE


def _own_addresses(name: str) -> list[str]:
    """Those of a name's addresses that belong to this machine, IPv4 first."""
    found = []
    with suppress(OSError, UnicodeError):
        for entry in sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)):
            address = str(entry[4][0])
            # Only an address of this machine can be bound.
            with suppress(OSError), listen(address):
                found.append(address)
    return found


@dataclass(frozen=True)
class RendezvousOptions:
    """The flags of a job in which each host runs the command."""

    # Where the hosts meet.
    host: str
    port: int
    # The fewest and the most hosts, from --nnodes.
    least: int
    most: int
    # None if hosts are numbered as they come.
    node_rank: int | None
    # Whether this host is the controller, or None if that is for `host` to tell.
    is_controller: bool | None
    local_address: str | None
    join_timeout: float
    last_call: float

    @classmethod
    def from_flags(cls, options: argparse.Namespace) -> Self | None:
        """None if this one command is to start the whole job. Raises SpecError for flags that cannot work."""
        least, most = host_range(options.nnodes)
        endpoint = endpoint_of(options)
        settings = _settings(options.rdzv_conf)
        is_static = options.rdzv_backend == "static"
        if options.standalone or (endpoint is None and options.node_rank is None):
            return None
        node_rank = None
        if is_static or endpoint is None:
            node_rank = _node_rank(options, most)
        master_addr = (options.master_addr or network.loopback()).strip("[]")
        host, port = endpoint or (master_addr, options.master_port or _STATIC_PORT)
        # Port 0 stands for one chosen at random, so no other host could find this one.
        is_alone = most == 1 or (least == 1 and port == 0)
        # If --nnodes was meant for each replica, a host other than the endpoint must not run them all too.
        is_one_of_several = (options.replicas or 1) > 1 and endpoint is not None and not _own_addresses(host)
        if is_alone and not is_one_of_several:
            return None
        _check_joinable(options, settings, port)
        if node_rank is None:
            is_controller = _is_host(settings)
        else:
            is_controller = node_rank == 0
            least = most  # Hosts that number themselves must all be there.
        return cls(
            host,
            port,
            least,
            most,
            node_rank,
            is_controller,
            local_address=_local_address(options.local_addr),
            join_timeout=_seconds(settings, "join_timeout", _seconds(settings, "timeout", _JOIN_SECONDS)),
            last_call=_seconds(settings, "last_call_timeout", _LAST_CALL_SECONDS),
        )

    def listen_if_controller(self) -> tuple[socket.socket, str] | None:
        """If this launcher is the controller: its listener, and the address at which hosts reach it."""
        own = _own_addresses(self.host)
        if self.is_controller is False or not (self.is_controller or own or self._is_own_name()):
            return None
        listen_on, address = self._addresses(own)
        try:
            return listen(listen_on, self.port), address
        except OSError as error:
            if self.is_controller:
                raise SpecError(str(error)) from None
            return None  # Another launcher on this machine was first.

    def _is_own_name(self) -> bool:
        """A pod's full name may not resolve so soon after its start, and then its first part must do."""
        own = socket.gethostname()
        with suppress(OSError, UnicodeError):
            socket.getaddrinfo(self.host, None)
            return self.host == own
        return self.host.partition(".")[0] == own.partition(".")[0]

    def _addresses(self, own: list[str]) -> tuple[str, str]:
        """Where to listen, and the address to give out. `own` are this machine's addresses for `host`."""
        routable = [
            address for address in own if not is_loopback(address) and address not in network.ANY_ADDRESS
        ]
        if routable:
            return routable[0], self.local_address or routable[0]
        means_loopback = bool(own) and self.host in ("localhost", *own) and is_loopback(own[0])
        if means_loopback and (self.local_address is None or is_loopback(self.local_address)):
            return own[0], own[0]
        # Others know this host by an address that it cannot tell, as when its own name gives 127.0.1.1.
        try:
            address = self.local_address or network.routable_address()
        except LookupError:
            raise SpecError(
                f"Cannot tell at which address other hosts reach {self.host}. Give it with --local-addr."
            ) from None
        if ":" in address:
            return "::", address
        return "0.0.0.0", address


def _node_rank(options: argparse.Namespace, hosts: int) -> int:
    node_rank: int = options.node_rank or 0
    if not 0 <= node_rank < hosts:
        raise SpecError(
            f"--node-rank is {node_rank}, and --nnodes {hosts}. Number the hosts from 0 to {hosts - 1}."
        )
    return node_rank


def _check_joinable(options: argparse.Namespace, settings: dict[str, str], port: int) -> None:
    """Raises SpecError for flags that rule out a meeting of hosts."""
    if options.on != "local":
        raise SpecError(
            f"--on {options.on} starts every host from this one command. Leave out --node-rank and "
            "--rdzv-endpoint, or leave out --on and run the command on each host."
        )
    if options.rdzv_backend not in ("static", "c10d") or settings.get("store_type", "tcp") != "tcp":
        raise SpecError(
            "A job's hosts need no other server or file to meet. Use --rdzv-backend c10d, with "
            "one of the job's hosts as --rdzv-endpoint."
        )
    if not 0 < port < 65536:
        raise SpecError(f"Hosts cannot meet on port {port}. Give them all one from 1 to 65535.")


def _local_address(name: str | None) -> str | None:
    """The address that --local-addr stands for. Raises SpecError if it is not this host's."""
    if not name:
        return None
    own = _own_addresses(name)
    if not own:
        raise SpecError(
            f"--local-addr {name} is not an address of this host. Use one that is, or leave it out."
        )
    return own[0]

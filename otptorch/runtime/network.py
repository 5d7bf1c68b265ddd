"""This host's name, addresses and interfaces. Always an address, never a name: names may not resolve."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

# To listen on one of these is to listen on every interface.
ANY_ADDRESS = ("0.0.0.0", "::")


def host_name() -> str:
    """This host's name as the scheduler knows it, which in a container is not what the kernel says."""
    return os.environ.get("OTPTORCH_HOST") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _interfaces() -> dict[str, str]:
    """Interfaces that are up, by address, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    entries_of = psutil.net_if_addrs()
    interfaces = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, entries in entries_of.items():
            for entry in entries:
                # An address with a "%" is link-local, and is of no use to another host in that form.
                if name in up and entry.family == family and "%" not in entry.address:
                    interfaces[entry.address] = name
    return interfaces


def loopback() -> str:
    """The loopback address: IPv4, unless the host has only IPv6."""
    addresses = {entry.address for entry in psutil.net_if_addrs().get("lo", [])}
    if "::1" in addresses and "127.0.0.1" not in addresses:
        return "::1"
    return "127.0.0.1"


def interface_of(address: str) -> str:
    """The interface that has this address, or loopback's if none has."""
    return _interfaces().get(address, "lo")


def address_of(interface: str) -> str:
    """An interface's address. Raises LookupError if it has none."""
    known = _interfaces()
    address = next((address for address, name in known.items() if name == interface), None)
    if address:
        return address
    others = ", ".join(dict.fromkeys(known.values()))
    raise LookupError(f"{host_name()} has no address on {interface!r}. Set interface= to one of: {others}")


def routable_address() -> str:
    """An address at which other hosts can reach this one. Raises LookupError if there is no clear choice.

    We try the address of the host's own name, then that of the default route, then the only one there is.
    """
    known = {each: name for each, name in _interfaces().items() if not ipaddress.ip_address(each).is_loopback}
    with suppress(OSError):
        named = {entry[4][0] for entry in socket.getaddrinfo(socket.gethostname(), None)}
        address = next((each for each in known if each in named), None)
        if address:
            return address
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    with_default_route = [route[0] for route in routes if route[1] == "00000000"]
    names = with_default_route or list(set(known.values()))
    if len(set(names)) == 1 and names[0] in known.values():
        return address_of(names[0])
    choices = ", ".join(f"{address} ({name})" for address, name in known.items()) or "only loopback"
    raise LookupError(
        f"Cannot tell how other hosts reach this one. Set address= or interface=. It has {choices}"
    )

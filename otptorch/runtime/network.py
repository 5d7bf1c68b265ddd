"""This host's name, addresses and interfaces. Always an address, never a name: names may not resolve."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def host_name() -> str:
    """As the scheduler knows it, which in a container is not what the kernel says."""
    return os.environ.get("OTPTORCH_HOST") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _interfaces() -> dict[str, str]:
    """Interfaces that are up, by address, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == family and "%" not in entry.address
    }


def loopback() -> str:
    addresses = {entry.address for entry in psutil.net_if_addrs().get("lo", [])}
    return "::1" if "::1" in addresses and "127.0.0.1" not in addresses else "127.0.0.1"


def interface_of(address: str) -> str:
    return _interfaces().get(address, "lo")


def address_of(interface: str) -> str:
    known = _interfaces()
    if address := next((address for address, name in known.items() if name == interface), None):
        return address
    others = ", ".join(dict.fromkeys(known.values()))
    raise LookupError(f"{host_name()} has no address on {interface!r}. Set interface= to one of: {others}")


def routable_address() -> str:
    """That of the host's own name, or else of the default route, or else the only one."""
    known = {each: name for each, name in _interfaces().items() if not ipaddress.ip_address(each).is_loopback}
    with suppress(OSError):
        named = {entry[4][0] for entry in socket.getaddrinfo(socket.gethostname(), None)}
        if address := next((each for each in known if each in named), None):
            return address
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    names = [route[0] for route in routes if route[1] == "00000000"] or list(set(known.values()))
    if len(set(names)) == 1 and names[0] in known.values():
        return address_of(names[0])
    choices = ", ".join(f"{address} ({name})" for address, name in known.items()) or "only loopback"
    raise LookupError(
        f"Cannot tell how other hosts reach this one. Set address= or interface=. It has {choices}"
    )

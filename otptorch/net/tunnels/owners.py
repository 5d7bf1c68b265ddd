"""Asking the kernel which user holds a TCP connection. It is `sockets.is_same_user`, for TCP."""

import os
import socket
import struct
from contextlib import suppress
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from otptorch.net.sockets import IpAndPort

# From the kernel's netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ESTABLISHED = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
# An nlmsghdr and an inet_diag_req_v2, up to the inet_diag_sockid with which that ends.
_REQUEST = struct.Struct("=IHH8xBB2xI")
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")
# An nlmsghdr and an inet_diag_msg. We read the message's type, and the socket's state and user.
_ANSWER = struct.Struct("=4xH10xxB2x48x12xI4x")


def is_own_users(client: IpAndPort, server: IpAndPort) -> bool:
    """Whether this process's user holds a connection from `client`, an address of this host, to `server`.

    It must be established. The kernel names root as the user of one that its process has closed.
    """
    if _has_sock_diag():
        return _user_by_sock_diag(client, server) == os.geteuid()
    return _user_by_table(client, server) == os.geteuid()


@cache
def _has_sock_diag() -> bool:
    """Whether the kernel has sock_diag.

    One without it gives the same answer as for a connection that does not exist, so we ask about our own.
    """
    with (
        suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), timeout=1) as client,
    ):
        return _user_by_sock_diag(client.getsockname(), server.getsockname()) is not None
    return False


def _user_by_sock_diag(client: IpAndPort, server: IpAndPort) -> int | None:
    """The user who holds that connection, or None unless it is established."""
    source = ip_address(client[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    size = _REQUEST.size + _SOCKET_ID.size
    request = _REQUEST.pack(
        size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ALL_STATES
    )
    request += _SOCKET_ID.pack(client[1], server[1], source.packed, ip_address(server[0]).packed, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)  # The kernel has answered by the time `send` returns.
    if len(answer) < _ANSWER.size:
        return None
    kind, state, user = _ANSWER.unpack_from(answer)
    if kind == _SOCK_DIAG_BY_FAMILY and state == _ESTABLISHED:
        return int(user)
    return None


def _user_by_table(client: IpAndPort, server: IpAndPort) -> int | None:
    """The same from /proc/net, which takes a hundred times as long: it lists every connection."""
    wanted = {(_as_printed(*client), _as_printed(*server))}
    if ip_address(client[0]).version == 4:  # torch connects to such an address from an IPv6 socket.
        local, remote = (_as_printed(f"::ffff:{host}", port) for host, port in (client, server))
        wanted.add((local, remote))
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # A kernel may have no IPv6.
            for line in Path("/proc/net", table).read_text().splitlines():
                _, local, remote, state, _, _, _, user, *_ = line.split()
                if (local, remote) in wanted and int(state, 16) == _ESTABLISHED:
                    return int(user)
    return None


def _as_printed(host: str, port: int) -> str:
    """An address as /proc/net/tcp spells it: hexadecimal words in the byte order of this host."""
    words = struct.iter_unpack("=I", ip_address(host).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"

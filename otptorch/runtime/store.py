"""The rendezvous store of one attempt, in a process of its own, as torchrun keeps it in its agent."""

import socket
import threading

from otptorch.runtime.child import ignore_stop_signals
from otptorch.runtime.link import Ready, current_link


def bracketed(address: str) -> str:
    """The address as it stands before a port."""
    return f"[{address}]" if ":" in address else address


def listen(address: str, port: int = 0) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {address}, port {port} ({error.strerror}). "
            "Use an address of this host and a free port."
        ) from None


def check_reachable(address: str) -> None:
    """Binding can succeed on an interface that is down, and clients would then retry until they time out."""
    with listen(address) as probe:
        try:
            socket.create_connection(probe.getsockname()[:2], timeout=10).close()
        except OSError as error:
            raise OSError(
                f"Cannot reach this host's own {address} ({error}). Bring its interface up."
            ) from None


def serve_store(address: str, port: int) -> None:
    ignore_stop_signals()
    check_reachable(address)
    # Left to itself, TCPStore listens on every interface.
    listener = listen(address, port)
    port = listener.getsockname()[1]
    from torch.distributed import TCPStore

    store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    current_link().send(Ready(store.port))
    threading.Event().wait()

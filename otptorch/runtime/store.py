"""The rendezvous store of one attempt, in a process of its own, as torchrun keeps it in its agent."""

import threading

from otptorch.net.sockets import check_reachable, listen
from otptorch.runtime.child import ignore_stop_signals
from otptorch.runtime.link import Ready, current_link


def serve_store(address: str, port: int) -> None:
    """Serve a TCPStore until the process is killed. Its port, which may be 0 here, is sent in Ready."""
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

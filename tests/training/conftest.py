import threading

import pytest

from otptorch.net.sockets import listen


@pytest.fixture
def store(monkeypatch):
    """The address of a store on loopback."""
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    listener = listen("127.0.0.1")
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield f"127.0.0.1:{server.port}"
    # Ending the store wakes a thread that was left behind. It must not wake while Python shuts down.
    del server
    for thread in threading.enumerate():
        if thread.name == "otptorch-configure":
            thread.join(60)

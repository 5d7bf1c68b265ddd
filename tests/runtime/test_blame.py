import pytest

from otptorch.journal.causes import Exited, raised
from otptorch.runtime.blame import is_secondhand

GLOO = RuntimeError(
    "[third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:4"
)


def wrapped(error):
    outer = SystemError("training failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (GLOO, True),
        (wrapped(GLOO), True),
        (RuntimeError('status: Unknown, message: "transport error", details: []'), True),
        (type("DistBackendError", (RuntimeError,), {"__module__": "torch.distributed"})("NCCL error"), True),
        (ConnectionResetError("Connection reset by peer"), False),  # Its own download, say.
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("use backend gloo/nccl"), False),
    ],
)
def test_a_victims_error_is_told_from_a_culprits(error, expected):
    assert is_secondhand(raised(error)) == expected


def test_a_victim_may_print_its_error_and_exit():
    assert is_secondhand(Exited(1, f"oops: {GLOO}")) and not is_secondhand(Exited(1, "ValueError: a bug"))

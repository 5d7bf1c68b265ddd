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


@pytest.mark.parametrize(
    ("last_error", "expected"),
    [
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", False),
        ("connect to 192.0.2.1<4000> failed : Software caused connection abort", True),
    ],
)
def test_nccls_system_error_is_a_victims_only_if_a_connection_failed(last_error, expected):
    text = (
        f"NCCL error: unhandled system error\nncclSystemError: System call failed.\nLast error:\n{last_error}"
    )
    assert is_secondhand(raised(RuntimeError(text))) == is_secondhand(Exited(1, text)) == expected


def test_a_victim_may_print_its_error_and_exit():
    assert is_secondhand(Exited(1, f"oops: {GLOO}")) and not is_secondhand(Exited(1, "ValueError: a bug"))

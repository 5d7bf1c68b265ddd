"""Our deadlines, abort and argument checks, in both flavours, against the stand-in."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from otptorch.native import gpu
from otptorch.native.gpu.errors import Aborted, CollectiveError, PeerLost, TimedOut, Unavailable


def connect(size, *, present=None, timeout=60):
    library = gpu.collectives()
    unique_id = library.unique_id()
    return [library.connect(unique_id, rank, size, timeout) for rank in range(present or size)]


def finish():
    gpu.driver().device(0).open().record().wait(60)


def test_each_operation_gets_its_buffers_counts_and_ranks(either_stand_in):
    ranks, results = connect(2), []
    for each in ranks:
        mine = [torch.tensor([1.0, 2.0]) + 10 * each.rank for _ in range(6)]
        summed, largest, shared, part, whole, received = *mine[:3], torch.zeros(1), torch.zeros(4), mine[3]
        with each.group():
            each.all_reduce(summed)
            each.all_reduce(largest, "max")
            each.broadcast(shared, 1)
            each.reduce_scatter(part, mine[4])
            each.all_gather(whole, mine[4])
            each.receive(received, 1 - each.rank)
            each.send(mine[5], 1 - each.rank)
        results.append(([summed, largest, shared, part, whole, received], mine))
    finish()
    assert [[tensor.tolist() for tensor in outputs] for outputs, _ in results] == [
        [[12, 14], [11, 12], [11, 12], [12], [1, 2, 11, 12], [11, 12]],
        [[12, 14], [11, 12], [11, 12], [14], [1, 2, 11, 12], [1, 2]],
    ]


def test_connecting_has_a_deadline(either_stand_in):
    [lonely] = connect(2, present=1, timeout=0.05)
    with pytest.raises(TimedOut, match="Rank 0 of 2 waited"):
        lonely.wait()


def test_abort_frees_waiting_threads_and_never_overlaps_them(either_stand_in):
    """The stand-in ends the process if a communicator is used after its abort, or aborted twice."""
    with ThreadPoolExecutor(6) as pool:
        for _ in range(20):
            [lonely] = connect(2, present=1)
            waits = [pool.submit(lonely.wait) for _ in range(4)]
            for abort in [pool.submit(lonely.abort) for _ in range(2)]:
                abort.result()
            assert [type(wait.exception(30)) for wait in waits] == [Aborted] * 4
    with pytest.raises(Aborted):
        lonely.all_reduce(torch.zeros(1))
    assert either_stand_in.count("aborted") == 20


def test_an_error_in_the_background_is_raised(either_stand_in):
    [only] = connect(1)
    either_stand_in.turn_on("remote error")
    with pytest.raises(PeerLost):
        only.poll()


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", CollectiveError),
        ("Error while creating shared memory segment: No space left on device", CollectiveError),
        ("", CollectiveError),
        ("connect to 192.0.2.1<4000> failed : Software caused connection abort", PeerLost),
    ],
)
def test_a_system_error_is_a_lost_peer_only_if_a_connection_failed(either_stand_in, text, kind):
    [only] = connect(1)
    (either_stand_in.folder / "system error").write_text(text)
    with pytest.raises(CollectiveError) as caught:
        only.poll()
    assert type(caught.value) is kind and text in str(caught.value)


def test_a_failure_leaves_no_group_open_and_a_failed_block_starts_nothing(either_stand_in):
    ranks, tensors = connect(2), [torch.ones(1), torch.ones(1)]
    either_stand_in.turn_on("refuse")
    with pytest.raises(CollectiveError):
        ranks[0].all_reduce(tensors[0])
    either_stand_in.turn_off("refuse")
    with pytest.raises(KeyError), ranks[0].group():
        ranks[0].all_reduce(tensors[0])
        raise KeyError
    for each, tensor in zip(ranks, tensors, strict=True):
        each.all_reduce(tensor)
    finish()
    assert [tensor.item() for tensor in tensors] == [2, 2]


def test_survivors_shrink_and_are_renumbered(either_stand_in):
    first, _, last = connect(3)
    with ThreadPoolExecutor() as pool:
        survivors = list(pool.map(lambda each: each.shrink([1]), [first, last]))
    assert [(each.rank, each.size) for each in survivors] == [(0, 2), (1, 2)] and last.is_aborted
    tensors = [torch.ones(1), torch.ones(1)]
    for each, tensor in zip(survivors, tensors, strict=True):
        each.all_reduce(tensor)
    finish()
    assert tensors[0].item() == 2


def test_a_shrink_that_fails_or_lacks_a_survivor_gives_no_communicator(either_stand_in):
    first, _, _ = connect(3, timeout=0.05)
    with pytest.raises(TimedOut):
        first.shrink([1])
    first, _ = connect(2)
    either_stand_in.turn_on("failed shrink")
    with pytest.raises(PeerLost):
        first.shrink([1])
    assert first.is_aborted


def test_an_operation_that_has_raised_cannot_be_launched_later(either_stand_in):
    [only] = connect(1, timeout=0.05)
    either_stand_in.turn_on("slow launch")
    with pytest.raises(TimedOut):
        only.all_reduce(torch.zeros(1))
    assert either_stand_in.count("aborted") == 1


def test_the_variable_that_would_make_it_block_is_refused(either_stand_in, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.raises(Unavailable, match="NCCL_COMM_BLOCKING"):
        connect(1)


def test_a_dropped_communicator_is_aborted_but_not_by_a_fork(stand_in):
    code = (
        "import os; from otptorch.native import gpu; library = gpu.collectives()\n"
        "kept = library.connect(library.unique_id(), 0, 1, 60)\n"
        "if not os.fork(): del kept; os._exit(0)\n"
        "os.wait(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert (stand_in.count("joined"), stand_in.count("aborted")) == (1, 0)
    connect(1)
    assert stand_in.count("aborted") == 1


def test_misuse_raises(either_stand_in):
    library, (ours, _) = gpu.collectives(), connect(2)
    for kind, misuse in [
        (ValueError, lambda: library.connect(b"short", 0, 1, 1)),
        (ValueError, lambda: library.connect(library.unique_id(), 1, 1, 1)),
        (ValueError, lambda: library.connect(library.unique_id(), 0, 1, float("inf"))),
        (ValueError, lambda: ours.all_reduce(torch.zeros(2, 2).T)),
        (ValueError, lambda: ours.all_reduce(torch.zeros(2), "xor")),
        (TypeError, lambda: ours.all_reduce(torch.zeros(2, dtype=torch.bool))),
        (ValueError, lambda: ours.all_gather(torch.zeros(3), torch.zeros(2))),
        (ValueError, lambda: ours.send(torch.zeros(1), 2)),
        (ValueError, lambda: ours.shrink([0])),
        (Aborted, lambda: type(ours)(library, 0, 1, 1).poll()),
    ]:
        with pytest.raises(kind):
            misuse()

"""The memory that agents keep: real memfds and sockets, in this process."""

import os

import pytest
from msgspec import structs

from otptorch.runtime import wire
from otptorch.runtime.keeper import free_memory, requests, server
from otptorch.runtime.keeper.client import KeeperClient, NoRoom, connected
from otptorch.runtime.keeper.requests import LABEL_BYTES, NO_LABEL
from tests.support import wait_for

KEY, SIZE = b"k" * 32, 3 << 20


@pytest.fixture
def keeper():
    kept = server.Keeper(KEY, "127.0.0.1")
    yield kept
    kept.close()


def from_afar(keeper):
    """As another host sees it, which cannot reach its Unix address."""
    return structs.replace(keeper.address, local=keeper.address.local + "-elsewhere")


def random_block():
    return memoryview(bytearray(os.urandom(SIZE)))


def test_a_mapped_block_outlives_its_writer_and_keeps_its_contents_as_it_grows(keeper):
    block = random_block()
    with connected(keeper.address, KEY) as client:
        (mapped,) = client.map(["a"], SIZE, 1)
        mapped.memory[:] = block
        assert client.map(["a"], SIZE, 1, [mapped])[0] is mapped
        assert len(client.map(["a"], 2 * SIZE, 1, [mapped])[0].memory) == 2 * SIZE
    del mapped
    assert keeper.labels() == {"a": block[:LABEL_BYTES]}
    for address in (keeper.address, from_afar(keeper)):
        with connected(address, KEY) as client:
            assert bytes(client.get("a", SIZE)) == bytes(block)
            with pytest.raises(FileNotFoundError):
                client.get("a", 3 * SIZE)


def test_a_block_is_put_from_another_host_and_handed_on_to_a_third(keeper):
    block, third = random_block(), server.Keeper(KEY, "127.0.0.1")
    with connected(from_afar(keeper), KEY) as client:
        client.put("a", block, 1)
    keeper.copy(wire.CopyBlocks(0, KEY, {"a": SIZE}, from_afar(third)))
    with connected(third.address, KEY) as client:
        assert bytes(client.get("a", SIZE)) == bytes(block)
    third.close()


def test_a_put_that_breaks_off_or_is_overwritten_at_its_source_leaves_no_label(keeper, monkeypatch):
    block, move_bytes = random_block(), requests.move_bytes
    with connected(from_afar(keeper), KEY) as client:
        client.put("cut", block, 1)
        client.tell(requests.PutBlock("cut", SIZE, 1))
        assert client.hear(str) == ""
    wait_for(lambda: keeper.labels()["cut"] == NO_LABEL)

    def overwrite_meanwhile(*args, sends):
        move_bytes(*args, sends=sends)
        if sends:
            block[0] ^= 1

    monkeypatch.setattr(requests, "move_bytes", overwrite_meanwhile)
    with connected(from_afar(keeper), KEY) as client:
        client.put("torn", block, 1)
    assert keeper.labels()["torn"] == NO_LABEL


def test_forgetting_frees_only_earlier_generations_and_they_cannot_come_back(keeper):
    with connected(keeper.address, KEY) as client:
        old, _ = client.map(["old", "renewed"], SIZE, 1)
        old.memory[:] = random_block()
        client.map(["renewed"], SIZE, 5)
        keeper.forget(before=5)
        assert list(keeper.labels()) == ["renewed"]
        with pytest.raises(NoRoom):
            client.put("late", random_block(), 4)
        keeper.sweep()
        assert bytes(old.memory) == bytes(SIZE)


def test_blocks_get_half_of_the_free_memory_and_lose_it_when_others_need_it(keeper, monkeypatch):
    with connected(keeper.address, KEY) as client:

        def map_with_free(free):
            monkeypatch.setattr(server, "free_memory", lambda: free)
            client.map(["a", "b"], SIZE, 1)

        with pytest.raises(NoRoom, match="over 50% of its free"):
            map_with_free(4 * SIZE - 1)
        assert keeper.labels() == {}
        map_with_free(4 * SIZE)
        map_with_free(SIZE + 1)
        with pytest.raises(NoRoom, match="over 67%"):
            map_with_free(SIZE - 1)
        client.free(["a", "b"])
        assert keeper.labels() == {}


def test_another_job_is_refused(keeper):
    for address in (keeper.address, from_afar(keeper)):
        with pytest.raises(ConnectionError):
            KeeperClient(address, b"x" * 32)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_free_memory_is_within_the_limit_of_any_cgroup_above(
    tmp_path, monkeypatch, membership, folder, limit, usage, prefix
):
    (tmp_path / "ours").write_text(membership)
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit).write_text("max")
    files = {limit: "1000", usage: "700", "memory.stat": f"{prefix}inactive_file 50\nanon 650"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(free_memory, "_MEMBERSHIPS", tmp_path / "ours")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    assert free_memory.free_memory() == 350

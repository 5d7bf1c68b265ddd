"""One `otptorch launch` for each host. Here the hosts are folders, and meet on loopback."""

import json
import signal
import socket
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from otptorch.cli import make_parser
from otptorch.cli.launch.rendezvous_options import RendezvousOptions
from otptorch.cluster import AllocationError
from otptorch.cluster.joined import secret
from otptorch.cluster.joined.allocator import JoinedHosts
from otptorch.cluster.joined.protocol import prove_secret
from otptorch.net.streams import Stream
from otptorch.runtime import network
from otptorch.tree.exits import SpecError
from tests.support import OTPTORCH, Controller, leaving_nothing, wait_for

WITNESS = Path(__file__).with_name("scripts") / "witness.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def host(tmp_path):
    """Gives a function that runs the command on a host, in a folder that has a copy of the witness."""
    started = []

    def start(name, *words, **variables):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "witness.py").write_bytes(WITNESS.read_bytes())
        env = {"HOME": str(tmp_path), "OTPTORCH_HOST": name, "SEEN": str(tmp_path / "seen")} | variables
        # The witness needs no torch, so it is quicker without a warm parent on each host.
        started.append(
            Controller([OTPTORCH, "launch", "--run-dir", "run", "--no-preload", *words], folder, env)
        )
        return started[-1]

    def seen(attempt, ranks):
        files = [tmp_path / f"seen/{attempt}.{rank}.json" for rank in range(ranks)]
        wait_for(
            lambda: all(map(Path.exists, files)), detail=lambda: "".join(each.console for each in started)
        )
        return [json.loads(file.read_text()) for file in files]

    start.seen = seen
    with leaving_nothing():
        try:
            yield start
        finally:
            for each in started:
                print(each.console)
                each.process.kill()
                each.process.wait()


@pytest.mark.long
def test_hosts_run_their_own_commands_keep_strangers_out_and_rejoin_after_a_signal(host, tmp_path):
    # As Kubeflow gives them.
    job = {"PET_NNODES": "2", "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(free_port())}
    job |= {"AWAIT_SIGNAL": "1"}
    b_words = [
        "--node_rank=1",
        "--nproc-per-node=2",
        "--role=b",
        "--tee=1",
        "--log-dir=logs",
        "witness.py",
        "b",
    ]
    b = host("b", *b_words, **job)  # It starts first, when there is neither a controller nor a secret.
    a = host("a", "witness.py", "a", PET_NODE_RANK="0", **job)
    (tmp_path / "elsewhere").mkdir()
    without_secret = host("d", *b_words, HOME=str(tmp_path / "elsewhere"), **job)
    refused = {
        "is not that of the controller": host("c", *b_words, OTPTORCH_SECRET="x" * 32, **job),
        "has --rdzv-id other, and the controller none": host("e", "--rdzv-id=other", *b_words, **job),
    }
    names = ["WORLD_SIZE", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"]
    assert [
        (it["cwd"], *it["argv"], "".join(it["env"][name] for name in names)) for it in host.seen(0, 3)
    ] == [
        ("a", "a", "300101"),
        ("b", "b", "310202"),
        ("b", "b", "311212"),
    ]
    for why, stranger in refused.items():
        assert why in stranger.wait(2)
    wait_for(lambda: "Copy ~/.otptorch/secret" in without_secret.console)
    without_secret.process.terminate()
    without_secret.wait(128 + signal.SIGTERM)

    b.process.send_signal(signal.SIGUSR2)
    console = b.wait(128 + signal.SIGUSR2)
    assert (
        "[b1]:witness 2 has a pear" in console and "witness 0" not in console and "witness 2" not in a.console
    )
    assert "witness 2" in next(b.folder.glob("logs/*/attempt_0/1/stdout.log")).read_text()
    a.wait_for("allocation_waiting", attempt=2, where=lambda event: "missing: --node-rank 1" in event.reason)
    assert [each["signal"] for each in host.seen(0, 3)] == ["SIGUSR2"] * 3

    the_secret = (tmp_path / ".otptorch/secret").read_text()
    b = host("b", *b_words, HOME=str(tmp_path / "elsewhere"), OTPTORCH_SECRET=the_secret, **job)
    assert the_secret.strip() not in json.dumps(host.seen(1, 3))
    a.process.send_signal(signal.SIGTERM)
    for each in (a, b):
        each.wait(128 + signal.SIGTERM)
    assert [each["signal"] for each in host.seen(1, 3)] == ["SIGTERM"] * 3
    assert a.events("incident") == [] and not b.run_dir.exists()


@pytest.mark.thorough
def test_an_elastic_job_starts_with_the_hosts_that_it_has_and_then_grows_and_shrinks(host):
    words = [
        "--nnodes=1:3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--max-restarts=1",
    ]
    words += ["--rdzv-conf=last_call_timeout=0.1", "witness.py"]
    a = host("a", *words, AWAIT_SIGNAL="1")
    assert host.seen(0, 1)[0]["env"]["WORLD_SIZE"] == "1"
    b = host("b", *words, AWAIT_SIGNAL="1")
    assert [(each["cwd"], each["env"]["WORLD_SIZE"]) for each in host.seen(1, 2)] == [("a", "2"), ("b", "2")]
    b.process.kill()
    assert host.seen(2, 1)[0]["env"]["WORLD_SIZE"] == "1"
    assert [event.culprit.host for event in a.events("incident")] == ["b"]
    assert a.command("stop").returncode == 0
    a.wait()


@pytest.mark.parametrize(("variables", "status"), [({}, 0), ({"FAIL_ONCE": "1"}, 1)])
@pytest.mark.thorough
def test_every_host_exits_with_the_jobs_status(host, variables, status):
    words = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "witness.py"]
    # Whichever gets the port is the controller.
    hosts = [host(name, "--local-addr=127.0.0.2", *words, **variables) for name in "ab"]
    for each in hosts:
        assert ("exited with code 3" in each.wait(status)) == bool(status)
    assert sorted(each.run_dir.exists() for each in hosts) == [False, True]
    assert [each["env"]["MASTER_ADDR"] for each in host.seen(0, 2)] == ["127.0.0.2"] * 2


@pytest.mark.thorough
def test_a_host_that_waits_in_vain_or_loses_its_controller_says_so(host):
    words = ["--nnodes=2", f"--master-port={free_port()}", "witness.py"]
    brief = ["--rdzv-conf=timeout=0.5", *words]
    assert "No controller answers at 127.0.0.1" in host("b", "--node-rank=1", *brief).wait(1)
    assert "1 of 2 hosts have joined" in host("a", "--node-rank=0", *brief).wait(1)
    a, b = (host(name, f"--node-rank={rank}", *words, AWAIT_SIGNAL="1") for rank, name in enumerate("ab"))
    host.seen(0, 2)
    a.process.kill()
    assert "has gone" in b.wait(1)


def options_of(line):
    return RendezvousOptions.from_flags(make_parser().parse_args(["launch", *line.split(), "s.py"]))


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 2 --master-addr localhost --master-port 1234",
        "--nnodes 2 --standalone --rdzv-endpoint head --node-rank 1",
        "--nnodes 1 --node-rank 0 --master-addr head",
        "--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint localhost:0",
        "--replicas 2 --rdzv-backend c10d --rdzv-endpoint localhost",
    ],
)
def test_one_command_starts_the_whole_job(line):
    assert options_of(line) is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--nnodes 2 --node-rank 1 --master-addr [::1]", ("::1", 29500, 2, 1, False)),
        ("--nnodes 1:4 --rdzv-endpoint head:7", ("head", 7, 4, 0, True)),
        (
            "--nnodes 1:4 --rdzv-endpoint head --rdzv-backend c10d --node-rank 9",
            ("head", 29400, 1, None, None),
        ),
        (
            "--nnodes 2 --rdzv-endpoint [::1]:7 --rdzv-backend c10d --rdzv-conf is_host=no",
            ("::1", 7, 2, None, False),
        ),
    ],
)
def test_where_hosts_meet(line, expected):
    found = options_of(line)
    assert (found.host, found.port, found.least, found.node_rank, found.is_controller) == expected


def test_a_controller_that_is_given_loopback_listens_nowhere_else_and_a_second_one_joins_it():
    found = options_of(f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}")
    listener, address = found.listen_if_controller()
    with listener:
        assert listener.getsockname()[0] == address == "127.0.0.1"
        assert found.listen_if_controller() is None


@pytest.mark.parametrize(
    ("flags", "resolves_to", "expected"),
    [
        ("--master-addr node0", ["127.0.1.1", "192.0.2.1"], ("192.0.2.1", "192.0.2.1")),
        ("--master-addr node0", ["127.0.1.1"], ("0.0.0.0", "192.0.2.9")),
        ("--master-addr behind-a-gateway", [], ("0.0.0.0", "192.0.2.9")),
        ("--master-addr 127.0.0.1", ["127.0.0.1"], ("127.0.0.1", "127.0.0.1")),
    ],
)
def test_a_controller_listens_everywhere_only_if_it_cannot_tell_its_address(
    monkeypatch, flags, resolves_to, expected
):
    monkeypatch.setattr(network, "routable_address", lambda: "192.0.2.9")
    assert options_of(f"--nnodes 2 --node-rank 0 {flags}")._addresses(resolves_to) == expected


@pytest.mark.parametrize("hosts_view", [b"the controller's certificate", b"that of someone in between"])
async def test_the_proof_holds_only_if_both_ends_see_the_same_certificate(hosts_view):
    refusals = []

    async def prove(sock, certificate, dialled):
        try:
            await prove_secret(Stream(sock), b"the secret", certificate, dialled=dialled)
        except PermissionError:
            refusals.append(dialled)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(prove, ours, b"the controller's certificate", False)
            nursery.start_soon(prove, theirs, hosts_view, True)
    assert sorted(refusals) == ([] if b"controller" in hosts_view else [False, True])


def test_the_secret_is_private_stays_the_same_and_reads_the_same_however_it_was_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = tmp_path / ".otptorch/secret"
    assert secret.read_file() is None
    made = secret.read_or_make_file()
    assert list(file.parent.iterdir()) == [file] and stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_bytes(b"\xef\xbb\xbf" + made + b"\r\n")
    assert secret.read_or_make_file() == made
    file.chmod(0o644)
    with pytest.raises(SpecError, match="chmod 600"):
        secret.read_file()
    monkeypatch.setenv(secret.VARIABLE, "hunter2")
    with pytest.raises(SpecError, match="could be guessed"):
        secret.take_from_environment()
    monkeypatch.setenv("HOME", "/dev/null")
    with pytest.raises(SpecError, match=f"the same {secret.VARIABLE}"):
        secret.read_or_make_file()


class StandInFolders:
    """In place of SharedFolders, for hosts of which the second has a folder of its own."""

    async def check(self, host):
        if host == "b":
            raise AllocationError("ckpt is not the same folder on b and a")


async def test_a_host_without_the_shared_folder_fails_a_start_but_is_only_sent_away_later():
    sent_away = []
    launchers = [
        SimpleNamespace(
            host=name, offer=SimpleNamespace(name=name), send_away=lambda *why: sent_away.append(why)
        )
        for name in "ab"
    ]
    settings = {"address": "", "most_hosts": 2, "by_node_rank": False, "join_timeout": 1, "last_call": 1}
    hosts = JoinedHosts(rendezvous=None, shared_folders=StandInFolders(), **settings)
    assert await hosts._share_folders(SimpleNamespace(attempt=1), launchers[:1])
    with pytest.raises(AllocationError, match="not the same folder"):
        await hosts._share_folders(SimpleNamespace(attempt=1), launchers)
    assert not await hosts._share_folders(SimpleNamespace(attempt=2), launchers)
    assert sent_away == [(2, "ckpt is not the same folder on b and a.")]

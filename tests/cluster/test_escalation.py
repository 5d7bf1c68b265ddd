"""New hosts on escalation, with real agents under a stand-in scheduler."""

import os
import signal
from pathlib import Path

import pytest

import otptorch as otp
from otptorch.cluster import pool
from otptorch.training import Checkpoints, Script, TrainingJob
from tests.cluster.standin import StandIn
from tests.support import events, is_gone, needs_namespaces, until
from tests.training import probes
from tests.training.loops import loop_job


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nodes(count):
    return {f"n{number + 1}": [] for number in range(count)}


def sleeper(on):
    held = otp.Supervisor("held", [otp.Command("sleep", ["sleep", "600"])], on=on)
    return otp.Supervisor("root", [held], max_restarts=9)


async def grant(number):
    """That allocation, once its process runs."""
    await until(
        lambda: [e for e in events("run", "child_started", path="root/held/sleep") if e.pid][number - 1 :]
    )
    return events("run", "allocation_granted")[number - 1]


def lose(allocation):
    os.kill(allocation.agents[0], signal.SIGKILL)


async def test_a_suspect_is_avoided_until_there_is_no_other_host(no_leftovers):
    async with otp.open_tree(sleeper(StandIn(nodes=nodes(2))), run_dir="run"):
        lose(await grant(1))
        lose(await grant(2))
        await grant(3)
    assert [event.hosts for event in events("run", "allocation_granted")] == [["n1"], ["n2"], ["n1"]]


async def test_a_suspect_is_taken_again_once_its_quarantine_is_over(no_leftovers):
    Path("down-n2").touch()
    async with otp.open_tree(sleeper(StandIn(nodes=nodes(2), quarantine=1)), run_dir="run"):
        lose(await grant(1))
        assert (await grant(2)).hosts == ["n1"]
    assert events("run", "allocation_waiting")[0].reason == "Resources"


async def test_a_refusal_is_final_at_first_and_a_wait_once_the_settings_have_worked(
    no_leftovers, monkeypatch
):
    monkeypatch.setattr(pool, "_RETRY_SECONDS", 0.1)
    async with otp.open_tree(sleeper(StandIn()), run_dir="run"):
        first = await grant(1)
        Path("refuse").write_text("exceeded quota")
        lose(first)
        (waiting, *_) = await until(lambda: events("run", "allocation_waiting"))
        Path("refuse").rename("refused")
        assert (await grant(2)).hosts == ["n2"]
    assert "exceeded quota" in waiting.reason and len(events("run", "allocation_waiting")) == 1
    Path("refused").rename("refuse")
    with pytest.raises(otp.StartFailed, match="StandIn says: exceeded quota"):
        async with otp.open_tree(sleeper(StandIn())):
            pass


async def test_waits_for_the_queue_and_for_agents_are_bounded(no_leftovers):
    Path("down-n1").touch()
    with pytest.raises(otp.GaveUp, match=r"queue_timeout of 0.1 s: Resources"):
        async with otp.open_tree(sleeper(StandIn(nodes=nodes(1), queue_timeout=0.1))) as tree:
            await tree.wait()
    mute = {"mute": ["sh", "-c", "sleep 1", "sh"]}
    with pytest.raises(otp.StartFailed, match=r"only 0 of 1 agents joined within the boot_timeout"):
        async with otp.open_tree(sleeper(StandIn(nodes=mute, boot_timeout=0.1))):
            pass


async def test_row_23_a_spare_is_promoted_and_the_host_that_returns_is_surplus(no_leftovers):
    async with otp.open_tree(sleeper(StandIn(nodes=nodes(3), spares=1, lease=2)), run_dir="run") as tree:
        first = await grant(1)
        (spare, *_) = await until(lambda: events("run", "spare_ready"))
        old = tree["root/held/sleep"].pid
        os.kill(first.agents[0], signal.SIGSTOP)
        assert (await grant(2)).hosts == spare.hosts == events("run", "spare_taken")[0].hosts
        os.kill(first.agents[0], signal.SIGCONT)
        await until(lambda: is_gone(old) and is_gone(first.agents[0]))
        await until(lambda: events("run", "spare_ready")[-1].hosts == ["n3"])
    assert len(events("run", "allocation_granted")) == 2 and len(events("run", "incident")) == 1


def test_row_6_hosts_that_fail_in_turn_share_one_budget(otptorch):
    script = """
        echo "$RANK $TORCHELASTIC_RESTART_COUNT $OTPTORCH_HOST" >>seen
        until [ $(wc -l <seen) = $((2 * TORCHELASTIC_RESTART_COUNT + 2)) ]; do sleep 0.01; done
        [ $RANK != $((TORCHELASTIC_RESTART_COUNT % 2)) ] && exec sleep 600
    """
    workload = Script("sh", "-c", script, kind="program")
    limits = {"max_restarts": 3, "max_reallocations": 0}
    run = otptorch(TrainingJob("job", workload, replicas=None, hosts_per_replica=2, on=StandIn(), **limits))
    run.wait(1)
    assert [event.culprit.host for event in run.events("incident")] == ["n1", "n2", "n1", "n2"]
    seen = sorted((run.folder / "seen").read_text().splitlines())
    assert seen == [f"{rank} {attempt} n{rank + 1}" for rank in range(2) for attempt in range(4)]


RESTARTING = """
import os, signal, threading
import torch, torch.distributed as dist
from tests.training.probes import note
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
is_doomed = attempt < 20 and rank == attempt % 2
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
if is_doomed and attempt % 3:
    threading.Timer(attempt / 2000, die).start()
dist.init_process_group("gloo")
total = torch.tensor([attempt])
dist.all_reduce(total)
note("sums", attempt=attempt, total=total.item())
if is_doomed:
    die()
dist.barrier()
"""


@pytest.mark.long
def test_row_4_two_hosts_restart_20_times_also_during_their_init(otptorch):
    (script := otptorch.folder / "train.py").write_text(RESTARTING)
    job = TrainingJob(
        "job", Script(script), replicas=None, hosts_per_replica=2, max_restarts=20, on=StandIn()
    )
    (run := otptorch(job)).wait()
    sums = probes.notes(run.folder, "sums")
    assert len(run.events("incident")) == 20 and len(run.events("allocation_granted")) == 1
    assert all(entry["total"] == 2 * entry["attempt"] for entry in sums)
    assert [entry["attempt"] for entry in sums[-2:]] == [20, 20]


def hiding(folder):
    """The prefix of a node that has an empty disk of its own at `folder`."""
    needs_namespaces()
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    return [*unshare, "sh", "-c", 'cd / && mount -t tmpfs tmpfs "$0" && exec "$@"', str(folder)]


def test_a_checkpoint_folder_that_hosts_do_not_share_is_refused_before_training(otptorch):
    (disk := otptorch.folder / "disk").mkdir()
    on = StandIn(nodes={"n1": hiding(disk), "n2": hiding(disk)})
    run = otptorch(loop_job(replicas=1, hosts_per_replica=2, on=on, checkpoints=Checkpoints(disk / "saves")))
    assert f"{disk}/saves is not the same folder on n" in run.wait(1)
    assert not run.events("allocation_granted")


def test_code_reaches_a_host_that_lacks_it_and_data_is_named_as_missing(otptorch):
    files = {
        "helpers/__init__.py": "WORD = 'imported'",
        "settings/run.yaml": "read",
        "table.bin": "shipped",
        "weights.bin": "too much to ship",
        ".env.json": "private",
        "spec.py": f"""
import os, otptorch as otp
from otptorch.cluster import shipped
from tests.cluster.standin import StandIn
def work(table):
    import helpers
    print(helpers.WORD, open('settings/run.yaml').read(), shipped(table).read_text(), end=' ')
    print(os.path.exists('.env.json'))
    print('in', os.getcwd())
    open('weights.bin')
on = StandIn(nodes={{'far': {hiding(otptorch.folder)}}}, ship=['table.bin'])
worker = otp.Process('work', work, os.path.abspath('table.bin'))
spec = otp.Supervisor('root', [worker], on=on, max_restarts=0)
""",
    }
    for name, text in files.items():
        (otptorch.folder / name).parent.mkdir(exist_ok=True)
        (otptorch.folder / name).write_text(text)
    console = (run := otptorch("run", "spec.py")).wait(1)
    assert "imported read shipped False" in console
    assert "on far" in console and "No such file or directory: 'weights.bin'" in console
    assert str(run.folder) in run.events("code_shipped", host="far")[0].folders
    copy = Path(console.partition("] in ")[2].split()[0])
    assert copy != run.folder and not copy.exists()

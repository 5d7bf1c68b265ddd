"""New hosts on escalation, with real agents under a stand-in scheduler."""

import os
import signal
from pathlib import Path

import pytest

import otptorch as otp
from otptorch.cli import main
from otptorch.cluster import pool, shipping
from otptorch.runtime import mirror, wire
from otptorch.training import Checkpoints, Script, TrainingJob
from tests.cluster.standin import StandIn
from tests.support import events, is_gone, needs_namespaces, until
from tests.training import probes
from tests.training.loops import loop_job

pytestmark = pytest.mark.long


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


def set_down(is_down, *names):
    for name in names:
        (Path.touch if is_down else Path.unlink)(Path(f"down-{name}"))


def lose(allocation):
    os.kill(allocation.agents[0], signal.SIGKILL)


async def test_a_suspect_is_avoided_until_there_is_no_other_host(no_leftovers):
    async with otp.open_tree(sleeper(StandIn(nodes=nodes(2))), run_dir="run"):
        lose(await grant(1))
        lose(await grant(2))
        await grant(3)
    assert [event.hosts for event in events("run", "allocation_granted")] == [["n1"], ["n2"], ["n1"]]


@pytest.mark.thorough
async def test_a_suspect_is_taken_again_once_its_quarantine_is_over(no_leftovers):
    set_down(True, "n2")
    async with otp.open_tree(sleeper(StandIn(nodes=nodes(2), quarantine=1)), run_dir="run"):
        lose(await grant(1))
        assert (await grant(2)).hosts == ["n1"]
    assert events("run", "allocation_waiting")[0].reason == "Resources"


@pytest.mark.thorough
async def test_a_refusal_is_final_at_first_and_a_wait_once_the_settings_have_worked(
    no_leftovers, monkeypatch
):
    monkeypatch.setattr(pool, "_RETRY_SECONDS", 0.1)
    async with otp.open_tree(sleeper(on := StandIn()), run_dir="run"):
        first = await grant(1)
        Path("refuse").write_text("exceeded quota")
        lose(first)
        # Each retry asks without the suspect, and then at once with it. The quota frees between two retries.
        await until(lambda: len(on.submitted) > 8 and not on.submitted[-1].exclude)
        Path("refuse").rename("refused")
        assert (await grant(2)).hosts == ["n2"]
    (waiting,) = events("run", "allocation_waiting")
    assert "exceeded quota" in waiting.reason
    Path("refused").rename("refuse")
    with pytest.raises(otp.StartFailed, match=r"StandIn says: .* exceeded quota"):
        async with otp.open_tree(sleeper(StandIn())):
            pass


@pytest.mark.thorough
async def test_a_refusal_that_outlasts_the_queue_timeout_is_its_reason(no_leftovers, monkeypatch):
    monkeypatch.setattr(pool, "_LATE_SECONDS", 0)
    on = StandIn()
    late = otp.Supervisor("late", [otp.Command("sleep", ["sleep", "600"])], on=on, restart="temporary")
    async with otp.open_tree(sleeper(on), run_dir="run") as tree:
        await grant(1)
        monkeypatch.setitem(vars(on), "queue_timeout", 3)  # Only now, so that the first agent may be slow.
        Path("refuse").write_text("exceeded quota")
        cause = (await (await tree["root"].start_child(late)).wait()).cause
    assert "queue_timeout" in cause.message and "exceeded quota" in cause.message


@pytest.mark.thorough
async def test_a_host_whose_agent_never_joins_is_not_tried_again(no_leftovers):
    on = StandIn(nodes={"broken": ["false"], "sound": []})
    set_down(True, "broken", "sound")  # In the queue, so that the tree has started.
    async with otp.open_tree(sleeper(on), run_dir="run"):
        set_down(False, "broken", "sound")
        assert (await grant(1)).hosts == ["sound"]
    assert len(events("run", "incident")) == 1


@pytest.mark.thorough
async def test_a_waiting_request_does_not_get_the_host_that_another_has_just_blamed(no_leftovers):
    on = StandIn(nodes=nodes(3))
    set_down(True, "n2", "n3")
    waiter = otp.Supervisor("waiter", [otp.Command("sleep", ["sleep", "600"])], on=on)
    async with otp.open_tree(sleeper(on), run_dir="run") as tree:
        first = await grant(1)
        await tree["root"].start_child(waiter)
        lose(first)
        await until(lambda: len(on.submitted) == 4)
        set_down(False, "n2", "n3")
        await until(lambda: len(events("run", "allocation_granted")) == 3)
    assert sorted(event.hosts for event in events("run", "allocation_granted")) == [["n1"], ["n2"], ["n3"]]


async def test_trouble_with_the_controllers_own_files_ends_no_other_child(no_leftovers, monkeypatch):
    def stale(self):
        raise OSError("Stale file handle")

    async with otp.open_tree(sleeper(StandIn()), run_dir="run") as tree:
        first = await grant(1)
        monkeypatch.setattr(shipping, "_FRESH_SECONDS", 0)
        monkeypatch.setattr(shipping.CodeShipper, "_scan", stale)
        lose(first)
        await until(lambda: events("run", "allocation_waiting", reason="Stale file handle"))
        assert tree["root"].running


async def test_a_preemption_during_the_imports_spends_no_budget(no_leftovers, monkeypatch):
    Path("slow_import.py").write_text("import os, time\nos.mkdir('importing')\ntime.sleep(600)")
    monkeypatch.syspath_prepend(Path.cwd())
    script = Script(Path("slow_import.py"))
    job = TrainingJob(
        "job", script, replicas=None, preload=["slow_import"], max_reallocations=0, on=StandIn()
    )
    async with otp.open_tree(job, run_dir="run") as tree:
        await until(Path("importing").exists)
        (host,) = tree["job/replica-0/trainers"]._node.context.allocation.granted
        os.kill(host.agent_pid, signal.SIGTERM)
        await host.preempted.wait()
        os.kill(host.agent_pid, signal.SIGKILL)
        (decision, *_) = await until(lambda: events("run", "restart_decided"))
    assert not decision.counts and not events("run", "incident")


def test_the_copy_hides_nothing_that_the_host_has(tmp_path):
    real, copy = tmp_path / "project", Path(f"{tmp_path}/mirror{tmp_path}/project")
    for name in ("data/train.bin", "out/config.json", "train.py"):
        (real / name).parent.mkdir(parents=True, exist_ok=True)
        (real / name).write_text("old")
    sent = {"data/meta.json": b"new", "out/config.json": b"old", "train.py": b"new"}
    files = [wire.File(str(real / name), data, False) for name, data in sent.items()]
    mirror.unpack(f"{tmp_path}/mirror", wire.CopyFiles(0, files, [str(real)]))
    (copy / "out/result.pt").write_text("kept")
    assert [(copy / name).read_text() for name in ("data/train.bin", "data/meta.json")] == ["old", "new"]
    assert [(real / name).read_text() for name in ("out/result.pt", "train.py")] == ["kept", "old"]


def test_stop_leaves_the_jobs_of_a_controller_that_lives_on_another_host(capsys):
    (claim := Path("run/claims/tag-0.json")).parent.mkdir(parents=True)
    claim.write_text(
        '{"scheduler": "tests.cluster.standin:StandIn", "tag": "tag", "scope": {}, "host": "far"}'
    )
    assert main(["stop", "run"]) == 2 and "controller on far was alive" in capsys.readouterr().err
    os.utime(claim, (0, 0))
    assert main(["stop", "run"]) == 0 and not claim.exists()


async def test_waits_for_the_queue_and_for_agents_are_bounded(no_leftovers):
    set_down(True, "n1")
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


@pytest.mark.thorough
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


@pytest.mark.thorough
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


def test_code_reaches_a_host_that_lacks_it_and_what_it_writes_comes_back(otptorch):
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
    os.mkdir('out')
    open('out/model.pt', 'wb').write(bytes(range(256)) * 20_000)
    open(b'empty \\xff', 'w').close()
    open('settings/run.yaml', 'a').write(' and changed')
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

    kept = run.run_dir / "from-hosts/far"
    assert {
        os.fsencode(path.relative_to(kept)): path.read_bytes() for path in kept.rglob("*") if path.is_file()
    } == {
        b"out/model.pt": bytes(range(256)) * 20_000,
        b"empty \xff": b"",
        b"settings/run.yaml": b"read and changed",
    }
    assert (run.folder / "settings/run.yaml").read_text() == "read" and "from-hosts/far" in console


def test_a_run_whose_results_cannot_be_fetched_does_not_end_with_status_0(otptorch):
    (otptorch.folder / "spec.py").write_text(f"""
import pathlib, otptorch as otp
from tests.cluster.standin import StandIn
on = StandIn(nodes={{'far': {hiding(otptorch.folder)}}})
worker = otp.Process('work', lambda: pathlib.Path('model.pt').write_text('result'), restart='transient')
spec = otp.Supervisor('root', [worker], on=on)
""")
    (otptorch.folder / "run").mkdir()
    (otptorch.folder / "run/from-hosts").write_text("a file, where the folder would go")
    assert "files that it wrote on far could not be fetched" in otptorch("run", "spec.py").wait(1)

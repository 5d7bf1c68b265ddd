"""Against a real Slurm, whose nodes are namespaces with an address and a host name each."""

import re
import signal
import sys
import time

import cloudpickle
import psutil
import pytest

from otptorch.cluster import Slurm
from otptorch.training import Checkpoints, LocalSGD, Timeouts
from tests.cluster import closed
from tests.soak.episode import EXACT, assert_equals_a_clean_run
from tests.support import OTPTORCH, ROOT, THEN_WAIT, Controller, events, marked_processes, wait_for
from tests.test_docs import save_tutorials_files
from tests.testbed import Testbed
from tests.training import probes
from tests.training.loops import finish, loop_job
from tests.training.test_takeover import train_on

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

WHOLE_NODE = {"cpus": 4}

CALLER = """
import os, sys
import pytest, torch
import otptorch as otp
from otptorch.cluster import Slurm
from tests.actors.support import die, puppets

def answer(actor, tensor):
    return os.environ["SLURMD_NODENAME"], os.getpid(), tensor + actor.rank

def ask(mesh):
    tensor = torch.arange(1 << 18)
    nodes, pids, sums = zip(*mesh.do.blocking(120).call(answer, tensor).values())
    assert len(set(nodes)) == 2 and all(torch.equal(sums[rank], tensor + rank) for rank in (0, 1))
    return pids

fleet = otp.Supervisor("fleet", [puppets({"hosts": 2}, preload=["torch"])], on=Slurm(hosts=2))
with otp.start_tree(fleet, run_dir=sys.argv[1]) as tree:
    mesh = tree["fleet/m"]
    before = ask(mesh)
    with pytest.raises(otp.ActorDied, match="fleet/m/1 died"):
        mesh.slice(hosts=1).do.blocking(120).call_one(die)
    after = ask(mesh)
    assert after[0] == before[0] and after[1] != before[1]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Testbed("slurm", tmp_path_factory.mktemp("slurm"), 5) as bed:
        yield bed


@pytest.fixture
def bed(cluster):
    wait_for(lambda: cluster.run("sinfo", "-hN", "-p", "main", "-o", "%T").split() == ["idle"] * 5)
    yield cluster
    cluster.run("scancel", "--name=wrap")  # The test's own.
    wait_for(lambda: not queue(cluster), timeout=60)


def queue(bed):
    return bed.run("squeue", "-h", "-t", "pending,running", "-o", "%i").split()


def granted(run, replica):
    run.wait_for("allocation_granted", replica=replica)
    return run.events("allocation_granted", replica=replica)[-1]


def trains_on(run, replica, after):
    commit = run.wait_for("step_committed", replica=replica, after=after)
    return run.wait_for("step_committed", replica=replica, after=commit)


def replaced(run, old):
    """Waits until the replica trains on a new allocation."""
    new = run.wait_for("allocation_granted", replica=old.replica, after=old)
    trains_on(run, old.replica, after=run.wait_for("heal_finished", replica=old.replica, after=new))
    return new


def free_node(bed, run):
    used = {host for event in run.events("allocation_granted") for host in event.hosts}
    return next(node for node in bed.nodes if node not in used)


@pytest.mark.thorough
def test_a_short_cut_evicts_nobody_and_a_long_one_frees_the_survivors(bed, otptorch):
    lease = 9
    job = loop_job(replicas=2, timeouts=Timeouts(hang=2), on=Slurm(**WHOLE_NODE, lease=lease))
    run = otptorch(job, prefix=bed.prefix)
    both = run.wait_for("quorum_changed", participants=[0, 1])
    trains_on(run, 1, after=both)
    victim = granted(run, 1)
    (node,) = victim.hosts

    # The second cut is one after which TCP's backoff alone would outlast the lease.
    for seconds in (2, 7):
        bed.cut(node)
        time.sleep(seconds)
        bed.mend(node)
        trains_on(run, 1, after=run.events()[-1])
    with bed.bad_wire(node, delay=0.02, loss=0.05):
        start = run.events("step_committed")[-1].step
        run.wait_for("step_committed", replica=1, where=lambda event: event.step > start + 25)
    assert all(event.participants == [0, 1] for event in run.events("quorum_changed") if event.seq > both.seq)
    assert run.events("sync_failed") == run.events("child_exited") == []

    there = [p for p in marked_processes() if p.environ().get("SLURMD_NODENAME") == node]
    ranks = [process for process in there if process.name() == "trainers"]
    bed.cut(node)
    cut_at = time.monotonic()
    incident = run.wait_for("incident")
    trains_on(run, 0, after=incident)
    assert time.monotonic() - cut_at < lease + 10  # The collective's own timeout is 1,200 s.
    assert (incident.culprit.host, type(incident.cause).__name__) == (node, "LostHost")
    assert ranks and not psutil.wait_procs(ranks, timeout=30)[1]
    bed.mend(node)
    assert node not in replaced(run, victim).hosts
    finish(run)
    assert len(run.events("incident")) == 1
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


def test_replicas_span_nodes_and_the_last_joins_when_the_queue_grants_it(bed, otptorch):
    blocker = bed.run(
        "sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap", "sleep 600"
    ).strip()
    wait_for(lambda: "RUNNING" in bed.run("squeue", "-j", blocker, "-o", "%T"))
    run = otptorch(loop_job(replicas=2, hosts_per_replica=2, on=Slurm(**WHOLE_NODE)), prefix=bed.prefix)
    early = run.wait_for("step_committed").replica
    run.wait_for("allocation_waiting", replica=1 - early, where=lambda event: "Resources" in event.reason)
    assert "is waiting for hosts: Slurm job" in run.console

    bed.run("scancel", blocker)
    trains_on(run, 1 - early, after=run.wait_for("heal_finished", replica=1 - early))
    assert len({event.host for event in run.events("child_started") if event.rank is not None}) == 4
    script = bed.run("scontrol", "write", "batch_script", granted(run, 0).job, "-")
    token = script.partition('"token":"')[2].partition('"')[0]
    public = [bed.run("scontrol", "show", "job"), (run.run_dir / "events.jsonl").read_text(), run.console]
    public += [str((process.cmdline(), process.environ())) for process in marked_processes()]
    assert len(token) > 40 and token not in "".join(public)

    servers = closed.assert_closed(bed, free_node(bed, run), gates=3)  # The Lighthouse and two stores.
    stores = [server for server in servers if server[0] != "head"]
    before = closed.bytes_received(bed, stores)
    trains_on(run, early, after=run.events()[-1])
    assert all(before) and closed.bytes_received(bed, stores) == before  # A step uses no tunnel.

    assert run.command("stop").returncode == 0
    run.wait()
    assert max(probes.assert_synced_is_bit_equal(run.folder, inner=True).values()) == 2


def test_a_torchft_script_is_closed_to_other_nodes_and_recovers_through_its_tunnels(bed, otptorch):
    words = ["--on", "slurm", "--set", "cpus=4", "--replicas", 2, "--nnodes", 2]
    run = otptorch("launch", *words, ROOT / "tests/cli/scripts/replicated.py", "ddp", prefix=bed.prefix)
    trains_on(run, 1, after=run.wait_for("quorum_changed", participants=[0, 1]))
    # The Lighthouse, and each replica's store and Manager.
    servers = closed.assert_closed(bed, free_node(bed, run), gates=5)
    assert closed.answers_on_loopback(bed, "head", servers) >= {"grpc", "http"}
    assert closed.answers_on_loopback(bed, granted(run, 0).hosts[0], servers) >= {"grpc", "store"}
    assert not run.events("incident") and not run.events("sync_failed")

    survivor = run.pid(1)
    for kind in ("lighthouse", "kill"):
        started = run.wait_for("child_started", after=run.inject(kind, replica=0))
        trains_on(run, 0, after=run.wait_for("quorum_changed", participants=[0, 1], after=started))
    assert run.events("heal_finished", replica=0, attempt=2) and run.pid(1) == survivor
    assert len(run.events("incident")) == 2
    assert run.command("stop").returncode == 0
    run.wait()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("partition=nowhere", "nvalid partition"),
        ("gpus=8", "gres"),
        ("python=/usr/bin/python3", "No module named"),
        ("interface=br0", "has no address on 'br0'"),
    ],
)
def test_a_wrong_setting_ends_the_job_with_the_reason(bed, otptorch, setting, words):
    command = ["--on", "slurm", "--set", setting, "--no-python", "true"]
    assert words in otptorch("launch", *command, prefix=bed.prefix).wait(1)


@pytest.mark.parametrize("reaper", ["stop", "rerun"])
def test_what_a_killed_controller_left_in_the_queue_is_reaped(bed, otptorch, reaper):
    (otptorch.folder / "two.py").write_text(
        "import otptorch as otp\nfrom otptorch.cluster import Slurm\n"
        "def holder(name, *options):\n"
        "    sleeper = otp.Command('sleep', ['sleep', '600'])\n"
        "    return otp.Supervisor(name, [sleeper], on=Slurm(options=options))\n"
        "spec = otp.Supervisor('root', [holder('running'), holder('queued', '--begin=now+1hour')])"
    )
    run = otptorch("run", "two.py", prefix=bed.prefix)
    run.wait_for("child_started", path="root/running/sleep")
    run.wait_for("allocation_waiting", path="root/queued")
    bed.inside(run.process).send_signal(signal.SIGKILL)
    wait_for(lambda: len(queue(bed)) == 1)  # The running one ends by itself.
    if reaper == "stop":
        assert "removed 1 job" in bed.run(OTPTORCH, "stop", run.run_dir)
    else:
        assert "removed 1 job" in otptorch("launch", "--no-python", "true", prefix=bed.prefix).wait()
    assert not queue(bed) and not list(run.run_dir.glob("claims/*"))


def test_inside_a_job_a_replica_moves_to_its_free_node(bed, otptorch):
    prefix = [*bed.prefix, "salloc", "--nodes=3", "--exclusive", "--no-kill"]
    run = otptorch(loop_job(replicas=2, on=Slurm(inside=True)), prefix=prefix)
    trains_on(run, 1, after=run.wait_for("quorum_changed", participants=[0, 1]))
    first = granted(run, 1)
    assert len(queue(bed)) == 1
    run.inject("agent", replica=1)
    assert len({*granted(run, 0).hosts, *first.hosts, *replaced(run, first).hosts}) == 3
    finish(run)
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


def test_the_manuals_controller_job_is_requeued_to_another_node_and_no_trainer_restarts(bed, otptorch):
    job = loop_job(replicas=2, on=Slurm(**WHOLE_NODE))
    (otptorch.folder / "spec.py").write_text(f"import pickle\nspec = pickle.loads({cloudpickle.dumps(job)})")
    scripts = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/guides/slurm.md").read_text(), re.DOTALL)
    (script,) = [each for each in scripts if "otptorch run" in each]
    script = script.replace("otptorch ", f"{OTPTORCH} ")
    id = bed.run("sbatch", "--parsable", "-p", "main", "-D", otptorch.folder, input=script).strip()
    run_dir = otptorch.folder / "runs/llama"
    wait_for(lambda: events(run_dir, "quorum_changed", participants=[0, 1]))
    wait_for(lambda: events(run_dir, "step_committed", replica=1))

    def start_again(*, off):
        """Slurm would wait two minutes. A node refuses a job in the second that it revoked it in."""
        before = len(events(run_dir, "controller_replaced"))
        wait_for(lambda: bed.run("squeue", "-h", "-j", id, "-o", "%T").strip() == "PENDING")
        train_on(otptorch)
        bed.run("scontrol", "update", f"JobId={id}", "StartTime=now+2", f"ExcNodeList={off}")
        (takeover,) = wait_for(lambda: events(run_dir, "controller_replaced")[before:])
        assert takeover.host != off and takeover.lost_hosts == []
        return takeover

    bed.run("scancel", "--batch", "--signal=USR1", id)
    first = start_again(off=events(run_dir, "run_started")[0].host)
    bed.crash(first.host)
    second = start_again(off=first.host)
    assert (first.reason, second.reason) == ("had left its host", "was lost, together with its guardian")
    assert not events(run_dir, "incident") and not events(run_dir, "sync_failed")
    assert {event.attempt for event in events(run_dir, "step_committed")} == {1}

    # The adopted job is watched, and its replacement joins through a Lighthouse that has moved.
    bed.run("scancel", events(run_dir, "allocation_granted", replica=1)[0].job)
    wait_for(lambda: events(run_dir, "step_committed", replica=1, attempt=2))
    (otptorch.folder / "enough").touch()
    wait_for(lambda: "COMPLETED" in bed.run("squeue", "-h", "-t", "all", "-j", id, "-o", "%T"))
    assert events(run_dir, "run_finished", status="finished") and not queue(bed)
    assert {event.attempt for event in events(run_dir, "step_committed", replica=0)} == {1}
    probes.assert_synced_is_bit_equal(otptorch.folder, inner=True)
    bed.boot(first.host)


@pytest.mark.thorough
def test_the_tutorials_job_trains_on_three_allocations(bed, otptorch):
    save_tutorials_files(otptorch.folder)
    run = otptorch("run", "cluster.py", prefix=bed.prefix)
    assert "step 100: held-out loss" in run.wait()
    assert len({event.job for event in run.events("allocation_granted")}) == 3


def test_a_mesh_spans_two_nodes_and_answers_again_after_an_actor_is_killed(bed, otptorch):
    (script := otptorch.folder / "caller.py").write_text(CALLER)
    bed.run("env", "-C", otptorch.folder, sys.executable, script, run_dir := otptorch.folder / "run")
    (allocation,) = events(run_dir, "allocation_granted")
    (incident,) = events(run_dir, "incident")
    assert (incident.culprit.rank, incident.culprit.host) == (1, allocation.hosts[1])
    wait_for(lambda: not queue(bed))


def test_a_job_outlives_a_cancellation_a_preemption_and_a_crashed_node(bed, otptorch):
    job = loop_job(replicas=2, sync=LocalSGD(5), max_reallocations=1, on=Slurm(**WHOLE_NODE, spares=1))
    run = otptorch(job, prefix=bed.prefix)
    spare = run.wait_for("spare_ready")
    trains_on(run, 0, after=spare)
    trains_on(run, 1, after=spare)
    first = granted(run, 1)
    assert len({*granted(run, 0).hosts, *first.hosts, *spare.hosts}) == 3

    bed.run("scancel", first.job)
    second = replaced(run, first)
    assert second.hosts == spare.hosts and run.events("spare_taken")

    run.wait_for("spare_ready", after=second)
    urgent = bed.run(
        "sbatch",
        "--parsable",
        "-o/dev/null",
        "-p",
        "urgent",
        "-w",
        *second.hosts,
        "-c4",
        "--wrap",
        "sleep 600",
    )
    third = replaced(run, second)
    bed.run("scancel", urgent.strip())
    assert not run.events("incident")
    assert [event.counts for event in run.events("restart_decided")] == [False, False]

    crashed = granted(run, 0)
    bed.crash(*crashed.hosts)
    assert replaced(run, crashed).hosts != crashed.hosts
    (incident,) = run.events("incident")
    assert (incident.culprit.replica, [incident.culprit.host]) == (0, crashed.hosts)

    finish(run)
    assert granted(run, 1).job == third.job
    assert not queue(bed) and not list(run.run_dir.glob("claims/*"))
    assert max(probes.assert_synced_is_bit_equal(run.folder, inner=False).values()) == 2
    bed.boot(*crashed.hosts)


@pytest.mark.thorough
def test_one_job_goes_through_every_kind_of_loss_and_ends_bit_equal(bed, otptorch):
    loop = {"per_step": 6, "seed": 0, "pause": 0.05}
    saves = Checkpoints(otptorch.folder / "saves", every=100)
    job = loop_job(loop, replicas=3, sync=EXACT, checkpoints=saves, on=Slurm(**WHOLE_NODE))
    run = otptorch(job, "--detach", prefix=[*bed.prefix, *THEN_WAIT])
    trains_on(run, 2, after=run.wait_for("quorum_changed", participants=[0, 1, 2]))

    for kind, replica in [("kill", 0), ("segfault", 2)]:
        fault = run.inject(kind, replica=replica)
        trains_on(run, replica, after=run.wait_for("heal_finished", replica=replica, after=fault))
        train_on(run, 30)

    crashed = granted(run, 1)
    bed.crash(*crashed.hosts)
    replaced(run, crashed)
    bed.boot(*crashed.hosts)

    preempted = granted(run, 2)
    urgent = ["-p", "urgent", "-w", *preempted.hosts, "-c4", "--wrap", "sleep 600"]
    urgent_job = bed.run("sbatch", "--parsable", "-o/dev/null", *urgent).strip()
    replaced(run, preempted)
    bed.run("scancel", urgent_job)

    assert run.command("scale", 2).returncode == 0
    run.wait_for("allocation_released", replica=2, after=granted(run, 2))
    train_on(run, 30)

    pids = [run.pid(replica) for replica in range(2)]
    trains_on(run, 1, after=run.wait_for("controller_replaced", after=run.inject("controller")))
    train_on(run, 30)
    finish(run)
    assert [run.pid(replica) for replica in range(2)] == pids
    assert [event.culprit.replica for event in run.events("incident")] == [0, 2, 1]
    assert not run.events("checkpoint_restored") and not queue(bed)
    assert_equals_a_clean_run(run.folder, loop, ranks=1)


@pytest.mark.thorough
def test_scaling_asks_for_allocations_and_gives_them_back_and_nobody_restarts(bed, otptorch):
    run = otptorch(loop_job(replicas=1, on=Slurm(**WHOLE_NODE)), prefix=bed.prefix)
    last = run.wait_for("step_committed")
    for size in (2, 1):
        assert run.command("scale", size).returncode == 0
        last = run.wait_for("quorum_changed", participants=[*range(size)], after=last)
        last = trains_on(run, size - 1, after=last)
        wait_for(lambda size=size: len(queue(bed)) == size)
    finish(run)
    assert not run.events("incident") and not run.events("restart_decided")


@pytest.mark.usefixtures("no_leftovers")
def test_under_srun_hosts_divide_into_replicas_and_one_that_is_started_again_rejoins(bed, tmp_path):
    launch = (
        f"{OTPTORCH} launch --nnodes $SLURM_NNODES --rdzv_id $SLURM_JOB_ID --rdzv_backend c10d "
        f"--rdzv_endpoint n1:29500 --replicas 2 --run-dir run {ROOT}/tests/cli/scripts/replicated.py ddp"
    )
    srun = ["srun", "--job-name=wrap", "--nodelist=n1,n2", "--nodes=2", "--label"]
    run = Controller([*bed.prefix, *srun, "sh", "-c", f"{launch} || {launch}"], tmp_path)
    trains_on(run, 1, after=run.wait_for("quorum_changed", participants=[0, 1]))
    assert sorted(granted(run, replica).hosts for replica in (0, 1)) == [["n1"], ["n2"]]
    assert (bed.scratch / "home/.otptorch/secret").exists()

    (victim,) = run.events("allocation_granted", hosts=["n2"])
    survivor = run.pid(1 - victim.replica)
    there = [each for each in marked_processes() if each.environ().get("SLURMD_NODENAME") == "n2"]
    (launcher,) = [each for each in there if each.name() == "otptorch"]
    launcher.kill()
    assert replaced(run, victim).hosts == ["n2"]
    assert run.pid(1 - victim.replica) == survivor
    assert [event.culprit.host for event in run.events("incident")] == ["n2"]
    finish(run)  # srun's status is 0 only if that of each host is.
    assert "1: otptorch on n2: The job has ended." in run.console

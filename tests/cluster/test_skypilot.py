"""Against a real SkyPilot, on its Slurm back end. A launch takes most of a minute."""

import json
import os
import signal

import pytest

from otptorch.cli.run import load_spec
from otptorch.cluster import SkyPilot
from tests.cluster.test_skypilot_task import order
from tests.support import MARK, OTPTORCH, ROOT, is_gone, marked_processes, wait_for
from tests.testbed import Testbed
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = [pytest.mark.skypilot, pytest.mark.timeout(1500)]

AWKWARD = "a: 'b' \"$(touch c)\" `d` #\n- e"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Testbed("sky", tmp_path_factory.mktemp("sky"), 3) as bed:
        yield bed


@pytest.fixture
def bed(cluster, monkeypatch):
    monkeypatch.setattr("tests.support.PATIENCE", 400)
    wait_for(lambda: cluster.run("sinfo", "-hN", "-p", "main", "-o", "%T").split() == ["idle"] * 3)
    yield cluster
    assert left_behind(cluster) == []


@pytest.fixture
def full(bed):
    """Someone else has every node."""
    job = bed.run(
        "sbatch", "--parsable", "-N3", "--exclusive", "-o/dev/null", "-Jother", "--wrap", "sleep 999"
    )
    wait_for(lambda: "RUNNING" in bed.run("squeue", "-o", "%T"))
    yield
    bed.run("scancel", job.strip())


def on(task=None, **settings):
    task = {"envs": {MARK: os.environ[MARK], "AWKWARD": AWKWARD}} | (task or {})
    return SkyPilot(**{"infra": "slurm/test/main", "cpus": 4, "task": task} | settings)


def queue(bed):
    return [
        name for name in bed.run("squeue", "-h", "-t", "pending,running", "-o", "%j").split() if "otp" in name
    ]


def left_behind(bed):
    code = """
import sky
print(*[cluster.name for cluster in sky.get(sky.status())])
print(*[request.cluster_name for request in sky.api_status() if request.name == "sky.launch"])
"""
    return [*bed.run("python", "-c", code).split(), *queue(bed)]


def bridges():
    return [process for process in marked_processes() if "skypilot_bridge" in process.cmdline()[-1]]


def agent_on(node):
    agents = [p for p in marked_processes() if p.name() == "otp-agent"]
    (agent,) = [p for p in agents if p.environ().get("SLURMD_NODENAME") == node]
    return agent


def kill_with_its_machine(bed, run):
    (bridge,) = bridges()
    bridge.kill()
    bed.inside(run.process).kill()
    run.process.wait()


def replaced(run, old):
    new = run.wait_for("allocation_granted", replica=old.replica, after=old)
    heal = run.wait_for("heal_finished", replica=old.replica, after=new)
    run.wait_for("step_committed", replica=old.replica, after=heal)
    return new


def test_a_lost_cluster_and_a_preempted_one_are_replaced_while_the_rest_train(bed, otptorch):
    run = otptorch(
        loop_job(replicas=2, max_reallocations=1, on=on(setup='echo "$AWKWARD" >~/said')), prefix=bed.prefix
    )
    run.wait_for("step_committed", after=run.wait_for("quorum_changed", participants=[0, 1]))
    kept, victim = (run.wait_for("allocation_granted", replica=replica) for replica in (0, 1))
    assert kept.hosts != victim.hosts and len(queue(bed)) == 2

    (home,) = bed.scratch.glob(f"home/.sky_clusters/{victim.job}-*")
    assert (home / "said").read_text() == f"{AWKWARD}\n"
    agent = agent_on(*victim.hosts)
    assert agent.cmdline()[0] == SkyPilot.python and "PYTHONWARNINGS" not in agent.environ()
    credentials = home / ".otptorch/credentials"
    assert credentials.stat().st_mode & 0o777 == 0o600
    token = json.loads(credentials.read_text())["token"]
    assert bed.run("grep", "-rlFf-", bed.scratch, run.folder, input=token).split() == [str(credentials)]
    assert token not in bed.run("ps", "axeww") and token not in str(agent.environ())

    bed.crash(*victim.hosts)
    second = replaced(run, victim)
    assert second.hosts not in (kept.hosts, victim.hosts)
    assert [event.culprit.host for event in run.events("incident")] == victim.hosts
    bed.boot(*victim.hosts)

    # The budget is spent now. Neither the bridge's death nor a preemption may draw on it.
    (bridge,) = bridges()
    bridge.kill()
    bed.run("sbatch", "-p", "urgent", "-w", *second.hosts, "--exclusive", "-o/dev/null", "--wrap", "true")
    assert replaced(run, second).hosts == second.hosts  # The node that crashed is free, but a suspect.

    finish(run)
    assert run.events("allocation_granted", replica=0) == [kept]
    assert max(probes.assert_synced_is_bit_equal(run.folder, inner=True).values()) == 2


def test_a_cluster_takes_itself_down_when_the_controllers_machine_dies(bed, otptorch):
    run = otptorch(loop_job(replicas=1, hosts_per_replica=2, on=on(idle_minutes=1)), prefix=bed.prefix)
    run.wait_for("step_committed")
    assert len(set(run.wait_for("allocation_granted").hosts)) == 2
    kill_with_its_machine(bed, run)
    wait_for(lambda: not queue(bed), timeout=400)
    assert "stopped" in bed.run(OTPTORCH, "stop", run.run_dir)


def test_stop_reaps_the_launches_of_a_killed_controller(bed, full, otptorch):
    run = otptorch(loop_job(replicas=2, on=on()), prefix=bed.prefix)
    for replica in (0, 1):
        run.wait_for("allocation_waiting", replica=replica, where=lambda event: "pending: " in event.reason)
    kill_with_its_machine(bed, run)
    assert len(queue(bed)) == 2
    assert " 2 " in bed.run(OTPTORCH, "stop", run.run_dir)
    assert not list(run.run_dir.glob("claims/*"))


@pytest.mark.parametrize(("signum", "has_nodes"), [(signal.SIGKILL, False), (signal.SIGTERM, True)])
def test_a_launch_that_is_cut_short_leaves_nothing(bed, otptorch, signum, has_nodes):
    run = otptorch(loop_job(replicas=1, on=on()), prefix=bed.prefix)
    run_id = run.wait_for("child_started").run_id
    # SkyPilot makes the first just before it submits the job, and the job makes the second.
    sign = f"home/.sky_clusters/*{run_id}*/.local" if has_nodes else f"home/.sky_provision/*{run_id}*"
    wait_for(lambda: list(bed.scratch.glob(sign)), timeout=400)
    (bridge,) = bridges()
    bed.inside(run.process).send_signal(signum)
    wait_for(lambda: is_gone(bridge.pid), timeout=400)
    run.process.wait(300)
    assert not run.events("allocation_granted")


def test_a_cluster_that_is_lost_before_it_has_agents_is_noticed(bed, otptorch):
    run = otptorch(loop_job(replicas=1, max_reallocations=0, on=on(setup="sleep 999")), prefix=bed.prefix)
    run.wait_for("allocation_waiting", where=lambda event: "SETTING_UP" in event.reason)
    node = bed.run("squeue", "-h", "-t", "running", "-o", "%N").strip()
    bed.crash(node)
    console = run.wait(1)
    bed.boot(node)
    assert "is gone" in console


def test_no_capacity_is_a_wait(bed, full, otptorch):
    # SkyPilot looks every 2 s, and Slurm takes up to 1 s to grant a free node. So one look is too few.
    (otptorch.folder / ".sky.yaml").write_text("slurm: {provision_timeout: 5}")
    run = otptorch(loop_job({"steps": 5}, replicas=1, on=on()), prefix=bed.prefix)
    # SkyPilot's own status says "Failed to acquire" for a moment too, but without the cause.
    cause = "did not get nodes allocated within 5 s"
    shortage = run.wait_for("allocation_waiting", where=lambda event: cause in event.reason)
    assert "Failed to acquire" in shortage.reason and "File" not in shortage.reason
    bed.run("scancel", "--name=other")
    run.wait()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"infra": "slurm/test/nowhere"}, "Partition 'nowhere' not found"),
        ({"accelerators": "H100"}, "Catalog does not contain any instances"),
        ({"task": {"wrokdir": "."}}, "Invalid task YAML"),
        ({"task": {"config": {"slurm": {"sbatch_options": {"exclude": "zz"}}}}}, "Invalid node name"),
        ({"python": "/no/python"}, "/no/python: No such file"),
        ({"setup": "echo no such wheel; false"}, "no such wheel"),
    ],
    ids=["infra", "accelerator", "field", "sbatch", "python", "setup"],
)
def test_a_refusal_ends_the_job_in_skypilots_words(bed, otptorch, settings, words):
    run = otptorch(loop_job(replicas=1, on=on(**settings)), prefix=bed.prefix)
    assert words in run.wait(1)
    assert len(run.events("child_started", path="job/replica-0")) == 1


def test_skypilot_parses_the_ready_specs_task(bed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "supervisors")
    job = load_spec(f"{ROOT}/supervisors/llama3_8b_skypilot.py")
    task = job.on.fitted(hosts=1, procs=job.procs_per_host).task_for(order(job.on.python))
    code = """
import json, sky, sys
(resources,) = sky.Task.from_yaml_config(json.load(sys.stdin)).resources
print(resources.cloud, resources.accelerators, resources.autostop_config.down)
"""
    assert bed.run("python", "-c", code, input=json.dumps(task)) == "GCP {'H100': 8} True\n"


def test_scaling_launches_a_cluster_and_takes_it_down_and_nobody_restarts(bed, otptorch):
    run = otptorch(loop_job(replicas=1, on=on()), prefix=bed.prefix)
    last = run.wait_for("step_committed")
    for size in (2, 1):
        bed.run(OTPTORCH, "scale", run.run_dir, str(size))
        last = run.wait_for("quorum_changed", participants=[*range(size)], after=last)
        last = run.wait_for("step_committed", replica=size - 1, after=last)
        wait_for(lambda size=size: len(queue(bed)) == size)
    finish(run)
    assert not run.events("incident") and not run.events("restart_decided")

"""Against a real Kubernetes, with a kubelet and containerd on each of four nodes."""

import base64
import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle
import psutil
import pytest
import yaml

import otptorch as otp
from otptorch.cli.run import load_spec
from otptorch.cluster import Kubernetes
from otptorch.cluster.kubernetes_gangs import GROUP_APIS
from otptorch.journal.causes import LostHost, Preempted, Refused
from otptorch.training import Checkpoints, Script, TrainingJob
from tests.cluster.test_kubernetes_pod import order
from tests.support import MARK, OTPTORCH, ROOT, events, marked_processes, wait_for
from tests.testbed import Testbed
from tests.training import probes
from tests.training.loops import finish, loop_job
from tests.training.test_takeover import train_on

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]

IMAGE = "local.test/host:1"
# What an image would hold: a system, Python, and otptorch.
SOFTWARE = ["/usr", sys.base_prefix, sys.prefix, ROOT / "otptorch"]


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Testbed("k8s", tmp_path_factory.mktemp("k8s"), nodes=4) as bed:
        yield bed


class Namespace:
    def __init__(self, bed):
        self.bed = bed
        self.name = f"test-{secrets.token_hex(3)}"
        self.kubectl("create", "namespace", self.name)
        wait_for(lambda: self.get("serviceaccounts"))

    def kubectl(self, *words, input=None):
        return self.bed.run("kubectl", "--namespace", self.name, *words, input=input and json.dumps(input))

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output", "json"))["items"]

    def create(self, *items, dry_run="none"):
        listing = {"apiVersion": "v1", "kind": "List", "items": items}
        return self.kubectl("create", f"--dry-run={dry_run}", "--validate=strict", "-f", "-", input=listing)

    def evict(self, pod):
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.kubectl("create", "--raw", path, "-f", "-", input=eviction)

    def limit_pods(self, count):
        self.kubectl("create", "quota", "few", f"--hard=pods={count}")
        wait_for(lambda: self.get("quota")[0]["status"].get("used"))

    def assert_empty(self):
        assert [pod["metadata"]["name"] for pod in self.get("pods")] == []
        wait_for(lambda: not self.get("secrets"), timeout=30)

    def allocator(self, *mounts, alone=False, **settings):
        """With `alone`, a pod fills its node, as it would by taking all the GPUs."""
        spec = pod_spec(*mounts)
        if alone:
            spec["containers"][0]["ports"] = [{"containerPort": 9}]
        usual = {
            "image": IMAGE,
            "namespace": self.name,
            "python": sys.executable,
            "gpus": 0,
        }
        return Kubernetes(template={"spec": spec}, **usual | settings)


def pod_spec(*mounts):
    paths = {f"host-{number}": str(path) for number, path in enumerate(dict.fromkeys([*SOFTWARE, *mounts]))}
    container = {
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()],
        "env": [{"name": MARK, "value": os.environ[MARK]}],
    }
    return {
        "hostNetwork": True,
        "containers": [container],
        "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()],
        # The testbed would evict them within seconds. Real clusters leave a dead node's pods for minutes.
        "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
    }


@pytest.fixture
def space(bed, otptorch, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(bed.scratch / "home/.kube/config"))
    space = Namespace(bed)
    yield space
    print(space.kubectl("get", "pods", "--output", "wide"))
    space.kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")


def sleeper(name, on, **options):
    return otp.Supervisor(name, [otp.Command("sleep", ["sleep", "600"])], on=on, **options)


def sleepers(**allocators):
    return otp.Supervisor("root", [sleeper(name, on) for name, on in allocators.items()])


def script(path, line):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def processes_on(node):
    found = []
    for process in marked_processes():
        with suppress(psutil.Error):
            found += [process] if process.environ().get("OTPTORCH_HOST") == node else []
    return found


def stop(bed, run):
    return bed.run(OTPTORCH, "stop", run.run_dir)


def test_the_ready_spec_makes_pods_that_the_api_server_accepts(space):
    job = load_spec(f"{ROOT}/supervisors/llama3_8b_kubernetes.py:with_faults")
    on = job.on.fitted(hosts=job.hosts_per_replica, procs=job.procs_per_host)
    pods = [
        pod
        for n in range(job.replicas)
        for pod in on.manifests(order(f"job-{n}", exclude=["n1", "n2"]), ["n3"])
    ]
    assert space.create(*pods, dry_run="server").count("created (server dry run)") == 32


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"namespace": "nowhere"}, 'namespaces "nowhere" not found'), ({"hosts": 2}, "exceeded quota: few")],
    ids=["namespace", "quota"],
)
def test_a_refused_pod_ends_the_run_in_the_clusters_words(bed, space, otptorch, settings, words):
    space.limit_pods(1)
    run = otptorch(sleeper("root", space.allocator(**settings)), prefix=bed.prefix)
    assert words in run.wait(1)
    space.assert_empty()


def test_a_pod_that_cannot_start_is_a_refusal_in_the_clusters_words(bed, space, otptorch):
    cases = {
        "name": ({"image": "local.test/Not_An_Image"}, "InvalidImageName"),
        "pull": ({"image": "127.0.0.1:9/missing:1"}, 'image "127.0.0.1:9/missing:1"'),
        "python": ({"python": "/no/python"}, "/no/python: no such file or directory"),
    }
    holders = [sleeper(name, space.allocator(**case[0]), restart="temporary") for name, case in cases.items()]
    run = otptorch(otp.Supervisor("root", holders), prefix=bed.prefix)
    for name, (_, words) in cases.items():
        cause = run.wait_for("child_exited", path=f"root/{name}").cause
        assert isinstance(cause, Refused) and words in cause.message
    run.wait(1)
    space.assert_empty()


def test_a_node_that_fails_every_pod_is_passed_over(bed, space, otptorch, tmp_path):
    python = script(
        tmp_path / "python",
        f'[ $OTPTORCH_HOST != n1 ] || {{ echo broken; exit 1; }}\nexec {sys.executable} "$@"',
    )
    spec = pod_spec(python)
    n1 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 20, "preference": n1}]}
    spec["affinity"] = {"nodeAffinity": liking}
    on = replace(space.allocator(python=str(python)), template={"spec": spec})
    run = otptorch(sleepers(holder=on), prefix=bed.prefix)
    assert run.wait_for("allocation_granted").hosts != ["n1"]
    (failure,) = run.events("child_exited", path="root/holder")
    assert "on n1 ended: agent exited with 1: Error: broken" in failure.cause.message
    stop(bed, run)


@pytest.mark.parametrize("lacking", ["deletecollection", "watch"])
def test_no_pod_is_made_without_the_rights_to_follow_and_remove_it(bed, space, otptorch, tmp_path, lacking):
    verbs = ",".join({"create", "list", "watch", "deletecollection"} - {lacking})
    space.kubectl("create", "role", "maker", f"--verb={verbs}", "--resource=pods,secrets")
    space.kubectl("create", "rolebinding", "maker", "--role=maker", f"--serviceaccount={space.name}:default")
    config = kubeconfig(bed)
    config["users"][0]["user"]["token"] = space.kubectl("create", "token", "default").strip()
    run = otptorch(sleeper("root", space.allocator()), prefix=using(bed, config, tmp_path))
    assert f'cannot {lacking} resource "pods"' in run.wait(1)
    space.assert_empty()


def kubeconfig(bed):
    return yaml.safe_load((bed.scratch / "home/.kube/config").read_text())


def using(bed, config, folder):
    (folder / "kubeconfig").write_text(json.dumps(config))
    return [*bed.prefix, "env", f"KUBECONFIG={folder}/kubeconfig"]


@pytest.mark.thorough
def test_stop_reaps_the_running_and_queued_pods_of_a_killed_controller(bed, space, otptorch):
    unmountable = pod_spec()
    unmountable["volumes"].append({"name": "settings", "configMap": {"name": "absent"}})
    unmountable["containers"][0]["volumeMounts"].append({"name": "settings", "mountPath": "/settings"})
    spec = sleepers(
        running=space.allocator(),
        queued=space.allocator(gpus=8, gpu_resource="amd.com/gpu"),
        stuck=replace(space.allocator(), template={"spec": unmountable}),
    )
    run = otptorch(spec, prefix=bed.prefix)
    run.wait_for("allocation_granted", path="root/running")
    for path, words in {
        "queued": "4 Insufficient amd.com/gpu",
        "stuck": 'configmap "absent" not found',
    }.items():
        run.wait_for(
            "allocation_waiting", lambda event, words=words: words in event.reason, path=f"root/{path}"
        )
    token = json.loads(base64.b64decode(space.get("secrets")[0]["data"]["credentials"]))["token"]
    assert token not in json.dumps(space.get("pods")) + (run.run_dir / "events.jsonl").read_text()
    run.process.kill()
    wait_for(lambda: not marked_processes())  # The agent ends by itself.
    assert len(space.get("pods")) == 3
    assert re.search(r"\b3 jobs?\b", stop(bed, run))
    space.assert_empty()
    assert list((run.run_dir / "claims").iterdir()) == []


def test_code_reaches_two_pods_that_do_not_mount_it(bed, space, otptorch, tmp_path):
    (tmp_path / "neighbour.py").write_text("WEIGHT = 21")
    (tmp_path / "train.py").write_text(
        "import os, sys, torch, torch.distributed as dist, neighbour\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(neighbour.WEIGHT))\n"
        "shm = os.statvfs('/dev/shm')\n"
        "print('sum', int(total), sys.argv[1], 'roomy' * (shm.f_blocks * shm.f_frsize > 64 << 20))\n"
    )
    # The kubelet would expand this, in the agent's command.
    python = script(tmp_path / "$(OTPTORCH_HOST)" / "python", f'exec {sys.executable} "$@"')
    settings = {"image": IMAGE, "namespace": space.name, "gpus": 0, "python": python}
    settings["template"] = json.dumps({"spec": pod_spec(python.parent)})
    words = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    run = otptorch(
        *(
            "launch",
            "--on",
            "kubernetes",
            *words,
            "--nnodes",
            2,
            "--nproc-per-node",
            1,
            "train.py",
            "$(HOME)",
        ),
        prefix=bed.prefix,
    )
    assert run.wait().count("sum 42 $(HOME) roomy") == 2
    hosts = run.wait_for("allocation_granted").hosts
    assert len(set(hosts)) == 2 and set(hosts) < set(bed.nodes)
    assert {event.host for event in run.events("code_shipped") if str(tmp_path) in event.folders} == set(
        hosts
    )
    space.assert_empty()


def test_an_allocation_that_has_only_some_of_its_nodes_makes_way(bed, space, otptorch):
    # The first takes all four nodes, and can never have its fifth.
    sizes = {"large": 5, "small": 2}
    spec = sleepers(
        **{name: space.allocator(alone=True, hosts=size, placement_timeout=3) for name, size in sizes.items()}
    )
    run = otptorch(spec, prefix=bed.prefix)
    assert "an earlier allocation" in run.wait_for("allocation_waiting", path="root/small").reason
    assert len(set(run.wait_for("allocation_granted", path="root/small").hosts)) == 2
    assert not run.events("child_exited")
    stop(bed, run)
    run.wait()
    space.assert_empty()


@pytest.mark.thorough
def test_half_an_allocation_makes_way_for_half_of_somebody_elses(bed, space, otptorch):
    def their_pod(number):
        container = {"name": "idle", "image": "local.test/pause:1", "ports": [{"containerPort": 9}]}
        spec = {"hostNetwork": True, "containers": [container], "terminationGracePeriodSeconds": 0}
        metadata = {"name": f"theirs-{number}", "labels": {"theirs": "yes"}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def placed(selector):
        return sum("nodeName" in pod["spec"] for pod in space.get("pods", "--selector", selector))

    # Each of the two jobs needs three of the four nodes, and gets two.
    space.create(their_pod(0), their_pod(1))
    wait_for(lambda: placed("theirs") == 2)
    run = otptorch(
        sleepers(ours=space.allocator(alone=True, hosts=3, placement_timeout=3)), prefix=bed.prefix
    )
    wait_for(lambda: placed("otptorch/run") == 2)
    space.create(their_pod(2))
    wait_for(lambda: placed("theirs") == 3)
    run.wait_for("allocation_waiting", lambda event: "given them back" in event.reason)
    space.kubectl("delete", "pods", "--selector", "theirs")
    assert len(run.wait_for("allocation_granted").hosts) == 3
    assert not run.events("child_exited")
    stop(bed, run)
    run.wait()
    space.assert_empty()


def stand_in_pod_groups(api):
    """A gang scheduler's kind of object, with the fields that we use, but without the scheduler."""
    group, version = api.split("/")
    fields = {"minMember": {"type": "integer"}, "queue": {"type": "string"}}
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            ],
        },
    }


@pytest.mark.thorough
def test_a_gang_scheduler_gets_a_group_for_each_allocation(bed, space, otptorch):
    def sent_to(scheduler, **settings):
        annotations = {"scheduling.volcano.sh/queue-name": "team"}
        template = {
            "metadata": {"annotations": annotations},
            "spec": pod_spec() | {"schedulerName": scheduler},
        }
        return replace(space.allocator(hosts=2, **settings), template=template)

    volcano, plugin = sent_to("volcano"), sent_to("plugins", gang="coscheduling")
    assert "gang scheduler is installed" in otptorch(sleeper("root", volcano), prefix=bed.prefix).wait(1)

    space.create(*map(stand_in_pod_groups, GROUP_APIS.values()))
    space.kubectl("wait", "--for=condition=Established", "crd", "--all")
    kinds = "podgroups.scheduling.volcano.sh,podgroups.scheduling.x-k8s.io"
    # A job counts as started while it waits for hosts, so each of these asks for its own at once.
    sleep = Script("sleep", "600", kind="program")
    allocators = {"a": volcano, "b": volcano, "c": plugin}
    jobs = [
        TrainingJob(name, sleep, replicas=None, hosts_per_replica=2, on=on) for name, on in allocators.items()
    ]
    run = otptorch(otp.Supervisor("root", jobs), prefix=bed.prefix)
    wait_for(lambda: len(space.get("pods")) == 6)  # None is placed, and none waits for its turn.
    specs = {group["metadata"]["name"]: group["spec"] for group in space.get(kinds)}
    assert len(specs) == 3
    for pod in space.get("pods"):
        if pod["spec"]["schedulerName"] == "volcano":
            group = pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"]
            assert specs[group] == {"minMember": 2, "queue": "team"}
        else:
            assert specs[pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"]] == {"minMember": 2}
    run.process.kill()
    wait_for(lambda: not marked_processes())
    stop(bed, run)
    assert space.get(kinds) == []
    space.assert_empty()


def start_in_the_cluster(space, tmp_path, job, *, is_detached):
    """Applies the controller's manifest, with `tmp_path` as its volume."""
    (tmp_path / "job.pickle").write_bytes(cloudpickle.dumps(job))
    (tmp_path / "spec.py").write_text(
        "import dataclasses, pickle, otptorch.cluster\n"
        f"on = otptorch.cluster.Kubernetes(image={IMAGE!r}, python={sys.executable!r}, gpus=0,\n"
        f"    template={ {'spec': pod_spec(ROOT, tmp_path)} })\n"
        "job = dataclasses.replace(pickle.load(open('job.pickle', 'rb')), on=on)\n"
    )
    *rights, claim, controller = yaml.safe_load_all(
        (ROOT / "supervisors/kubernetes/controller.yaml").read_text()
    )
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": space.name}}
    volume["spec"] = {
        "accessModes": claim["spec"]["accessModes"],
        "capacity": claim["spec"]["resources"]["requests"],
        "hostPath": {"path": str(tmp_path)},
        "claimRef": {"namespace": space.name, "name": claim["metadata"]["name"]},
    }
    # Only what the testbed lacks is changed: the image, a pod network, and the API server's service address.
    spec, ours = controller["spec"]["template"]["spec"], pod_spec(ROOT, tmp_path)
    container, extra = spec["containers"][0], ours["containers"][0]
    spec |= {
        "hostNetwork": True,
        "tolerations": ours["tolerations"],
        "volumes": spec["volumes"] + ours["volumes"],
    }
    container |= {"image": IMAGE, "workingDir": str(tmp_path)}
    line = container["command"][2].replace("otptorch ", f"{OTPTORCH} ")
    container["command"][2] = line.replace("llama3_8b_kubernetes.py", "spec.py")
    if not is_detached:
        container["command"] = [OTPTORCH, "run", "/data/spec.py", "--run-dir", "/data/run"]
    container["volumeMounts"] += extra["volumeMounts"]
    env = {"KUBERNETES_SERVICE_HOST": "10.77.0.1", "KUBERNETES_SERVICE_PORT": "6443", "PYTHONPATH": str(ROOT)}
    container["env"] += extra["env"] + [{"name": name, "value": value} for name, value in env.items()]
    space.create(*rights, volume, claim, controller)


def test_a_restarted_pod_takes_the_run_over_and_no_trainer_restarts(bed, space, otptorch, tmp_path):
    start_in_the_cluster(space, tmp_path, loop_job(replicas=2), is_detached=True)
    run_dir = tmp_path / "run"
    wait_for(lambda: events(run_dir, "quorum_changed", participants=[0, 1]))
    wait_for(lambda: events(run_dir, "step_committed", replica=1))
    (first,) = space.get("pods", "--selector", "job-name=otptorch")
    node = first["spec"]["nodeName"]
    space.kubectl("cordon", node)
    try:
        space.kubectl("delete", "pod", first["metadata"]["name"])
        train_on(otptorch)
        (takeover,) = wait_for(lambda: events(run_dir, "controller_replaced"))
    finally:
        space.kubectl("uncordon", node)
    assert takeover.host != node and (takeover.processes, takeover.lost_hosts) == (4, [])
    assert not events(run_dir, "incident") and not events(run_dir, "sync_failed")

    # The adopted pod is watched, and its replacement joins through a Lighthouse that has moved.
    job = events(run_dir, "allocation_granted", replica=1)[0].job
    (pod,) = space.get("pods", "--selector", f"otptorch/job={job}")
    space.evict(pod["metadata"]["name"])
    wait_for(lambda: events(run_dir, "step_committed", replica=1, attempt=2))
    (tmp_path / "enough").touch()
    wait_for(lambda: space.get("jobs")[0]["status"].get("succeeded"))
    assert {event.attempt for event in events(run_dir, "step_committed", replica=0)} == {1}
    assert not events(run_dir, "incident") and not space.get("pods", "--selector", "otptorch/run")
    probes.assert_synced_is_bit_equal(tmp_path, inner=True)


@pytest.mark.thorough
def test_a_controller_that_is_not_detached_resumes_and_owns_its_pods(bed, space, otptorch, tmp_path):
    job = loop_job(replicas=1, checkpoints=Checkpoints(tmp_path / "saved", every=5))
    start_in_the_cluster(space, tmp_path, job, is_detached=False)

    def running_controller():
        (process,) = (each for each in marked_processes() if "/data/spec.py" in each.cmdline())
        return process

    run_dir = tmp_path / "run"
    wait_for(lambda: events(run_dir, "checkpoint_saved"))
    running_controller().kill()
    (restored,) = wait_for(lambda: events(run_dir, "checkpoint_restored"))
    assert restored.step >= 5 and restored.run_id != events(run_dir)[0].run_id
    assert [(event.count, event.error) for event in events(run_dir, "allocations_reaped")] == [(1, "")]
    wait_for(lambda: events(run_dir, "step_committed", run_id=restored.run_id))

    # Now nobody comes after it to reap. Its pods go when its own does.
    space.kubectl("delete", "job", "otptorch", "--cascade=orphan")
    running_controller().kill()
    (trainer,) = space.get("pods", "--selector", "otptorch/run")
    space.kubectl("delete", "pod", trainer["metadata"]["ownerReferences"][0]["name"])
    wait_for(lambda: not space.get("pods,secrets", "--selector", "otptorch/run"))


@contextmanager
def relaying(bed, port):
    argv = [*bed.prefix, sys.executable, Path(__file__).with_name("relay.py"), str(port), "head", "6443"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout.readline()
            yield
        finally:
            relay.kill()


# Last, since it leaves a node dead.
def test_training_survives_what_a_cluster_does_to_it(bed, space, otptorch, tmp_path):
    config = kubeconfig(bed)
    config["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:6444"
    space.limit_pods(2)  # So a replacement has to wait until the pod before it is gone.
    job = loop_job(replicas=2, on=space.allocator(ROOT, tmp_path, alone=True, lease=8))

    def grant():
        return run.events("allocation_granted", replica=1)[-1]

    def trains_after(event):
        for replica in (0, 1):
            run.wait_for("step_committed", replica=replica, after=event)

    def is_replaced(old):
        new = run.wait_for("allocation_granted", replica=1, after=old)
        trains_after(run.wait_for("heal_finished", replica=1, after=new))
        return new

    def ending(old):
        return run.wait_for("child_exited", path="job/replica-1", after=old)

    with relaying(bed, 6444):
        run = otptorch(job, prefix=using(bed, config, tmp_path))
        trains_after(run.wait_for("quorum_changed", participants=[0, 1]))
        first = grant()
        assert first.hosts != run.wait_for("allocation_granted", replica=0).hosts

        # A cut shorter than the lease.
        bed.cut(first.hosts[0])
        time.sleep(2)
        bed.mend(first.hosts[0])
        trains_after(run.events()[-1])
        assert not run.events("child_exited")

    # An eviction, while the controller cannot reach the API server.
    space.evict(f"{first.job}-0")
    trouble = run.wait_for("allocation_waiting", lambda event: "cannot be reached" in event.reason)
    run.wait_for("step_committed", replica=0, after=trouble)
    with relaying(bed, 6444):
        second = is_replaced(first)
        assert ending(first).cause == Preempted()
        assert not any(event.counts for event in run.events("restart_decided"))

        # A cut longer than the lease. The node ends its own processes, and is avoided afterwards.
        assert processes_on(second.hosts[0])
        bed.cut(second.hosts[0])
        third = is_replaced(second)
        wait_for(lambda: not processes_on(second.hosts[0]))
        bed.mend(second.hosts[0])
        assert isinstance(ending(second).cause, LostHost) and third.hosts != second.hosts

        space.kubectl("delete", "quota", "few")
        bed.crash(third.hosts[0])
        fourth = is_replaced(third)
        assert isinstance(ending(third).cause, LostHost) and fourth.hosts not in (second.hosts, third.hosts)
        finish(run)

    assert len(run.events("child_started", replica=0, rank=0)) == 1
    probes.assert_synced_is_bit_equal(tmp_path, inner=True)
    ends = probes.notes(tmp_path, "ended")
    last = [end for end in ends if end["step"] == run.wait_for("job_finished", status="finished").step]
    assert sorted(end["replica"] for end in last) == [0, 1] and last[0]["weights"] == last[1]["weights"]
    space.assert_empty()

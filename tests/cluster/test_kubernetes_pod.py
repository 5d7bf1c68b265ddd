"""The Kubernetes allocator's settings, the pods that they make, and how a pod's status is read."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from otptorch import SpecError
from otptorch.cli.run import load_spec
from otptorch.cluster import Kubernetes, Order
from otptorch.cluster.kubernetes_status import (
    Failing,
    PodEnded,
    Running,
    Starting,
    Unplaced,
    is_preempted,
    state_of,
)
from otptorch.cluster.kubernetes_turns import Turns
from otptorch.training import DiLoCo
from tests.support import ROOT

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    return tmp_path / "config"


def order(name="run-1", exclude=(), python="python3"):
    unused = dict.fromkeys(["shared", "waiting", "started", "preempted"])
    return Order(
        tag="run", name=name, exclude=frozenset(exclude), credentials=b"sesame", python=python, **unused
    )


def pod_of(wanted=None, **settings):
    return Kubernetes(image="train:1", **settings).manifests(wanted or order())[0]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"image": ""}, "an image that has otptorch"),
        ({"namespace": "../kube-system"}, "lower-case letters"),
        ({"context": "nowhere"}, "no context 'nowhere'"),
        ({"gpu_resource": "amd"}, "'amd.com/gpu'"),
        ({"memory": "512"}, "'512Gi'"),
        ({"memory": "512m"}, "'512Gi'"),
        ({"cpus": "8"}, "number of cores"),
        ({"placement_timeout": 0}, "number of seconds"),
        ({"gang": "yunikorn"}, "'kueue', 'volcano' or 'coscheduling'"),
        ({"template": "pod.yaml"}, "Use dicts and lists"),
        ({"template": {"nodeSelector": {}}}, r"\(nodeSelector\)"),
        ({"template": {"spec": {"volumes": {}}}}, "Use dicts and lists"),
        ({"template": {"spec": {"tolerations": "all"}}}, "Use dicts and lists"),
        ({"template": {"spec": {"containers": [{"resources": []}]}}}, "Use dicts and lists"),
        ({"template": {"spec": {"containers": [{}, {"name": "agent"}]}}}, "two agents"),
        ({"template": {"spec": {"containers": [{"command": ["sh"]}]}}}, "sets command"),
        ({"template": {"spec": {"restartPolicy": "Always"}}}, "sets restartPolicy"),
    ],
)
def test_is_refused(settings, cure):
    with pytest.raises(SpecError, match=cure):
        Kubernetes(**{"image": "train:1"} | settings)


def test_kr8s_is_needed_only_by_those_who_use_it():
    code = (
        "import sys; sys.modules['kr8s'] = sys.modules['yaml'] = None\n"
        "from otptorch.cluster import Kubernetes; Kubernetes(image='a')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[kubernetes]"' in result.stderr.splitlines()[-1]


def test_the_context_and_its_namespace_are_fixed_when_the_spec_is_made(kubeconfig):
    contexts = [{"name": name, "context": {"namespace": f"{name}-team"}} for name in ("east", "west")]
    kubeconfig.write_text(json.dumps({"current-context": "east", "contexts": contexts}))
    east = Kubernetes(image="a")
    assert Kubernetes(image="a", context="west").scope() == {"context": "west", "namespace": "west-team"}
    kubeconfig.write_text(json.dumps({"current-context": "west", "contexts": contexts}))
    assert replace(east, hosts=2).scope() == {"context": "east", "namespace": "east-team"}


def test_no_cluster_is_picked_for_a_user_who_has_chosen_none(kubeconfig):
    kubeconfig.write_text(json.dumps({"contexts": [{"name": "production", "context": {}}]}))
    with pytest.raises(SpecError, match="Set context= to one of 'production'"):
        Kubernetes(image="a")


def test_a_broken_kubeconfig_is_named_but_not_quoted(kubeconfig):
    kubeconfig.write_text("users: [{token: sesame")
    with pytest.raises(SpecError, match=str(kubeconfig)) as error:
        Kubernetes(image="a")
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({"procs": 8}, {"nvidia.com/gpu": 8}),
        ({"procs": 8, "gpus": 0}, {}),
        ({"procs": 8, "gpus": 2, "gpu_resource": "amd.com/gpu"}, {"amd.com/gpu": 2}),
        ({}, {}),
    ],
)
def test_gpus_are_asked_for_and_their_taint_is_tolerated(settings, limits):
    spec = pod_of(**settings)["spec"]
    assert spec["containers"][0]["resources"]["limits"] == limits
    assert [each["key"] for each in spec.get("tolerations", [])] == list(limits)


def test_a_template_is_merged_and_left_unchanged():
    agent = {
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "resources": {"limits": {"rdma/ib": 1}},
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm"}],
    }
    template = {
        "metadata": {"labels": {"team": "a", "otptorch/run": "other"}},
        "spec": {"terminationGracePeriodSeconds": 600, "containers": [{"name": "logs", "image": "b"}, agent]},
    }
    before = json.dumps(template)
    pod = pod_of(template=template, gpus=1, cpus=1.5, memory="2Gi")
    ours, sidecar = pod["spec"]["containers"]
    assert json.dumps(template) == before and sidecar == {"name": "logs", "image": "b"}
    assert pod["metadata"]["labels"] == {"team": "a", "otptorch/run": "run", "otptorch/job": "run-1"}
    assert pod["spec"]["terminationGracePeriodSeconds"] == 600
    assert [each["name"] for each in ours["env"]] == ["NCCL_DEBUG", "OTPTORCH_HOST"]
    assert ours["resources"]["limits"] == {"rdma/ib": 1, "nvidia.com/gpu": 1, "memory": "2Gi"}
    assert ours["resources"]["requests"]["cpu"] == "1.5"
    assert [each["name"] for each in ours["volumeMounts"] if each["mountPath"] == "/dev/shm"] == ["mine"]
    assert "sesame" not in json.dumps(pod)


def test_every_term_of_a_templates_affinity_avoids_the_excluded_nodes():
    terms = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    template = {"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}}
    pod = pod_of(order(exclude=["n2", "n1", "Not_A_Node"]), template=template)
    avoided = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in ("n1", "n2")]
    merged = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert merged == [term | {"matchFields": avoided} for term in terms]


@pytest.mark.parametrize(
    ("settings", "owners"),
    [
        ({"namespace": "team"}, ["boss"]),
        ({"namespace": "other"}, []),
        ({"namespace": "team", "context": "far"}, []),
    ],
)
def test_the_controllers_pod_owns_only_those_beside_it(monkeypatch, kubeconfig, settings, owners):
    if "context" in settings:
        kubeconfig.write_text(json.dumps({"contexts": [{"name": "far", "context": {}}]}))
    for key, value in {"NAME": "boss", "UID": "1234", "NAMESPACE": "team"}.items():
        monkeypatch.setenv(f"OTPTORCH_POD_{key}", value)
    assert [each["name"] for each in pod_of(**settings)["metadata"].get("ownerReferences", [])] == owners


def test_pods_that_are_sent_to_kueue_form_a_group():
    template = {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}}
    for pod in Kubernetes(image="a", hosts=3, template=template).manifests(order()):
        assert pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] == "run-1"
        assert pod["metadata"]["annotations"] == {
            "kueue.x-k8s.io/pod-group-total-count": "3",
            "kueue.x-k8s.io/retriable-in-group": "false",
        }
    assert "annotations" not in pod_of(template=template)["metadata"]


def test_patience_with_half_an_allocation_is_random_and_doubles_until_one_is_placed():
    turns = Turns()
    first = {turns.patience(100) for _ in range(20)}
    turns.gave_way(100)
    assert len(first) > 1 and 100 <= min(first) <= max(first) <= 150
    assert 200 <= turns.patience(100) <= 300 and turns.pause > 10
    turns.placed()
    assert turns.patience(100) <= 150 and turns.pause == 0


def seen(agent=None, *, node="n1", leaving=False, disruption=None, **status):
    if agent:
        status["containerStatuses"] = [{"name": "agent", "state": agent}]
    if disruption:
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True", "reason": disruption}]
    metadata = {"name": "p", "deletionTimestamp": "2026-01-01T00:00:00Z" if leaving else None}
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": status}


RUNNING, EXITED = {"running": {}}, {"terminated": {"exitCode": 0, "reason": "Completed"}}


@pytest.mark.parametrize(
    ("pod", "state", "preempted"),
    [
        (seen(node=None), Unplaced(""), False),
        (seen({"waiting": {"reason": "ContainerCreating"}}), Starting("ContainerCreating"), False),
        (seen({"waiting": {"reason": "ErrImagePull"}}), Failing("pod p on n1: ErrImagePull", False), False),
        (seen(RUNNING, leaving=True, disruption="PreemptionByScheduler"), Running(), True),
        (seen(RUNNING, leaving=True, disruption="DeletionByTaintManager"), Running(), False),
        (seen(leaving=True), PodEnded("pod p on n1 was deleted"), False),
        (seen(RUNNING) | {"gone": True}, PodEnded("pod p on n1 was deleted"), False),
        (
            seen(EXITED, phase="Succeeded", disruption="EvictionByEvictionAPI"),
            PodEnded("pod p on n1 ended: EvictionByEvictionAPI"),
            True,
        ),
        (  # A sidecar keeps the pod running.
            seen({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, phase="Running"),
            PodEnded("pod p on n1 ended: agent exited with 137: OOMKilled"),
            False,
        ),
        (seen(phase="Failed", reason="OutOfcpu"), PodEnded("pod p on n1 ended: OutOfcpu"), False),
    ],
)
def test_a_pods_status_is_read(pod, state, preempted):
    assert (state_of(pod), is_preempted(pod)) == (state, preempted)


def test_the_ready_spec_is_llama_3_8b_on_32_nodes_with_amd_gpus():
    plain, faulty = (
        load_spec(f"{ROOT}/supervisors/llama3_8b_kubernetes.py{name}") for name in ("", ":with_faults")
    )
    assert (plain.replicas, plain.hosts_per_replica, plain.sync, plain.faults) == (4, 8, DiLoCo(20), None)
    assert (faulty.faults.every, list(faulty.faults.kinds)) == (180, ["abort"])
    pod = plain.on.fitted(hosts=8, procs=plain.procs_per_host).manifests(order())[7]
    assert pod["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"] == 8

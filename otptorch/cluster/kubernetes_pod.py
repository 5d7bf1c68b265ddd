"""A host's pod as plain data: its manifest, and its Secret's."""

import base64
import copy
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from otptorch.tree.exits import SpecError

Json = dict[str, Any]

# By these labels we find the pods of a whole run, and those of one allocation.
RUN_LABEL = "otptorch/run"
JOB_LABEL = "otptorch/job"
CREDENTIALS_PATH = "/run/otptorch/credentials"
# The name of otptorch's container in a pod.
AGENT = "agent"
TERMINATION_SECONDS = 150  # A training job's drain may take 120.

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_NODE_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the pods of one allocation have in common, besides the template."""

    tag: str
    name: str
    image: str
    argv: Sequence[str]
    gpus: Mapping[str, int]
    cpus: float | None
    memory: str | None
    exclude: Collection[str]
    # Nodes to take only if there is no other.
    avoid: Collection[str]
    owners: list[Json]


# A template is checked by making a manifest of it for this job, which uses every feature that a job can.
_SAMPLE = Job(
    tag="a",
    name="a",
    image="a",
    argv=[],
    gpus={"a": 1},
    cpus=1,
    memory="1",
    exclude=["a"],
    avoid=["a"],
    owners=[],
)


def check_template(template: object) -> Json:
    """Raise SpecError if the user's template is unfit. Returns a copy with the agent's container first."""
    try:
        pod: Json = json.loads(json.dumps(template))
        unknown = pod.keys() - {"apiVersion", "kind", "metadata", "spec"}
        spec = pod.setdefault("spec", {})
        containers = spec.get("containers", [])
        ours = [each for each in containers if each.get("name", AGENT) == AGENT]
        spec["containers"] = [*(ours or [{}]), *(each for each in containers if each not in ours)]
        taken = [
            *(pod.get("metadata", {}).keys() & {"name", "generateName", "namespace"}),
            *(spec.keys() & {"restartPolicy"}),
            *(spec["containers"][0].keys() & {"command", "args"}),
        ]
        manifest(pod, _SAMPLE, 0)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise _not_a_pod(str(error)) from None
    if unknown:
        raise _not_a_pod(", ".join(sorted(unknown)))
    if len(ours) > 1:
        raise _not_a_pod("two agents")
    if taken:
        raise SpecError(
            f"Kubernetes: template sets {', '.join(sorted(taken))}, which otptorch must choose. Leave it out."
        )
    return pod


def _not_a_pod(why: str) -> SpecError:
    return SpecError(
        f"Kubernetes: template is not part of a pod ({why}). Use "
        "dicts and lists, as in {'spec': {'nodeSelector': {...}, 'containers': [{'env': [...]}]}}."
    )


def manifest(template: Json, job: Job, number: int) -> Json:
    """The manifest of one pod. The template overrides our defaults, and what an agent needs overrides it."""
    own = template["spec"]["containers"][0]
    defaults = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # Otherwise the agent would be process 1, which cannot be killed from inside its container.
        "shareProcessNamespace": not template["spec"].get("hostPID"),
        "terminationGracePeriodSeconds": TERMINATION_SECONDS,
    }
    volumes: list[Json] = [
        {"name": "otptorch-credentials", "secret": {"secretName": job.name, "defaultMode": 0o444}}
    ]
    mounts = [{"name": "otptorch-credentials", "mountPath": CREDENTIALS_PATH.rpartition("/")[0]}]
    # The default of 64 MiB is too small for NCCL. This one is bounded by the pod's memory.
    if not any(mount["mountPath"].rstrip("/") == "/dev/shm" for mount in own.get("volumeMounts", [])):
        volumes.append({"name": "otptorch-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "otptorch-shm", "mountPath": "/dev/shm"})
    limits: Json = dict(job.gpus)
    if job.memory:
        limits["memory"] = job.memory
    requests = dict(limits)
    if job.cpus:  # CPUs get no limit, which would throttle the ranks.
        requests["cpu"] = str(job.cpus)
    agent = {
        "name": AGENT,
        "image": job.image,
        "resources": {"limits": limits, "requests": requests},
        "command": [word.replace("$", "$$") for word in job.argv],  # The kubelet expands $(NAME).
        "env": [{"name": "OTPTORCH_HOST", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    apart = {"labelSelector": {"matchLabels": {JOB_LABEL: job.name}}, "topologyKey": "kubernetes.io/hostname"}
    required = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{job.name}-{number}",
            "labels": {RUN_LABEL: job.tag, JOB_LABEL: job.name},
            "ownerReferences": job.owners,
        },
        "spec": {
            "restartPolicy": "Never",
            "volumes": volumes,
            "tolerations": [{"key": kind, "operator": "Exists", "effect": "NoSchedule"} for kind in job.gpus],
            "affinity": {"podAntiAffinity": {_REQUIRED: [apart]}},
        },
    }
    pod: Json = _merge(_merge({"spec": defaults}, copy.deepcopy(template)), required)
    pod["spec"]["containers"][0] = _merge(pod["spec"]["containers"][0], agent)
    _keep_off(pod["spec"]["affinity"].setdefault("nodeAffinity", {}), job)
    return pod


def _keep_off(affinity: Json, job: Job) -> None:
    """Add to a node affinity that the job must avoid some nodes, and should avoid others."""
    excluded = _none_of(job.exclude)
    if excluded:
        rule = affinity.setdefault(_REQUIRED, {"nodeSelectorTerms": [{}]})
        for term in rule["nodeSelectorTerms"]:  # Any one term admits a node, so each needs all the names.
            term.setdefault("matchFields", []).extend(excluded)
    avoided = _none_of(job.avoid)
    if avoided:
        affinity.setdefault(_PREFERRED, []).append({"weight": 100, "preference": {"matchFields": avoided}})


def _none_of(nodes: Collection[str]) -> list[Json]:
    """Terms that match no node of these names. A name that no node could have would be refused, so is left
    out.
    """
    names = sorted(filter(_NODE_NAME.fullmatch, nodes))
    return [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in names]


def _merge(under: Any, over: Any) -> Any:
    """Mappings are merged key by key, lists are joined, and of two plain values `over` wins."""
    if isinstance(under, dict) and isinstance(over, dict):
        merged = dict(under)
        for key, value in over.items():
            merged[key] = _merge(under[key], value) if key in under else value
        return merged
    if isinstance(under, list) and isinstance(over, list):
        return under + over
    if isinstance(under, dict | list) or isinstance(over, dict | list):
        raise TypeError(f"{under!r} is of the wrong kind")
    return over


def owner(name: str, uid: str) -> list[Json]:
    """Owner references by which Kubernetes deletes an object together with that pod."""
    return [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}]


def our_labels(pod: Json) -> Json:
    """The labels that name a pod's run and job, for the objects that are to be found with it."""
    return {label: pod["metadata"]["labels"][label] for label in (RUN_LABEL, JOB_LABEL)}


def secret(pod: Json, credentials: bytes) -> Json:
    """The credentials of this pod's job. Kubernetes deletes them when the pod goes."""
    metadata = pod["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": metadata["labels"][JOB_LABEL],
            "labels": our_labels(pod),
            "ownerReferences": owner(metadata["name"], metadata["uid"]),
        },
        "immutable": True,
        "data": {CREDENTIALS_PATH.rpartition("/")[2]: base64.b64encode(credentials).decode()},
    }

"""What a pod's status means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otptorch.cluster.kubernetes_pod import AGENT, Json

# These two disruptions mean that the node is gone, which is a failure and no preemption. If the node is in
# fact alive, its agent gets SIGTERM and reports a preemption itself.
_NOT_PREEMPTIONS = ("DeletionByTaintManager", "DeletionByPodGC")
# Why a container waits: for the first of these it will wait for ever, and for the others it may.
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_DOUBTFUL = (
    *("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable"),
    *("CreateContainerConfigError", "CreateContainerError", "RunContainerError"),
)


@dataclass(frozen=True)
class Unplaced:
    """The pod has no node yet."""

    message: str


@dataclass(frozen=True)
class Starting:
    """The pod has a node, and its agent does not run yet."""

    message: str


@dataclass(frozen=True)
class Failing:
    """A container cannot be made. The kubelet tries again, which may help unless it is `hopeless`."""

    message: str
    hopeless: bool


@dataclass(frozen=True)
class Running:
    """The agent's container runs."""


@dataclass(frozen=True)
class PodEnded:
    """The agent has exited, or the pod is gone."""

    message: str


State = Unplaced | Starting | Failing | Running | PodEnded


def is_preempted(pod: Json) -> bool:
    """Whether the cluster is taking the pod away. Its phase does not tell: an evicted pod can succeed."""
    disruption = _disruption(pod)
    return bool(disruption) and disruption.get("reason") not in _NOT_PREEMPTIONS


def state_of(pod: Json) -> State:
    """Sum up a pod's phase, conditions and containers as one state, with a message for the user."""
    status = pod.get("status", {})
    node = pod["spec"].get("nodeName")
    where = f"pod {pod['metadata']['name']}"
    if node:
        where += f" on {node}"
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    agent: Json = next((each["state"] for each in containers if each["name"] == AGENT), {})
    if agent.get("terminated", {}).get("reason") == "StartError":
        return Failing(f"{where}: {_reason_and_message(agent['terminated'])}. Check python=", hopeless=True)
    # A node that has lost only the API server trains on, so while the agent runs, its lease decides.
    leaving = pod["metadata"].get("deletionTimestamp") and "running" not in agent
    if pod.get("gone") or leaving or "terminated" in agent or status.get("phase") in ("Succeeded", "Failed"):
        return PodEnded(f"{where} {_ending(pod, containers)}")
    if "running" in agent:
        return Running()
    if not node:
        return Unplaced(_reason_and_message(_condition(pod, "PodScheduled")))
    waits = [each["state"]["waiting"] for each in containers if "waiting" in each["state"]]
    for wait in waits:
        if wait.get("reason") in (*_HOPELESS, *_DOUBTFUL):
            return Failing(f"{where}: {_reason_and_message(wait)}", wait["reason"] in _HOPELESS)
    return Starting(_reason_and_message(waits[0]) if waits else "")


def _ending(pod: Json, containers: list[Json]) -> str:
    """How a pod has ended, in words that follow its name."""
    cause = _reason_and_message(_disruption(pod)) or _reason_and_message(pod.get("status", {}))
    if cause:
        return f"ended: {cause}"
    if pod.get("gone") or pod["metadata"].get("deletionTimestamp"):
        return "was deleted"
    for container in containers:
        end = container["state"].get("terminated")
        if end and (end["exitCode"] or container["name"] == AGENT):
            return f"ended: {container['name']} exited with {end['exitCode']}: {_reason_and_message(end)}"
    return "ended"


def _disruption(pod: Json) -> Json:
    """The condition by which Kubernetes says that it is ending the pod, or nothing."""
    condition = _condition(pod, "DisruptionTarget")
    return condition if condition.get("status") == "True" else {}


def _condition(pod: Json, kind: str) -> Json:
    return next((each for each in pod.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def _reason_and_message(status: Mapping[str, Any]) -> str:
    return ": ".join(status[key].strip() for key in ("reason", "message") if status.get(key))

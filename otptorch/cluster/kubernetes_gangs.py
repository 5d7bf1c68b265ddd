"""What each gang scheduler must be told, to start an allocation's pods all together or not at all."""

from typing import Literal, get_args

from otptorch.cluster.kubernetes_pod import JOB_LABEL, Json, our_labels
from otptorch.tree.exits import SpecError

Gang = Literal["kueue", "volcano", "coscheduling"]

# The schedulers that read a group's size from a PodGroup, and the API that each has for one.
GROUP_APIS = {"volcano": "scheduling.volcano.sh/v1beta1", "coscheduling": "scheduling.x-k8s.io/v1alpha1"}

_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def choose(gang: Gang | None, template: Json) -> Gang | None:
    """The user's choice, or else the scheduler that the template already sends its pods to."""
    if gang is not None and gang not in get_args(Gang):
        raise SpecError(f"Kubernetes: gang is {gang!r}. Use 'kueue', 'volcano' or 'coscheduling'.")
    if gang:
        return gang
    if _KUEUE_QUEUE in template.get("metadata", {}).get("labels", {}):
        return "kueue"
    if template["spec"].get("schedulerName") == "volcano":
        return "volcano"
    return None


def enrol(gang: Gang, pod: Json, size: int) -> None:
    """Mark a pod's manifest as one of its allocation's `size` pods."""
    labels = pod["metadata"]["labels"]
    annotations = pod["metadata"].setdefault("annotations", {})
    group = labels[JOB_LABEL]
    match gang:
        case "kueue":
            labels["kueue.x-k8s.io/pod-group-name"] = group
            annotations["kueue.x-k8s.io/pod-group-total-count"] = str(size)
            # Otherwise Kueue keeps the group's quota for replacement pods, which never come.
            annotations["kueue.x-k8s.io/retriable-in-group"] = "false"
        case "volcano":
            annotations["scheduling.k8s.io/group-name"] = group
            pod["spec"].setdefault("schedulerName", "volcano")
        case "coscheduling":
            labels["scheduling.x-k8s.io/pod-group"] = group


def pod_group(gang: Gang, pod: Json, size: int) -> Json:
    """The PodGroup of an enrolled pod, for a scheduler in GROUP_APIS."""
    metadata = pod["metadata"]
    spec: Json = {"minMember": size}
    if gang == "volcano":
        # Volcano reads these from the group, and not from its pods.
        if _VOLCANO_QUEUE in metadata["annotations"]:
            spec["queue"] = metadata["annotations"][_VOLCANO_QUEUE]
        if "priorityClassName" in pod["spec"]:
            spec["priorityClassName"] = pod["spec"]["priorityClassName"]
    return {
        "apiVersion": GROUP_APIS[gang],
        "kind": "PodGroup",
        "metadata": {
            "name": metadata["labels"][JOB_LABEL],
            "labels": our_labels(pod),
            "ownerReferences": metadata["ownerReferences"],
        },
        "spec": spec,
    }

"""Allocations on Kubernetes: a pod for each host."""

import importlib.util
import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import trio

from otptorch.cluster import kubernetes_gangs as gangs
from otptorch.cluster import kubernetes_pod as pods
from otptorch.cluster import kubernetes_status as status
from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.booking import Order
from otptorch.cluster.kubernetes_api import Client, Denied, PodWatch, locate
from otptorch.cluster.kubernetes_pod import JOB_LABEL, RUN_LABEL, Json
from otptorch.cluster.kubernetes_turns import Turns
from otptorch.cluster.remote import Cluster
from otptorch.tree.checks import check_seconds
from otptorch.tree.exits import SpecError
from otptorch.tree.node import Shared

_INSTALL = 'kr8s is not installed. In the checkout, run: pip install ".[kubernetes]"'
# For each setting that is text: its pattern, and what to advise if it does not match.
_FORMS = {
    "image": (r"\S+", "an image that has otptorch, as in image='registry.example/train:1'"),
    "namespace": (r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a name of lower-case letters, digits and '-'"),
    "gpu_resource": (r"[^/\s]+/[^/\s]+", "'nvidia.com/gpu' or 'amd.com/gpu'"),
    "memory": (r"\d+(\.\d+)?([KMGT]i|[kMGT])", "a size with a unit, such as '512Gi'"),
}
# How long a container may fail to be made. The kubelet's second try at an image comes after 10 s.
_PULL_SECONDS = 15
# A quota learns up to this late that a pod has gone.
_QUOTA_SECONDS = 3
# How often we ask for the events of a pod that is slow to start.
_EVENTS_SECONDS = 10
_CLEAN_UP_SECONDS = 60

_State = TypeVar("_State", bound=status.State)


@dataclass(frozen=True, kw_only=True)
class Kubernetes(Cluster):
    """Hosts from Kubernetes. Each is a pod, on a node that the allocation's other pods do not share.

    The settings of `Cluster` apply too.

    Args:
        image: An image with otptorch and your job's packages. Its entry point is not run.
        python: The interpreter in the image.
        namespace: The default is kubectl's when the spec is made, or in a pod that pod's own.
        context: The default is kubectl's. A kubeconfig without a current context needs this.
        gpus: The default is one for each process. The cluster is not asked whether it has any, so set 0 where
            it has none.
        gpu_resource: The resource to ask for, such as `"amd.com/gpu"`. A taint of that name is tolerated.
        cpus: Each pod's request for CPUs.
        memory: Each pod's request for memory, and its limit. With neither this nor `cpus`, a pod may use the
            whole node, but is the first to be evicted when memory runs short.
        template: Part of a pod's manifest, in which a container without a name is otptorch's.
        placement_timeout: An allocation that has had only some of its nodes for this many seconds gives them
            back, and asks again. Keep it above the time that an autoscaler needs for a node.
        gang: The cluster's gang scheduler, if `template` does not show it: `"kueue"`, `"volcano"` or
            `"coscheduling"`.

    Raises:
        SpecError: A setting cannot work, or the extra `kubernetes` is not installed.

    Example:
        ```python
        Kubernetes(image="registry.example/train:1", template={"spec": {"nodeSelector": {"pool": "h100"}}})
        ```
    """

    image: str
    namespace: str | None = None
    context: str | None = None
    gpu_resource: str = "nvidia.com/gpu"
    cpus: float | None = None
    memory: str | None = None
    template: Mapping[str, Any] = field(default_factory=dict, hash=False)
    placement_timeout: float = 300.0
    gang: gangs.Gang | None = None
    python: str = "python3"

    def __post_init__(self) -> None:
        super().__post_init__()
        if importlib.util.find_spec("kr8s") is None:
            raise SpecError(f"Kubernetes: {_INSTALL}")
        for name, (form, advice) in _FORMS.items():
            value = getattr(self, name)
            if value is None and name in ("namespace", "memory"):
                continue
            if not (isinstance(value, str) and re.fullmatch(form, value)):
                raise SpecError(f"Kubernetes: {name} is {value!r}. Use {advice}.")
        if self.cpus is not None and not (type(self.cpus) in (int, float) and 0 < self.cpus < math.inf):
            raise SpecError(f"Kubernetes: cpus is {self.cpus!r}. Use a number of cores, more than 0.")
        check_seconds("Kubernetes", "placement_timeout", self.placement_timeout)
        self.check_text("context")
        context, namespace = locate(self.context, self.namespace)
        object.__setattr__(self, "context", context)
        object.__setattr__(self, "namespace", namespace)
        object.__setattr__(self, "template", pods.check_template(self.template))
        gangs.choose(self.gang, dict(self.template))

    @property
    def _gang(self) -> gangs.Gang | None:
        """The gang scheduler that places an allocation's pods together. A single pod needs none."""
        if self.hosts == 1:
            return None
        return gangs.choose(self.gang, dict(self.template))

    async def gpus_asked(self, shared: Shared) -> int:
        return self._gpus_per_pod

    @property
    def _gpus_per_pod(self) -> int:
        return self.procs if self.gpus is None else self.gpus

    def manifests(self, order: Order, avoid: Collection[str] = ()) -> list[Json]:
        """The pods that `order` gets. They take a node in `avoid` only if there is no other."""
        gpus = self._gpus_per_pod
        job = pods.Job(
            tag=order.tag,
            name=order.name,
            image=self.image,
            argv=order.agent_argv(pods.CREDENTIALS_PATH),
            gpus={self.gpu_resource: gpus} if gpus else {},
            cpus=self.cpus,
            memory=self.memory,
            exclude=order.exclude,
            avoid=avoid,
            # The pods of a detached run must outlive the controller's, for the one that replaces it.
            owners=[] if order.is_detached else self._owners(),
        )
        manifests = [pods.manifest(dict(self.template), job, number) for number in range(self.hosts)]
        if self._gang:
            for manifest in manifests:
                gangs.enrol(self._gang, manifest, self.hosts)
        return manifests

    def _owners(self) -> list[Json]:
        """The controller's own pod as the owner of ours, so that they are deleted with it.

        That is only if it is in the same namespace: Kubernetes at once deletes a pod whose owner is not.
        """
        name, uid, namespace = (os.environ.get(f"OTPTORCH_POD_{key}") for key in ("NAME", "UID", "NAMESPACE"))
        is_beside = (self.context, self.namespace) == (None, namespace)
        if name and uid and is_beside:
            return pods.owner(name, uid)
        return []

    async def hold(self, order: Order) -> str:
        namespace = order.shared.service(_Namespaces).find(self.context, str(self.namespace), order.tag)
        await namespace.open()
        manifests = self.manifests(order, namespace.nodes_that_failed(self.quarantine))
        job = _Pods(namespace, order, manifests)
        group_api = gangs.GROUP_APIS.get(self._gang or "")
        if group_api:
            await namespace.client.check_groups(group_api, f"{JOB_LABEL}={order.name}")
        # A gang scheduler has its own queue, in which all of a run's allocations may wait at once.
        takes_turns = self.hosts > 1 and not self._gang
        with namespace.watch.expecting(job.names):
            try:
                async with namespace.turn(order) if takes_turns else nullcontext():
                    if self.hosts > 1:
                        await namespace.let_others_in(order)
                    if self._gang and group_api:  # First, since Volcano may refuse a pod without its group.
                        group = gangs.pod_group(self._gang, manifests[0], self.hosts)
                        await namespace.client.create("podgroups", group, order.waiting)
                    await job.submit()
                    ending = await job.wait_for_nodes(self.placement_timeout)
                return ending or await job.follow()
            finally:
                namespace.remove(order, group_api)

    async def resume(self, order: Order) -> str:
        namespace = order.shared.service(_Namespaces).find(self.context, str(self.namespace), order.tag)
        job = _Pods(namespace, order, self.manifests(order))
        try:
            # If the pods cannot be watched, they run on all the same, and their leases tell of their end.
            with namespace.watch.expecting(job.names), suppress(AllocationError):
                await trio.lowlevel.checkpoint()
                await namespace.open()
                for name in job.names:
                    namespace.watch.created(await namespace.client.call("GET", f"pods/{name}"))
                return await job.follow()
            return await super().resume(order)
        finally:
            namespace.remove(order, gangs.GROUP_APIS.get(self._gang or ""))

    def scope(self) -> dict[str, str]:
        scope = {"context": self.context or "", "namespace": str(self.namespace)}
        if self._gang in gangs.GROUP_APIS:
            scope["group_api"] = gangs.GROUP_APIS[self._gang]
        if "terminationGracePeriodSeconds" in self.template["spec"]:
            scope["grace"] = str(self.template["spec"]["terminationGracePeriodSeconds"])
        return scope

    @classmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int:
        if importlib.util.find_spec("kr8s") is None:
            raise AllocationError(_INSTALL)
        client = Client(scope["context"] or None, scope["namespace"])
        # The pods of a killed controller may still be saving. Each goes as soon as its agent has exited.
        grace = pods.TERMINATION_SECONDS
        if scope.get("grace", "").isdecimal():
            grace = int(scope["grace"])
        with trio.move_on_after(_CLEAN_UP_SECONDS + grace):
            return await client.remove(f"{RUN_LABEL}={tag}", scope.get("group_api"), extra_grace=grace)
        raise AllocationError(f"the API server gave no answer in {_CLEAN_UP_SECONDS + grace} s")


class _Namespace:
    """What a run's jobs in one namespace share: a client, a watch, their turns, and the nodes that failed."""

    def __init__(self, client: Client, tag: str, shared: Shared) -> None:
        self.client = client
        self._selector = f"{RUN_LABEL}={tag}"
        self.watch = PodWatch(client, self._selector)
        self._shared = shared
        self._is_open = False
        self.turns = Turns()
        # How many jobs are being deleted now.
        self._removals = 0
        self._last_removed_at = -math.inf
        self._failed_at: dict[str, float] = {}

    async def open(self) -> None:
        """Check our rights and start the watch, the first time. Raises AllocationError."""
        if not self._is_open:
            await self.client.check_rights(self._selector)
        if not self._is_open:  # Another job may have opened it while the rights were checked.
            self._is_open = True
            self._shared.supervise("pod watch", self.watch.run)

    def note_failure(self, pod: Json) -> None:
        """Remember the pod's node, so that later pods avoid it.

        A node that fails each pod before its agent joins never becomes a suspect. And since it always has
        room, Kubernetes would choose it again and again.
        """
        node = pod["spec"].get("nodeName")
        if node:
            self._failed_at[node] = trio.current_time()

    def nodes_that_failed(self, within: float) -> list[str]:
        return [node for node, when in self._failed_at.items() if trio.current_time() < when + within]

    def turn(self, order: Order) -> trio.Lock:
        """The lock that an allocation of several pods holds until all of them have nodes."""
        if self.turns.lock.locked():
            order.waiting("an earlier allocation of this run is being placed")
        return self.turns.lock

    async def let_others_in(self, order: Order) -> None:
        """After nodes were given back, wait until other runs' pods have had time to take them."""
        if not self.turns.pause:
            return
        order.waiting("an allocation had only some of its nodes, and has given them back for a moment")
        with trio.move_on_after(_CLEAN_UP_SECONDS):
            while self._removals:
                await trio.sleep(0.1)
        await trio.sleep(self.turns.pause)
        self.turns.pause = 0.0

    def seconds_settled(self, began: float) -> float:
        """For how long since `began` no pod that we gave back has still held a node or part of a quota."""
        if self._removals:
            return 0.0
        return trio.current_time() - max(began, self._last_removed_at)

    async def create_pod(self, manifest: Json, order: Order) -> Json:
        """The pod as the API server has it. A full quota is waited out while our own pods are going."""
        began = trio.current_time()
        while True:
            try:
                pod = await self.client.create("pods", manifest, order.waiting)
                return pod or await self.client.call("GET", f"pods/{manifest['metadata']['name']}")
            except Denied as error:
                # The pods that this one replaces count against a quota until they are gone.
                if "exceeded quota" not in str(error) or self.seconds_settled(began) > _QUOTA_SECONDS:
                    raise
                order.waiting(str(error))
            await trio.sleep(1)

    def remove(self, order: Order, group_api: str | None) -> None:
        """Delete the order's pods in the background.

        If `hold` waited for this, the booking would still be live, and the SIGTERM that each agent gets
        would pass for a preemption.
        """
        self._removals += 1
        self._shared.spawn(self._remove, f"{JOB_LABEL}={order.name}", group_api)

    async def _remove(self, selector: str, group_api: str | None) -> None:
        # What this cannot remove is reaped at the end of the run.
        with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(AllocationError):
            await self.client.remove(selector, group_api)
        self._removals -= 1
        self._last_removed_at = trio.current_time()


class _Namespaces:
    """A service of the tree, with one `_Namespace` for each that the run uses."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._namespaces: dict[object, _Namespace] = {}

    def find(self, context: str | None, namespace: str, tag: str) -> _Namespace:
        key = (context, namespace)
        if key not in self._namespaces:
            self._namespaces[key] = _Namespace(Client(context, namespace), tag, self._shared)
        return self._namespaces[key]


class _Pods:
    """The pods of one order."""

    def __init__(self, namespace: _Namespace, order: Order, manifests: list[Json]) -> None:
        self.names = [manifest["metadata"]["name"] for manifest in manifests]
        self._namespace = namespace
        self._order = order
        self._manifests = manifests
        self._has_started = False
        self._is_preempted = False
        # Since when some container has failed to be made, without a break.
        self._failing_since = math.inf
        # The last warning event of a pod that is slow to start, and when to ask for it again.
        self._warning = ""
        self._next_warning = trio.current_time() + _EVENTS_SECONDS

    async def submit(self) -> None:
        """Create the pods, and the Secret with their credentials."""
        for manifest in self._manifests:
            pod = await self._namespace.create_pod(manifest, self._order)
            self._namespace.watch.created(pod)
            if manifest is self._manifests[0]:
                # The Secret is made after the first pod, which owns it, so that it is never left behind.
                secret = pods.secret(pod, self._order.credentials)
                await self._namespace.client.create("secrets", secret, self._order.waiting)

    async def wait_for_nodes(self, timeout: float) -> str:
        """Wait until each pod has a node, and return "". Otherwise, return why the job has ended.

        It ends if a pod does, or if it has to give way to another allocation. See kubernetes_turns.py.
        """
        if len(self.names) == 1:
            return ""
        turns = self._namespace.turns
        patience = turns.patience(timeout)
        began = trio.current_time()
        gained_at = began
        lacking = len(self.names)
        while unplaced := self._pods_in_state(status.Unplaced):
            if len(unplaced) < lacking:
                lacking = len(unplaced)
                gained_at = trio.current_time()
            holds_nodes = lacking < len(self.names)
            is_stuck = holds_nodes and trio.current_time() > gained_at + patience
            is_in_the_way = turns.is_wanted and self._namespace.seconds_settled(began) > timeout
            if is_stuck or is_in_the_way:
                if holds_nodes:
                    turns.gave_way(timeout)
                self._order.preempted()  # A preempted booking is made again, and spends no restart budget.
                return "it made way for another allocation"
            ending = await self._check()
            if ending:
                return ending
        turns.placed()
        return ""

    async def follow(self) -> str:
        """Watch the pods until one ends, and return how it did."""
        while True:
            ending = await self._check()
            if ending:
                return ending

    def _pods_in_state(self, kind: type[_State]) -> list[tuple[Json, _State]]:
        current = [self._namespace.watch[name] for name in self.names]
        states = [(pod, status.state_of(pod)) for pod in current]
        return [(pod, state) for pod, state in states if isinstance(state, kind)]

    async def _check(self) -> str:
        """Report on the pods. Returns how one has ended, or else waits for a change and returns ""."""
        watch = self._namespace.watch
        changed = watch.changed
        if not self._is_preempted and any(status.is_preempted(watch[name]) for name in self.names):
            self._is_preempted = True
            self._order.preempted()
        for pod, state in self._pods_in_state(status.PodEnded):
            self._namespace.note_failure(pod)
            return state.message
        if not self._has_started:
            await self._report_start()
        with trio.move_on_after(math.inf if self._has_started else 1):
            await changed.wait()
        return ""

    async def _report_start(self) -> None:
        """Tell the order that its pods run, or why they do not yet. Raises if they never will."""
        now = trio.current_time()
        failing = self._pods_in_state(status.Failing)
        if failing:
            self._failing_since = min(self._failing_since, now)
        else:
            self._failing_since = math.inf
        for pod, state in failing:
            if state.hopeless or now > self._failing_since + _PULL_SECONDS:
                self._namespace.note_failure(pod)
                raise AllocationError(state.message)
        unplaced = self._pods_in_state(status.Unplaced)
        starting = self._pods_in_state(status.Starting)
        if failing:
            reason = failing[0][1].message
        elif unplaced:
            reason = unplaced[0][1].message
        elif starting:
            pod, first = starting[0]
            if now > self._next_warning:
                self._warning = await self._namespace.client.last_warning(pod)
                self._next_warning = now + _EVENTS_SECONDS
            reason = self._warning or first.message
        else:
            self._has_started = True
            self._order.started()
            return
        if reason:
            self._order.waiting(reason)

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
_FORMS = {
    "image": (r"\S+", "an image that has otptorch, as in image='registry.example/train:1'"),
    "namespace": (r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a name of lower-case letters, digits and '-'"),
    "gpu_resource": (r"[^/\s]+/[^/\s]+", "'nvidia.com/gpu' or 'amd.com/gpu'"),
    "memory": (r"\d+(\.\d+)?([KMGT]i|[kMGT])", "a size with a unit, such as '512Gi'"),
}
_PULL_SECONDS = 15  # The kubelet's second try at an image comes after 10 s.
_QUOTA_SECONDS = 3  # A quota learns a moment late that a pod has gone.
_EVENTS_SECONDS = 10
_SILENCE_SECONDS = 2
_CLEAN_UP_SECONDS = 60

_State = TypeVar("_State", bound=status.State)


@dataclass(frozen=True, kw_only=True)
class Kubernetes(Cluster):
    """Each host is a pod of `image`, on a node that the allocation's other pods do not share.

    `context` and `namespace` default to kubectl's, or in a pod to its own. `cpus` and `memory` are for each
    pod. `template` is part of a pod's manifest, in which a container without a name is the agent's.

    An allocation that has had only some of its nodes for `placement_timeout` gives them back, and asks again.
    `gang` names the cluster's gang scheduler, if the template does not show it.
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
        for name, (form, cure) in _FORMS.items():
            value = getattr(self, name)
            if value is None and name in ("namespace", "memory"):
                continue
            if not (isinstance(value, str) and re.fullmatch(form, value)):
                raise SpecError(f"Kubernetes: {name} is {value!r}. Use {cure}.")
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
        """A single pod needs no group."""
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
            owners=self._owners(),
        )
        manifests = [pods.manifest(dict(self.template), job, number) for number in range(self.hosts)]
        if self._gang:
            for manifest in manifests:
                gangs.enrol(self._gang, manifest, self.hosts)
        return manifests

    def _owners(self) -> list[Json]:
        """The controller's own pod. Kubernetes would at once collect a pod whose owner is elsewhere."""
        name, uid, namespace = (os.environ.get(f"OTPTORCH_POD_{key}") for key in ("NAME", "UID", "NAMESPACE"))
        is_beside = (self.context, self.namespace) == (None, namespace)
        return pods.owner(name, uid) if name and uid and is_beside else []

    async def hold(self, order: Order) -> str:
        place = order.shared.service(_Places).find(self.context, str(self.namespace), order.tag)
        await place.open()
        manifests = self.manifests(order, place.troubled(self.quarantine))
        job = _Pods(place, order, manifests)
        group_api = gangs.GROUP_APIS.get(self._gang or "")
        if group_api:
            await place.client.check_groups(group_api, f"{JOB_LABEL}={order.name}")
        # A gang scheduler has its own queue, in which all of a run's allocations may wait at once.
        takes_turns = self.hosts > 1 and not self._gang
        with place.watch.expecting(job.names):
            try:
                async with place.turn(order) if takes_turns else nullcontext():
                    if self.hosts > 1:
                        await place.let_others_in(order)
                    if self._gang and group_api:  # First, since Volcano may refuse a pod without its group.
                        group = gangs.pod_group(self._gang, manifests[0], self.hosts)
                        await place.client.create("podgroups", group, order.waiting)
                    await job.submit()
                    ending = await job.place(self.placement_timeout)
                return ending or await job.follow()
            finally:
                place.remove(order, group_api)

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
        raise AllocationError(f"the API server gave no answer in {_CLEAN_UP_SECONDS} s")


class _Place:
    """What a run's jobs in one namespace share."""

    def __init__(self, client: Client, tag: str, shared: Shared) -> None:
        self.client = client
        self._selector = f"{RUN_LABEL}={tag}"
        self.watch = PodWatch(client, self._selector)
        self._shared = shared
        self._is_open = False
        self.turns = Turns()
        self._leaving = 0
        self._last_left = -math.inf
        self._troubles: dict[str, float] = {}

    async def open(self) -> None:
        if not self._is_open:
            await self.client.check_rights(self._selector)
        if not self._is_open:
            self._is_open = True
            self._shared.supervise("pod watch", self.watch.run)

    def note_trouble(self, pod: Json) -> None:
        """A node that fails each pod before its agent joins is never a suspect, and always has room."""
        if node := pod["spec"].get("nodeName"):
            self._troubles[node] = trio.current_time()

    def troubled(self, within: float) -> list[str]:
        return [node for node, when in self._troubles.items() if trio.current_time() < when + within]

    def turn(self, order: Order) -> trio.Lock:
        if self.turns.lock.locked():
            order.waiting("an earlier allocation of this run is being placed")
        return self.turns.lock

    async def let_others_in(self, order: Order) -> None:
        """After nodes were given back, wait until other runs' pods have had time to take them."""
        if not self.turns.pause:
            return
        order.waiting("an allocation had only some of its nodes, and has given them back for a moment")
        with trio.move_on_after(_CLEAN_UP_SECONDS):
            while self._leaving:
                await trio.sleep(0.1)
        await trio.sleep(self.turns.pause)
        self.turns.pause = 0.0

    def calm_since(self, began: float) -> float:
        """Seconds since then, or since a pod that was given back last held on to its node and its quota."""
        return 0.0 if self._leaving else trio.current_time() - max(began, self._last_left)

    async def create_pod(self, manifest: Json, order: Order) -> Json:
        began = trio.current_time()
        while True:
            try:
                pod = await self.client.create("pods", manifest, order.waiting)
                return pod or await self.client.call("GET", f"pods/{manifest['metadata']['name']}")
            except Denied as error:
                # The pods that this one replaces count against a quota until they are gone.
                if "exceeded quota" not in str(error) or self.calm_since(began) > _QUOTA_SECONDS:
                    raise
                order.waiting(str(error))
            await trio.sleep(1)

    def remove(self, order: Order, group_api: str | None) -> None:
        """In the background. The job's end must be known first, or the SIGTERMs would pass for preemption."""
        self._leaving += 1
        self._shared.spawn(self._remove, f"{JOB_LABEL}={order.name}", group_api)

    async def _remove(self, selector: str, group_api: str | None) -> None:
        # What this cannot remove is reaped at the end of the run.
        with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(AllocationError):
            await self.client.remove(selector, group_api)
        self._leaving -= 1
        self._last_left = trio.current_time()


class _Places:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._places: dict[object, _Place] = {}

    def find(self, context: str | None, namespace: str, tag: str) -> _Place:
        if (key := (context, namespace)) not in self._places:
            self._places[key] = _Place(Client(context, namespace), tag, self._shared)
        return self._places[key]


class _Pods:
    """The pods of one order."""

    def __init__(self, place: _Place, order: Order, manifests: list[Json]) -> None:
        self.names = [manifest["metadata"]["name"] for manifest in manifests]
        self._place = place
        self._order = order
        self._manifests = manifests
        self._has_started = self._is_preempted = False
        self._made_at = trio.current_time()
        self._failing_since = math.inf
        self._warning, self._next_warning = "", trio.current_time() + _EVENTS_SECONDS

    async def submit(self) -> None:
        for manifest in self._manifests:
            pod = await self._place.create_pod(manifest, self._order)
            self._place.watch.created(pod)
            if manifest is self._manifests[0]:  # The Secret is born with an owner, so it is never left over.
                secret = pods.secret(pod, self._order.credentials)
                await self._place.client.create("secrets", secret, self._order.waiting)

    async def place(self, timeout: float) -> str:
        """Wait until each pod has a node. Returns why not, if that is not to be."""
        if len(self.names) == 1:
            return ""
        turns = self._place.turns
        patience = turns.patience(timeout)
        began = gained_at = trio.current_time()
        lacking = len(self.names)
        while unplaced := self._those(status.Unplaced):
            if len(unplaced) < lacking:
                lacking = len(unplaced)
                gained_at = trio.current_time()
            holds_nodes = lacking < len(self.names)
            is_stuck = holds_nodes and trio.current_time() > gained_at + patience
            is_in_the_way = turns.is_wanted and self._place.calm_since(began) > timeout
            if is_stuck or is_in_the_way:
                if holds_nodes:
                    turns.gave_way(timeout)
                self._order.preempted()  # So it is asked for again, at no cost.
                return "it made way for another allocation"
            if ending := await self._look():
                return ending
        turns.placed()
        return ""

    async def follow(self) -> str:
        """Returns how the first pod to end did so."""
        while not (ending := await self._look()):
            pass
        return ending

    def _those(self, kind: type[_State]) -> list[tuple[Json, _State]]:
        current = (self._place.watch[name] for name in self.names)
        return [(pod, state) for pod in current if isinstance(state := status.state_of(pod), kind)]

    async def _look(self) -> str:
        """Report on the pods. Unless one has ended, wait for something to change."""
        watch = self._place.watch
        changed = watch.changed
        if not self._is_preempted and any(status.is_preempted(watch[name]) for name in self.names):
            self._is_preempted = True
            self._order.preempted()
        for pod, state in self._those(status.PodEnded):
            self._place.note_trouble(pod)
            return state.words
        if not self._has_started:
            await self._report_start()
        with trio.move_on_after(math.inf if self._has_started else 1):
            await changed.wait()
        return ""

    async def _report_start(self) -> None:
        now = trio.current_time()
        failing = self._those(status.Failing)
        self._failing_since = min(self._failing_since, now) if failing else math.inf
        for pod, state in failing:
            if state.hopeless or now > self._failing_since + _PULL_SECONDS:
                self._place.note_trouble(pod)
                raise AllocationError(state.words)
        if failing:
            reason = failing[0][1].words
        elif unplaced := self._those(status.Unplaced):
            reason = unplaced[0][1].words
            # A gang scheduler may queue pods without a word, and siblings start only once we say we wait.
            if not reason and now > self._made_at + _SILENCE_SECONDS:
                reason = f"{unplaced[0][0]['spec'].get('schedulerName')} has not placed its pods yet"
        elif starting := self._those(status.Starting):
            if now > self._next_warning:
                self._warning = await self._place.client.last_warning(starting[0][0])
                self._next_warning = now + _EVENTS_SECONDS
            reason = self._warning or starting[0][1].words
        else:
            self._has_started, reason = True, ""
            self._order.started()
        if reason:
            self._order.waiting(reason)

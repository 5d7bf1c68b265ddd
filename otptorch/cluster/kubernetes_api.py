"""Talking to one namespace of a Kubernetes cluster, through kr8s."""

import json
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.kubernetes_pod import Json
from otptorch.tree.exits import SpecError

if TYPE_CHECKING:
    import httpx
    import kr8s.asyncio

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_SECONDS = 15
_WATCH_SECONDS = 60
# How long a server that has answered before may be away, as for an upgrade, before a request fails.
_OUTAGE_SECONDS = 300
# Pods that are given back have drained already, so they get little grace.
_GRACE_SECONDS = 2
# A pod that is still there after this many seconds is on a dead node, and is deleted by force.
_FORCE_AFTER = 10


class ApiUnreachable(AllocationError):
    """The server neither did nor refused what was asked, so it is worth asking again."""


class Denied(AllocationError):
    """The server refused. `reason` is its word for why, such as "AlreadyExists"."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


def locate(context: str | None, namespace: str | None) -> tuple[str | None, str]:
    """What kubectl would use now. The context is None in a pod without a kubeconfig.

    kr8s ignores a pod's own namespace, and follows a change of the current context in the middle of a run.
    """
    import yaml

    namespaces: dict[str, str | None] = {}
    for name in filter(None, os.environ.get("KUBECONFIG", "~/.kube/config").split(":")):
        try:
            config = yaml.safe_load(Path(name).expanduser().read_bytes()) or {}
            context = context or config.get("current-context") or None
            for entry in config.get("contexts") or []:
                namespaces.setdefault(entry["name"], entry["context"].get("namespace"))
        except FileNotFoundError:
            pass
        except (OSError, yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
            # Not the error's text, which may quote a token.
            raise SpecError(
                f"Kubernetes: cannot read the kubeconfig {name} ({type(error).__name__}). "
                "Check it with `kubectl config view`."
            ) from None
    known = ", ".join(map(repr, namespaces)) or "none"
    if context is None and namespaces:  # kr8s would take the first, which may be any cluster.
        raise SpecError(
            f"Kubernetes: your kubeconfig has no current context. Set context= to one of {known}."
        )
    if context is not None and context not in namespaces:
        raise SpecError(
            f"Kubernetes: there is no context {context!r}. Those in your kubeconfig are: {known}."
        )
    if context is None and _OWN_NAMESPACE.exists():
        return None, namespace or _OWN_NAMESPACE.read_text().strip()
    return context, namespace or namespaces.get(context or "") or "default"


class Client:
    """The calls that otptorch makes of the API server. They are retried while the server is away."""

    def __init__(self, context: str | None, namespace: str) -> None:
        self._context = context
        self._namespace = namespace
        self._api: kr8s.asyncio.Api | None = None
        # At a refusal kr8s logs in again, which breaks every other request that is under way.
        self._one_at_a_time = trio.Lock()

    async def _connect(self) -> "kr8s.asyncio.Api":
        import kr8s.asyncio

        if self._api is None:
            try:
                self._api = await kr8s.asyncio.api(context=self._context, namespace=self._namespace)
            except (ValueError, LookupError) as error:
                raise Denied(f"{error}. Check that `kubectl get pods` works here.", "Config") from None
        return self._api

    @asynccontextmanager
    async def _open(self, method: str, url: str, **options: Any) -> AsyncIterator["httpx.Response"]:
        """Make one request. Whatever goes wrong comes out as Denied or ApiUnreachable."""
        import kr8s

        try:
            api = await self._connect()
            async with api.call_api(method, namespace=self._namespace, url=url, **options) as response:
                yield response
        except kr8s.ServerError as error:
            raise _translate(error) from None
        except AllocationError:
            raise
        except Exception as error:  # kr8s lets through whatever httpx, TLS or a login plugin raises.
            raise ApiUnreachable(f"the API server cannot be reached: {error!r}") from None

    async def _call_once(self, method: str, url: str, **options: Any) -> Json:
        async with self._one_at_a_time:
            # A creation that was abandoned half-way could take effect after the clean-up.
            with trio.move_on_after(_REQUEST_SECONDS, shield=method == "POST"):
                async with self._open(method, url, **options) as response:
                    return dict(response.json())
        raise ApiUnreachable(f"the API server gave no answer in {_REQUEST_SECONDS} s")

    async def call(
        self, method: str, url: str, waiting: Callable[[str], None] = lambda reason: None, **options: Any
    ) -> Json:
        """Make a request, and return the answer's body. Raises Denied or ApiUnreachable.

        It is tried again while the server is away, and `waiting` is told why each time.
        """
        deadline = trio.current_time() + _OUTAGE_SECONDS
        while True:
            try:
                return await self._call_once(method, url, **options)
            except ApiUnreachable as error:
                if self._api is None or trio.current_time() > deadline:
                    raise
                waiting(str(error))
            await trio.sleep(1)

    async def create(self, url: str, manifest: Json, waiting: Callable[[str], None]) -> Json | None:
        """Returns the new object, or None if it exists already.

        Our names are unique, so that means that an earlier try succeeded and its answer was lost.
        """
        options = {"json": manifest, "params": {"fieldValidation": "Strict"}}
        try:
            return await self.call("POST", url, waiting, version=manifest["apiVersion"], **options)
        except Denied as error:
            if error.reason != "AlreadyExists":
                raise
            return None

    async def delete_pods(self, selector: str, **options: object) -> list[Json]:
        answer = await self.call("DELETE", "pods", params={"labelSelector": selector}, json=options)
        return answer.get("items") or []

    async def _delete_groups(self, api: str, selector: str, **options: object) -> None:
        await self.call("DELETE", "podgroups", version=api, params={"labelSelector": selector}, json=options)

    async def remove(self, selector: str, group_api: str | None, *, extra_grace: int = 0) -> int:
        """Remove pods, and any PodGroups of theirs. Returns the number of pods, once they are gone."""
        pods = await self.delete_pods(selector, gracePeriodSeconds=_GRACE_SECONDS + extra_grace)
        count = len(pods)
        deadline = trio.current_time() + _FORCE_AFTER + extra_grace
        while pods and trio.current_time() < deadline:
            await trio.sleep(0.3)
            pods = (await self.call("GET", "pods", params={"labelSelector": selector}))["items"]
        if pods:
            await self.delete_pods(selector, gracePeriodSeconds=0)
        if group_api:
            with suppress(Denied):  # Then `check_groups` has let none be made.
                await self._delete_groups(group_api, selector)
        return count

    async def check_rights(self, selector: str) -> None:
        """Raise Denied unless we may delete, list and watch pods. A pod made without that would be left."""
        await self.delete_pods(selector, dryRun=["All"])
        params = {"labelSelector": selector}
        await self.call("GET", "pods", params=params)
        async with self._one_at_a_time:
            with trio.move_on_after(_REQUEST_SECONDS), suppress(ApiUnreachable):
                async with self._open("GET", "pods", params=params | {"watch": "true"}, stream=True):
                    pass

    async def check_groups(self, api: str, selector: str) -> None:
        """Raise Denied unless we may delete this API's PodGroups. One made without that would be left."""
        try:
            await self._delete_groups(api, selector, dryRun=["All"])
        except Denied as error:
            raise Denied(
                f"cannot use the PodGroups of {api}: {str(error).strip()}. Check that this gang scheduler "
                "is installed, and that you may create and deletecollection its podgroups",
                error.reason,
            ) from None

    async def last_warning(self, pod: Json) -> str:
        """The pod's newest warning event. Only events tell why its volumes or network cannot be set up."""
        selector = f"type=Warning,involvedObject.uid={pod['metadata']['uid']}"
        with suppress(AllocationError):
            events = (await self._call_once("GET", "events", params={"fieldSelector": selector}))["items"]
            events = [event for event in events if event.get("reason") != "FailedScheduling"]
            if events:
                last = max(events, key=lambda event: event.get("lastTimestamp") or "")
                return f"{last.get('reason')}: {last.get('message')}"
        return ""

    async def watch_pods(self, selector: str, version: str, handle: Callable[[str, Json], None]) -> None:
        """Pass on each change since `version`, until the server ends the watch or falls silent."""
        params = {"labelSelector": selector, "resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS}
        with trio.move_on_after(_WATCH_SECONDS + _REQUEST_SECONDS):
            async with (
                self._open("GET", "pods", params=params | {"watch": "true"}, stream=True) as response,
                aclosing(response.aiter_lines()) as lines,  # type: ignore[type-var]
            ):
                async for line in lines:
                    change = json.loads(line)
                    if change["type"] != "ERROR":  # The stream ends after one.
                        handle(change["type"], change["object"])


def _translate(error: "kr8s.ServerError") -> AllocationError:
    """Sort the server's error into those that are worth another try, and refusals."""
    status: Json = {}
    code = 500
    if error.response:
        code = error.response.status_code
        with suppress(ValueError, TypeError):
            status = dict(error.response.json())
    message = status.get("message") or str(error)
    reason = status.get("reason", "")
    # A conflict comes of two pods being charged to one quota at once, so a second try will do.
    if code >= 500 or code == 429 or reason == "Conflict":
        return ApiUnreachable(message)
    return Denied(message, reason)


class PodWatch:
    """The last known state of a run's pods in one namespace, from one watch."""

    def __init__(self, client: Client, selector: str) -> None:
        self.changed = trio.Event()
        self._client = client
        self._selector = selector
        self._pods: dict[str, Json | None] = {}

    @contextmanager
    def expecting(self, names: list[str]) -> Iterator[None]:
        """Keep the state of the pods with these names, for the length of the block."""
        self._pods |= dict.fromkeys(names)
        try:
            yield
        finally:
            for name in names:
                del self._pods[name]

    def __getitem__(self, name: str) -> Json:
        """A pod that `created` was told of. Once it is deleted, it has the key `gone`."""
        pod = self._pods[name]
        assert pod is not None
        return pod

    def created(self, pod: Json) -> None:
        """Note a pod as the API server has returned it, unless the watch has told of it already."""
        name = pod["metadata"]["name"]
        self._pods[name] = self._pods[name] or pod

    async def run(self) -> None:
        """Watch until cancelled, and begin again whenever the watch ends."""
        while True:
            with suppress(AllocationError):  # Agents have leases, so an outage only delays the reasons.
                await self._client.watch_pods(self._selector, await self._list(), self._update)
            await trio.sleep(1)

    async def _list(self) -> str:
        """Catch up on all that changed while there was no watch. Returns the version to watch from."""
        missing = {name: pod for name, pod in self._pods.items() if pod}
        listing = await self._client.call("GET", "pods", params={"labelSelector": self._selector})
        for pod in listing["items"]:
            missing.pop(pod["metadata"]["name"], None)
            self._update("MODIFIED", pod)
        for pod in missing.values():
            self._update("DELETED", pod)
        return str(listing["metadata"]["resourceVersion"])

    def _update(self, kind: str, pod: Json) -> None:
        name = pod["metadata"]["name"]
        if name in self._pods:
            if kind == "DELETED":
                pod = pod | {"gone": True}
            self._pods[name] = pod
            self.changed.set()
            self.changed = trio.Event()

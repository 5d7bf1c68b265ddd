"""The spec of a mesh."""

import inspect
import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Unpack, get_args

from otptorch.actors.actor import Actor, endpoints_of
from otptorch.actors.caller.route import Route
from otptorch.actors.control.attempts import ActorGroup, LiveMesh, run_one_for_one, supervisor_of
from otptorch.actors.control.directory import Directory
from otptorch.actors.handle import RESERVED, MeshHandle
from otptorch.actors.serving.serve import serve
from otptorch.actors.shape import Region
from otptorch.runtime.group import Store
from otptorch.runtime.process import ProcessChild
from otptorch.runtime.program import Program, check_env, check_preload, pack
from otptorch.tree.checks import check_choice, check_count
from otptorch.tree.child import ChildOptions
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context, Handle, Node

Strategy = Literal["one_for_one", "one_for_all"]
Device = Literal["cpu", "cuda"]
Transport = Literal["unix", "tcp"]

# The most actors in one mesh.
_SIZE_LIMIT = 1 << 16


@dataclass(frozen=True, eq=False, init=False)
class Mesh(ProcessChild):
    """A grid of actors, each in a process of its own. It also takes the options of every `Child`.

    Args:
        cls: A subclass of `Actor`.
        *args: The arguments of its constructor.
        shape: The name and size of each dimension.
        kwargs: Keyword arguments for the constructor.
        strategy: With `"one_for_one"`, an actor that dies is replaced alone. With `"one_for_all"`, the mesh
            fails as one child. The default is the first, unless the mesh is distributed, is temporary, has
            one actor, or is under a supervisor whose own strategy is not `"one_for_one"`.
        distributed: `"cpu"` (Gloo) or `"cuda"` (NCCL, one GPU for each actor) gives the actors a process
            group and a `DeviceMesh`.
        mailbox: How many messages an actor accepts ahead of the one that it is handling.
        message_limit: The most bytes in one message's arguments, or in one result.
        transport: `"unix"` uses a Unix socket within a host, and TCP between hosts. `"tcp"` uses TCP for
            both.
        preload: Modules for the warm parent to import, which makes restarts fast.
        env: Environment variables for the actors.

    Raises:
        SpecError: A setting cannot work, or the class does not take these arguments.

    Example:
        ```python
        otp.Mesh("counters", Counter, 0, shape={"hosts": 2, "gpus": 4})
        ```
    """

    region: Region
    endpoints: Mapping[str, inspect.Signature]
    program: Program
    strategy: Strategy | None
    distributed: Device | None
    mailbox: int
    message_limit: int
    transport: Transport

    def __init__(
        self,
        name: str,
        cls: type[Actor],
        *args: Any,
        shape: Mapping[str, int],
        kwargs: Mapping[str, Any] | None = None,
        strategy: Strategy | None = None,
        distributed: Device | None = None,
        mailbox: int = 64,
        message_limit: int = 2 << 30,
        transport: Transport = "unix",
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **options: Unpack[ChildOptions],
    ) -> None:
        _check_options(f"Mesh {name!r}", options)
        ProcessChild.__init__(self, name, **options)
        label = self.label
        if kwargs is None:
            kwargs = {}
        endpoints = _check_class(label, cls, args, kwargs)
        check_count(label, "mailbox", mailbox, least=1)
        check_count(label, "message_limit", message_limit, least=1024)
        check_choice(label, "transport", transport, get_args(Transport))
        if strategy is not None:
            check_choice(label, "strategy", strategy, get_args(Strategy))
        preload = check_preload(label, preload)
        if distributed is not None:
            check_choice(label, "distributed", distributed, get_args(Device))
            if strategy == "one_for_one":
                raise SpecError(
                    f"{label}: a process group cannot take in a new rank, so a distributed mesh's actors "
                    "restart together. Leave out strategy='one_for_one'."
                )
            preload = tuple(dict.fromkeys(["torch", "torch.distributed.tensor", *preload]))
        constructor = pack(label, partial(cls, *args, **kwargs))
        self._set(
            region=Region.whole(_check_shape(label, shape)),
            endpoints=endpoints,
            program=Program(constructor, preload=preload, env=check_env(label, env)),
            strategy=strategy,
            distributed=distributed,
            mailbox=mailbox,
            message_limit=message_limit,
            transport=transport,
        )

    def make_handle(self, node: Node) -> Handle:
        directory = node.shared.service(Directory)
        listing = directory.add(node)
        route = Route(
            listing.id,
            node.path,
            directory.contact,
            self.endpoints,
            self.mailbox,
            self.message_limit,
            self.transport == "tcp",
            self.distributed,
            self.start_timeout,
        )
        return MeshHandle(node, listing, route, self.region)

    async def run(self, context: Context) -> Exit:
        handle = context.node.handle
        assert isinstance(handle, MeshHandle) and self.program.function is not None
        function = pickle.dumps(partial(serve, handle._route, self.region, self.program.function))
        live = LiveMesh(replace(self.program, function=function), len(handle), handle._listing)
        if self._restarts_singly(context):
            return await run_one_for_one(context, live)
        store = None
        if self.distributed:
            store = Store()
        return await ActorGroup(context, live, store=store).run()

    def _restarts_singly(self, context: Context) -> bool:
        """Whether an actor that dies is replaced alone."""
        if self.strategy:
            return self.strategy == "one_for_one"
        if self.distributed or self.restart == "temporary" or len(self.region.ranks) == 1:
            return False
        parent = supervisor_of(context)
        return parent is None or parent.spec.strategy == "one_for_one"


def _check_options(owner: str, options: Mapping[str, object]) -> None:
    """Refuse a misspelt option, or a keyword that was meant for the actor's constructor."""
    keywords = inspect.signature(Mesh).parameters.values()
    known = [keyword.name for keyword in keywords if keyword.kind == keyword.KEYWORD_ONLY]
    known += ChildOptions.__annotations__
    for option in options:
        try:
            check_choice(owner, "option", option, known)
        except SpecError as error:
            raise SpecError(f"{error} Keywords for the actor go in kwargs={{...}}.") from None


def _check_class(
    owner: str, cls: type[Actor], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, inspect.Signature]:
    """Returns the class's endpoints, if it is an Actor that can be made from these arguments."""
    if not isinstance(cls, type) or not issubclass(cls, Actor):
        raise SpecError(
            f"{owner}: {cls!r} is not a subclass of otp.Actor. Pass the class and then its arguments, "
            "as in Mesh(name, Counter, 0, shape={'gpus': 8})."
        )
    try:
        inspect.signature(cls).bind(*args, **kwargs)
    except TypeError as error:
        raise SpecError(
            f"{owner}: {cls.__name__}{inspect.signature(cls)} cannot be made from these arguments ({error}). "
            "They go after the class, and keywords in kwargs={...}."
        ) from None
    endpoints = endpoints_of(owner, cls)
    for name in endpoints:
        if name in RESERVED or name.startswith("_"):
            raise SpecError(
                f"{owner}: an endpoint cannot be named {name!r}. Handles use {', '.join(sorted(RESERVED))} "
                "and names that begin with '_' themselves. Rename it."
            )
    return endpoints


def _check_shape(owner: str, shape: Mapping[str, int]) -> Mapping[str, int]:
    named = isinstance(shape, Mapping) and all(isinstance(key, str) and key.isidentifier() for key in shape)
    if not named or not shape:
        raise SpecError(
            f"{owner}: shape is {shape!r}. Name each dimension, as in shape={{'hosts': 2, 'gpus': 8}}."
        )
    for dimension, size in shape.items():
        check_count(owner, f"the size of {dimension}", size, least=1)
    total = math.prod(shape.values())
    if total > _SIZE_LIMIT:
        raise SpecError(f"{owner}: its shape means {total:,} processes. Use at most {_SIZE_LIMIT:,}.")
    return shape

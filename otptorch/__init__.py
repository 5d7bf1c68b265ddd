"""Erlang/OTP's supervision trees, for PyTorch. Importing this does not import torch."""

from otptorch.actors.actor import Actor, endpoint
from otptorch.actors.background import BackgroundTree
from otptorch.actors.buffer import BufferLost, RdmaBuffer
from otptorch.actors.errors import ActorDied, ActorError
from otptorch.actors.handle import Actors, MeshHandle
from otptorch.actors.mesh import Mesh
from otptorch.actors.shape import Values
from otptorch.actors.sharded import Sharded, shard
from otptorch.controller.alerts import OnEvent
from otptorch.controller.session import RunDir, open_tree, run
from otptorch.runtime.process import Command, Process, ProcessHandle
from otptorch.tree.backoff import Backoff
from otptorch.tree.child import Child
from otptorch.tree.exits import ChildError, Exit, GaveUp, Shutdown, SpecError, StartFailed
from otptorch.tree.node import Handle
from otptorch.tree.root import Tree
from otptorch.tree.supervisor import Supervisor, SupervisorHandle
from otptorch.tree.worker import Worker

__all__ = [
    "Actor",
    "ActorDied",
    "ActorError",
    "Actors",
    "BackgroundTree",
    "Backoff",
    "BufferLost",
    "ChildError",
    "Command",
    "Exit",
    "GaveUp",
    "Handle",
    "Mesh",
    "MeshHandle",
    "Process",
    "ProcessHandle",
    "RdmaBuffer",
    "Sharded",
    "Shutdown",
    "SpecError",
    "StartFailed",
    "Supervisor",
    "SupervisorHandle",
    "Tree",
    "Values",
    "Worker",
    "endpoint",
    "open_tree",
    "run",
    "shard",
    "start_tree",
]


def start_tree(
    spec: Child, *, run_dir: RunDir | None = None, console: bool = False, on_event: OnEvent | None = None
) -> BackgroundTree:
    """`open_tree` for blocking code: run the tree on another thread, and return once it has started."""
    return BackgroundTree(open_tree(spec, run_dir=run_dir, console=console, on_event=on_event))

"""Erlang/OTP's supervision trees, for PyTorch. Importing this does not import torch."""

from otptorch.actors.actor import Actor, endpoint
from otptorch.actors.background import BackgroundTree
from otptorch.actors.buffer import BufferLost, RdmaBuffer
from otptorch.actors.calls import Endpoint
from otptorch.actors.errors import ActorDied, ActorError, Deadlock
from otptorch.actors.handle import Actors, MeshHandle
from otptorch.actors.mesh import Mesh
from otptorch.actors.shape import Values
from otptorch.actors.sharded import Sharded, shard
from otptorch.controller.session import open_tree, run, start_tree
from otptorch.runtime.process import Command, Process, ProcessHandle
from otptorch.runtime.records import structlog_processor
from otptorch.tree.backoff import Backoff
from otptorch.tree.child import Child
from otptorch.tree.exits import ChildError, Exit, GaveUp, Shutdown, SpecError, StartFailed
from otptorch.tree.node import Handle
from otptorch.tree.policy import Decision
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
    "Child",
    "ChildError",
    "Command",
    "Deadlock",
    "Decision",
    "Endpoint",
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
    "structlog_processor",
]

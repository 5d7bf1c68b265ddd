"""Erlang/OTP's supervision trees, for PyTorch. Importing this does not import torch."""

from otptorch.controller.session import open_tree, run
from otptorch.runtime.process import Command, Process, ProcessHandle
from otptorch.tree.backoff import Backoff
from otptorch.tree.exits import ChildError, Exit, GaveUp, Shutdown, SpecError, StartFailed
from otptorch.tree.node import Handle
from otptorch.tree.root import Tree
from otptorch.tree.supervisor import Supervisor, SupervisorHandle
from otptorch.tree.worker import Worker

__all__ = [
    "Backoff",
    "ChildError",
    "Command",
    "Exit",
    "GaveUp",
    "Handle",
    "Process",
    "ProcessHandle",
    "Shutdown",
    "SpecError",
    "StartFailed",
    "Supervisor",
    "SupervisorHandle",
    "Tree",
    "Worker",
    "open_tree",
    "run",
]

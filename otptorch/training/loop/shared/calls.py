"""The trainer's side of a call from outside: `replica.serve`, and running its endpoints between steps."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from otptorch.actors.actor import endpoints_of
from otptorch.actors.transport.exceptions import pack_exception
from otptorch.training.protocol import messages
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.roster_client import RosterClient
from otptorch.training.rank.vitals import vitals


def pack_result(what: str, value: object, limit: int) -> bytes:
    """Pickle a value for another process, which may have no GPU. Raises ValueError beyond `limit` bytes."""
    packed: bytes = cloudpickle.dumps(tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), value))
    if len(packed) > limit:
        raise ValueError(
            f"{what} is {len(packed) / 2**20:.0f} MiB, and the controller passes on {limit >> 20} at most. "
            "Write it to a file, and return the path."
        )
    return packed


class Endpoints:
    """The endpoints of the object that this replica serves, if it serves one."""

    def __init__(self, replica: int, ranks: Ranks, roster: RosterClient) -> None:
        self._roster = roster
        self._replica = replica
        self._ranks = ranks
        self._server: object = None
        self._names: list[str] = []

    def serve(self, server: Any) -> None:
        self._server = server
        self._names = list(endpoints_of("serve()", type(server)))
        if not self._names:
            raise TypeError("serve() takes an object that has methods marked with @otp.endpoint.")

    def call(self, calls: Sequence[messages.TrainerCall], step: int, answerer: int) -> None:
        """Make these calls, and report each. An exception goes to its caller, and training goes on."""
        for call in calls:
            made = messages.CallMade(call.number, step, answerer)
            try:
                with vitals.slow(None):
                    result = self._ranks.together(
                        partial(self._call, call, answers=self._replica == answerer)
                    )
                made = replace(made, result=result)
            except Exception as error:
                made = replace(made, error=pack_exception(error, key=b"").data)
            self._roster.send(made)

    def _call(self, call: messages.TrainerCall, *, answers: bool) -> bytes | None:
        """Run one endpoint on this rank. Gives the packed result only on the rank that is to send it."""
        if call.endpoint not in self._names:
            raise AttributeError(
                f"The trainer has no endpoint {call.endpoint!r}. It has: {', '.join(self._names) or 'none'}. "
                "Mark a method with @otp.endpoint, and give its object to replica.serve()."
            )
        args, kwargs = pickle.loads(call.arguments)
        value = getattr(self._server, call.endpoint)(*args, **kwargs)
        if answers and call.wants_result and self._ranks.is_leader:
            return pack_result("The result", value, messages.CALL_BYTES)
        return None

"""TorchFT's Manager, tied to the supervision tree. An unchanged script trains through it.

It differs from TorchFT's in that its quorums are ratified by the roster, its waits end when a quorum is
dissolved, and a step that has not used its quorum yet goes on in the next. A large state is received straight
into the live tensors, so the state is one of these:

- *new*: the script's own initial one, which a heal may overwrite in place, since nothing is lost.
- *invalid*: partly a donor's, after a heal in place has failed, or known to be out of date.
- whole: it has committed a step, or has been healed.

Invariants:

1. A replica's ranks all take a heal, or none does.
2. An invalid replica neither trains nor donates, until it has been healed.
"""

import inspect
import os
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.manager import QUORUM_RETRIES_ENV, QUORUM_TIMEOUT_SEC_ENV, REPLICA_ID_KEY, TIMEOUT_SEC_ENV

from otptorch.journal.causes import raised
from otptorch.runtime.blame import is_secondhand
from otptorch.runtime.link import current_link
from otptorch.training.compat import torchft_abort, torchft_bind, torchft_nccl
from otptorch.training.protocol import messages
from otptorch.training.rank import sabotage
from otptorch.training.rank.chatter import send_torchft_log_aside
from otptorch.training.rank.devices import wait_for_gpu
from otptorch.training.rank.quorum import Quorum
from otptorch.training.rank.servers import job_servers
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.ratifying import RatifyingClient
from otptorch.training.script.transport import Transport
from otptorch.training.settings import RankSettings
from otptorch.training.state.heal.destination import Destination
from otptorch.training.state.tensors import named_tensors

_Upstream: Any = torchft.Manager
# TorchFT spreads its retries evenly over the quorum timeout, at this pace or slower.
_LIGHTHOUSE_RETRY_SECONDS = 0.1
# Below this, a second copy is no burden, and the joiner does better to compute while it arrives.
_IN_PLACE_FROM = 8 << 20


class PeerError(RuntimeError):
    """A step cannot be committed, for a reason that lies with another rank."""


def _is_done(work: Any, gpu: int | None) -> bool:
    """Whether a collective has ended. The pulse's thread asks, and must make no context on the first GPU."""
    with suppress(RuntimeError), torch.accelerator.device_index(gpu):
        return bool(work.is_completed())
    return True


class Manager(_Upstream):  # type: ignore[misc]
    """It takes the arguments of `torchft.Manager`, and overrides its timeouts and its HTTP transport."""

    # These are set before the script runs, since it makes its Manager itself.
    settings: ClassVar[RankSettings]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.link = current_link()
        timeouts = self.settings.timeouts
        call = inspect.signature(_Upstream).bind(*args, **kwargs).arguments
        group = call["pg"]
        address = self.link.identity.address
        for name in (TIMEOUT_SEC_ENV, QUORUM_TIMEOUT_SEC_ENV, QUORUM_RETRIES_ENV):  # They would outrank ours.
            os.environ.pop(name, None)
        # The tree aborts what a failure has blocked, so a short timeout could only hurt the healthy.
        collective = timedelta(seconds=timeouts.for_collective)
        if isinstance(group, torchft.process_group.ProcessGroupWrapper):
            group.set_timeout(collective)
        transport = call.get("checkpoint_transport")
        if transport is None or isinstance(transport, torchft.checkpointing.HTTPTransport):
            if transport:
                transport.shutdown()
            transport = Transport(address, self.settings.secret, timeouts.heal, lambda: self.quorum)
            transport.destination = lambda: self._destination if self._is_whole_heal else None
        # A script's own transport may write into live tensors at any heal, and we cannot see where.
        makes_new_tensors = type(transport) is PGTransport and not transport._state_dict
        self._overwrites = not (isinstance(transport, Transport) or makes_new_tensors)
        call.update(
            checkpoint_transport=transport,
            timeout=collective,
            quorum_timeout=timedelta(seconds=timeouts.for_quorum),
            quorum_retries=int(timeouts.for_quorum / _LIGHTHOUSE_RETRY_SECONDS),
            # The tree vouches for us from the moment we join until it knows us dead.
            heartbeat_interval=timedelta(days=365),
        )
        send_torchft_log_aside()
        torchft_nccl.apply()
        self._tunnels = job_servers.new_tunnels()
        with torchft_bind.manager_behind_gate(self._tunnels, job_servers.store):
            super().__init__(**call)
        joining = messages.Joining(self._store.get(REPLICA_ID_KEY).decode(), self._min_replica_size)
        self._client: RatifyingClient = RatifyingClient(self._client, self.link, joining, self._tunnels)
        torchft_abort.make_abortable(group, lambda: self.quorum)
        # Whether anything in this step depends on who is in its quorum. See `_renew_dissolved_quorum`.
        self._is_quorum_used = True
        self._sees_all_uses = torchft_abort.watch_use(group, self._note_use_of_quorum)
        self._allows_heal = True
        self._aborts_next = False
        sabotage.ACTIONS["abort"] = lambda: setattr(self, "_aborts_next", True)
        self.has_committed = False
        # TorchFT's DiLoCo and LocalSGD change this: see compat/torchft_rounds.py.
        self.steps_per_round = 1
        # Set while the state is partly a donor's. Until it is whole, `start_quorum` does not return.
        self.is_invalid = False
        # Only a replica with no training of its own to lose receives in place.
        self.is_new = True
        # Our own tensors, while a heal may be writing into them.
        self._destination: Destination | None = None
        # When we began to ask for a quorum, unless we have committed or healed since.
        self._asked_at: float | None = None
        # These two are TorchFT's own, and are declared for the type checker.
        self._step: int
        self._pending_state_dict: Any

    @property
    def quorum(self) -> Quorum:
        return self._client.quorum

    @property
    def result(self) -> Any:
        """TorchFT's QuorumResult of the current step."""
        return self._client.result

    @property
    def step_of_heal(self) -> int:
        """The optimizer step of the state that this quorum's joiners copy."""
        return int(self.result.max_step) * self.steps_per_round

    @property
    def may_heal_first(self) -> bool:
        """Whether the first quorum is likely to bring a state. If not, state_dict is not called."""
        return bool(self._init_sync) or self.link.identity.attempt > 1

    def invalidate(self) -> None:
        """Disown our state. At step 0 we are behind any peer that has trained, and so are healed."""
        self.is_invalid = True
        self.load_state_dict({"step": 0, "batches_committed": 0})

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: object = None
    ) -> None:
        """As TorchFT's, but where a heal could change live tensors, it returns only once that is over."""
        self._asked_at = self._asked_at or time.monotonic()
        self._is_quorum_used = False
        self._allows_heal = allow_heal
        with vitals.waiting():
            if self._quorum_future:
                self._quorum_future.result()
            # A step that was abandoned may have left a heal unloaded. TorchFT would keep only the donor's
            # step number from it.
            self._complete_heal()
            while True:
                self._destination = self._own_tensors() if allow_heal and self.is_new else None
                may_be_overwritten = self._destination is not None or (allow_heal and self._overwrites)
                is_held = may_be_overwritten or self.is_invalid
                # We do not pass `shrink_only` on. It could keep an admitted replica out, and stall the rest.
                super().start_quorum(allow_heal or self.is_invalid)
                if is_held:
                    self.wait_quorum()
                    self._complete_heal()
                if not (is_held and self.is_invalid):
                    return

    def _complete_heal(self) -> None:
        """Load what an asynchronous quorum leaves for the commit. We still sit that step out."""
        if not self._pending_state_dict:
            return
        # A forward pass may have come first. Its gradients are dropped, so its backward pass need not object.
        ours = tuple(each for _, each in named_tensors(self._own_state()) if not each.is_inference())
        with torch.autograd._unsafe_preserve_version_counter(ours):
            self._apply_pending_state_dict()

    def _manager_state_dict(self) -> Any:
        """Export a donor's state. TorchFT calls this on a stream of its own, which nothing waits for."""
        wait_for_gpu()  # The last optimizer step must have ended before a state_dict copies its result.
        state = super()._manager_state_dict()
        wait_for_gpu()  # Those copies must have ended before a transport reads them.
        return state

    def _own_state(self) -> dict[str, Any]:
        """The script's state as it would give it to a joiner, or nothing if it cannot yet."""
        with suppress(Exception):  # It may need a first step. The heal then goes into new tensors.
            return {key: export() for key, export in self._user_state_dicts.items()}
        return {}

    def _own_tensors(self) -> Destination | None:
        """Our live tensors as the place to receive a heal, if one is likely and the state is large."""
        # Exporting can change a state: some optimizers take a step to create theirs.
        may_heal = self.may_heal_first and self.settings.replicas != 1
        if not (may_heal and isinstance(self._checkpoint_transport, Transport)):
            return None
        destination = Destination({"user": self._own_state()})
        wait_for_gpu()  # A kernel that is still queued would overwrite what has arrived.
        # A replica's ranks must all act alike, whatever the size of each one's share.
        return destination if destination.bytes >= _IN_PLACE_FROM or self._group_world_size > 1 else None

    def wait_quorum(self) -> None:
        with vitals.waiting():
            super().wait_quorum()

    @property
    def _is_whole_heal(self) -> bool:
        """Whether all of our ranks heal in this quorum.

        At step 0, TorchFT has each rank copy another replica, so some of ours may not be healing.
        """
        is_alike = self.result.max_step or self._group_world_size == 1 or self.is_invalid
        return bool(self.result.heal and is_alike)

    def _all_ranks(self, agree: bool) -> bool:
        """Whether all of the replica's ranks agree. TorchFT's vote on a commit serves for this."""
        return bool(self._client.should_commit(self._group_rank, self._step, agree, self._timeout))

    def _async_quorum(self, *args: Any, **kwargs: Any) -> None:
        """TorchFT's thread calls this to get a quorum and receive a heal. We add the vote of invariant 1."""
        before = self.state_dict()
        if self.is_invalid:
            self._step = -1  # Below even a new replica's, so that nobody heals from us.
        super()._async_quorum(*args, **kwargs)
        if not (kwargs["allow_heal"] and self._is_whole_heal):
            self._destination = None
        # Upstream lets each rank take the donor's step number by itself, and the replica then reports
        # whichever rank asks last: half of a heal could pass for a whole one.
        elif self._all_ranks(self._has_received()):
            self._healed()
        else:
            self._pending_state_dict = None
            self.load_state_dict(before)
            if self._destination or (self._overwrites and not self._all_ranks(not self._healing)):
                self.invalidate()
            self.report_error(PeerError("another rank of this replica could not heal"))

    def _has_received(self) -> bool:
        """Whether this rank has the whole of its heal."""
        if self._overwrites:  # On a GPU, a transport returns before its copies have ended or failed.
            if self._recovery_event:
                self._recovery_event.synchronize()
            error = self._pg.errored()
            if error:
                self.report_error(error)
        return not self.errored()

    def _healed(self) -> None:
        """All ranks have received the state. Tell the controller, unless this was only the first sync at step
        0.
        """
        self.is_invalid = self.is_new = False
        if self._destination:
            self._destination.seal()
        if self.result.max_step:
            transport = self._checkpoint_transport
            size, seconds = getattr(transport, "last_received", (0, 0.0))
            waited = time.monotonic() - (self._asked_at or time.monotonic()) - seconds
            donor = self.quorum.replicas[self.result.recover_src_replica_rank]
            way = getattr(transport, "last_path", type(transport).__name__)
            self.link.send(messages.Healed(donor, self.step_of_heal, size, waited, seconds, way))
        self._asked_at = None

    def _apply_pending_state_dict(self) -> None:
        """Load a heal that has arrived. One received in place counts only if nothing has written over it
        since.
        """
        self.wait_quorum()
        destination = self._destination
        self._destination = None
        if not self._pending_state_dict:  # The heal failed, or it is loaded already.
            return
        super()._apply_pending_state_dict()
        if destination and not self._all_ranks(destination.is_intact):
            self.invalidate()
            self.report_error(PeerError("the state changed before it was loaded, so it will come as a copy"))

    def _note_use_of_quorum(self) -> None:
        self._is_quorum_used = True

    # A script may choose its samples or scale its loss by the answers of these three.

    def participating_rank(self) -> Any:
        self._note_use_of_quorum()
        return super().participating_rank()

    def num_participants(self) -> Any:
        self._note_use_of_quorum()
        return super().num_participants()

    def is_participating(self) -> Any:
        self._note_use_of_quorum()
        return super().is_participating()

    def _renew_dissolved_quorum(self) -> None:
        """If a peer was lost while this step computed, get the next quorum now, and keep the step's work.

        TorchFT would fail the allreduce and compute the step again. But a step that has not used its quorum
        cannot tell this from a peer that was lost just before the step, and a quorum that was slow to come.
        """
        # The ranks of a larger replica may hear the news on either side of their first allreduce. They cannot
        # stop to agree, since one may be waiting for another in a collective of their own.
        if self._group_world_size > 1 or not self._sees_all_uses:
            return
        # In these cases a heal is loaded as it arrives, which would change the weights under the gradients.
        if self.is_new or self._overwrites or not self._use_async_quorum:
            return
        if self._is_quorum_used or self.errored():
            return
        self.wait_quorum()
        if not self.quorum.is_dissolved or self._healing or self.errored():
            return
        self._checkpoint_transport.disallow_checkpoint()  # TorchFT does so between any two quorums.
        super().start_quorum(self._allows_heal)

    def allreduce(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """As TorchFT's, and the pulses say that this rank is waiting for as long as the collective runs."""
        self._renew_dissolved_quorum()
        self._note_use_of_quorum()
        if self._aborts_next and not self.errored():
            self._aborts_next = False
            self.wait_quorum()
            self.quorum.dissolve()  # Once issued, a small collective may be over before it can be aborted.
        with vitals.waiting():  # NCCL connects to its peers in a group's first call.
            work = inner = super().allreduce(tensor, *args, **kwargs)
        # Find the backend's own work, beneath TorchFT's wrappers and ours.
        while hasattr(inner, "_work"):
            inner = inner._work
        # Asking NCCL can block the thread that sends pulses, so its collectives are watched on the device.
        if inner is not work and inner is not None and not vitals.device.is_watched:
            vitals.issued.append(partial(_is_done, inner, tensor.device.index if tensor.is_cuda else None))
        return work

    def report_error(self, error: Exception) -> None:
        """Note that this step has failed, and end the quorum: our peers may be waiting for our next
        collective.
        """
        if self.errored():
            return
        self._client.reported = self.quorum.number  # Before another thread sees the error and moves on.
        super().report_error(error)
        cause = raised(error)
        is_theirs = isinstance(error, PeerError | ConnectionError) or is_secondhand(cause)
        self.link.send(
            messages.Broken(self.quorum.number, f"{cause.type}: {cause.message[:400]}", not is_theirs)
        )
        self.quorum.dissolve()

    def shutdown(self, wait: bool = True) -> None:
        super().shutdown(wait)
        self._tunnels.close()

    def should_commit(self, timeout: object = None) -> bool:
        with vitals.waiting():
            # This waits for the replica's other ranks, and one of them may be in a slow section.
            self.has_committed = bool(super().should_commit(self._quorum_timeout))
        vitals.issued.clear()
        if self.has_committed:
            self.is_new = False
            self._asked_at = None
        return self.has_committed

"""The process group between replicas. It joins each rank to the ranks of the same number in a quorum.

This is the only place where a Replica touches TorchFT's process groups.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from otptorch.journal.causes import raised
from otptorch.runtime.blame import is_secondhand
from otptorch.runtime.link import ORDER_SECONDS, current_link
from otptorch.training.compat import torchft_abort, torchft_nccl
from otptorch.training.protocol import messages
from otptorch.training.rank import sabotage
from otptorch.training.rank.chatter import send_torchft_log_aside
from otptorch.training.rank.native_group import group_for
from otptorch.training.rank.quorum import Dissolved, Quorum, QuorumNews
from otptorch.training.rank.servers import job_servers
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings


class Peers:
    """This rank's process group, which is configured anew for each `quorum`."""

    def __init__(self, settings: RankSettings, device: torch.device) -> None:
        self.device = device
        self._news = QuorumNews()
        self._replica = settings.replica
        self._link = current_link()
        self._tunnels = job_servers.new_tunnels()
        self._group = group_for(device, settings, lambda: self.quorum)
        if isinstance(self._group, ProcessGroupWrapper):
            # The tree aborts what a failure has blocked, so a short timeout could only hurt the healthy.
            self._group.set_timeout(timedelta(seconds=settings.timeouts.for_collective))
        send_torchft_log_aside()
        torchft_nccl.apply()
        torchft_abort.make_abortable(self._group, lambda: self.quorum)
        self._aborts_next = False
        sabotage.ACTIONS["abort"] = self._abort_next

    @property
    def quorum(self) -> Quorum:
        return self._news.quorum

    def _abort_next(self) -> None:
        """The fault `abort`: our next collective fails, as if a peer had cut it off."""
        self._aborts_next = True

    def dissolve(self, number: int) -> None:
        """From any thread: abort all that waits in the quorum of this number, or in an earlier one."""
        self._news.dissolve(number)

    def enter(self, order: messages.Train) -> None:
        """Connect to the members of this quorum, unless that has been done."""
        if order.quorum == self.quorum.number:
            return
        self._news.enter(order.quorum, order.replicas)
        if len(order.replicas) == 1:
            return
        identity = self._link.identity
        store = self._tunnels.reach("store", order.store)
        with vitals.waiting():
            self._group.configure(
                f"{store}/otptorch/{order.quorum}/{identity.rank}",
                f"replica_{self._replica}",
                order.replicas.index(self._replica),
                len(order.replicas),
                order.quorum,
                identity.rank,
                identity.size,
                [replica * identity.size + identity.rank for replica in order.replicas],
            )

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum it in place over the quorum, and wait for the device. Raises if that has failed here.

        A peer's abort can still leave stale numbers without an error, so confirm them before use.
        """
        if self._aborts_next:
            self._aborts_next = False
            self.quorum.dissolve()
        if self.quorum.is_dissolved:
            raise Dissolved
        if len(self.quorum.replicas) == 1 or not tensor.numel():
            return tensor
        with vitals.waiting():
            self._group.allreduce([tensor], dist.AllreduceOptions()).wait()
            error = self._group.errored()
        if error:
            raise error
        return tensor

    def report(self, error: Exception) -> None:
        """Tell the roster why a sync failed here, and free the peers that wait for this rank."""
        number = self.quorum.number
        cause = raised(error)
        is_theirs = isinstance(error, ConnectionError) or is_secondhand(cause) or self.quorum.is_dissolved
        self._link.send(messages.Broken(number, f"{cause.type}: {cause.message[:400]}", own=not is_theirs))
        self.quorum.dissolve()
        # Otherwise rank 0's next question could overtake this report, and the failure would go uncounted.
        with vitals.waiting():
            self._news.wait_until_dissolved(number, ORDER_SECONDS)

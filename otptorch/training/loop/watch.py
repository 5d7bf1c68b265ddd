"""A rank's part in finding samples that kill their trainer. The controller's is in protocol/suspects.py."""

from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages
from otptorch.training.rank.devices import wait_for_gpu

# After a death, we wait for the GPU after each of so many pieces. A kernel that fails in one would otherwise
# be blamed on a later one.
_CAREFUL_PIECES = 64


class SampleWatch:
    """Tells this rank's agent which piece is being computed, so that a death can be put down to it."""

    def __init__(self) -> None:
        # Whether this attempt has got through any piece.
        self.has_computed = False
        self._link = current_link()
        self._work: messages.Computing | None = None
        self._suspects = messages.Suspects()
        self._careful_for = 0

    def begin(self, work: messages.Computing, suspects: messages.Suspects) -> None:
        """This piece is about to be read and computed. `suspects` is the roster's latest word on them."""
        self.end()
        if suspects.names - self._suspects.names:
            self._careful_for = _CAREFUL_PIECES
        self._suspects = suspects
        self._work = work
        self._link.leave_word(work)

    def end(self) -> None:
        """The piece that was begun, if any, has been computed."""
        work, self._work = self._work, None
        if work is None:
            return
        is_suspect = work.name in self._suspects.names
        if self._careful_for or is_suspect:
            wait_for_gpu()  # A kernel's failure shows only when something waits for it.
        self._careful_for = max(0, self._careful_for - 1)
        self.has_computed |= not work.is_skipping
        self._link.leave_word(messages.NotComputing())
        if is_suspect and not work.is_skipping:
            self._link.send(messages.Survived(work.name))

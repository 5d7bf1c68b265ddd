"""The controller's part in a loan: it finds a joiner a donor, and has the next sync wait for the joiner."""

from otptorch.runtime.member import Member
from otptorch.training.control.roster import Roster, Seat
from otptorch.training.protocol import messages


class Loans:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._addresses: dict[Seat, dict[Member, str]] = {}
        self._donors: dict[Seat, Seat] = {}
        # A joiner's ranks get one answer, when all have asked.
        self._asking: dict[Seat, set[Member]] = {}

    def hear(
        self, seat: Seat, member: Member, message: messages.Lends | messages.FindDonor | messages.Borrowing
    ) -> None:
        if isinstance(message, messages.Lends):
            self._addresses.setdefault(seat, {})[member] = message.address
            return
        (asking := self._asking.setdefault(seat, set())).add(member)
        if len(asking) < len(seat.group.members):
            return
        del self._asking[seat]
        if isinstance(message, messages.FindDonor):
            seat.tell(self._choose(seat))
        else:
            # The Lighthouse repeats its last quorum without waiting for newcomers, unless that has ended.
            self._roster.dissolve()
            seat.tell(messages.Awaited(self._donors.get(seat) in self._roster.members))

    def forget(self, seat: Seat) -> None:
        for table in (self._addresses, self._donors, self._asking):
            table.pop(seat, None)
        for joiner, donor in self._donors.items():
            if donor is seat:  # A lost host closes no connection.
                joiner.tell(messages.DonorGone())

    def _choose(self, joiner: Seat) -> messages.Donor:
        self._donors.pop(joiner, None)
        ranks = len(joiner.group.members)
        able = [seat for seat in self._roster.members if len(self._addresses.get(seat, ())) == ranks]
        if not able or self._roster.is_ending or self._roster.is_short:
            return messages.Donor()

        def cost(seat: Seat) -> tuple[int, bool, int]:
            is_far = seat.group.members[0].host.address != joiner.group.members[0].host.address
            busy = sum(donor is seat and not other.commits for other, donor in self._donors.items())
            return busy, is_far, (seat.replica - joiner.replica) % self._roster.replicas

        self._donors[joiner] = donor = min(able, key=cost)
        return messages.Donor(donor.replica, [self._addresses[donor][each] for each in donor.group.members])

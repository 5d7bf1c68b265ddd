"""A donor's side of its heals, as part of a replica's state machine: when each part is given.

While the donor waits for the roster, its state stands still, and both parts go at once. While it trains:

    LocalSGD, DiLoCo   The bulk stands still until the next sync, so it goes at once. The rest follows when
                       the joiner is ready for it.
    EveryStep          The sync under way is about to change everything, so the order is *held*. That sync
                       ends the quorum, and no later one can commit without the joiner. So the bulk is
                       *lent* while the next step is computed, and the rest follows at that step's sync.
"""

from otptorch.training.protocol import actions, messages


class Donations:
    def __init__(self, *, is_every_step: bool) -> None:
        # Whether our loop has yet to finish the turn of our last step.
        self.repeats_turn = False
        self._is_every_step = is_every_step
        # The numbers of heals that have not begun, and of those that have had their bulk.
        self._held: list[int] = []
        self._begun: list[int] = []

    def note(self, notice: messages.Donate | messages.DonateRest) -> actions.Acting[None]:
        """The roster has sent this while we train."""
        match notice:
            case messages.Donate(number) if self._is_every_step:
                self._held.append(number)
            case messages.Donate(number):
                self._begun.append(number)
                yield actions.GiveBulk(number, trains_on=True)
            case messages.DonateRest(number) if number in self._begun and not self._is_every_step:
                self._begun.remove(number)
                yield actions.GiveRest(number, True, self.repeats_turn)

    def lend(self) -> actions.Acting[None]:
        while self._held:
            self._begun.append(self._held.pop(0))
            yield actions.Lend(self._begun[-1])

    def give_all(self, *numbers: int) -> actions.Acting[None]:
        """We wait for the roster. Give what is owed, and the heals of these numbers too."""
        self._held += numbers
        while self._held:
            self._begun.append(self._held.pop(0))
            yield actions.GiveBulk(self._begun[-1], trains_on=False)
        while self._begun:
            yield actions.GiveRest(self._begun.pop(0), False, self.repeats_turn)

    def cancel(self) -> actions.Acting[None]:
        """What is being sent is about to change."""
        self._begun = []
        yield actions.CancelDonations()

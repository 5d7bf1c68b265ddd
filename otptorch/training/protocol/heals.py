"""The two sides of a heal, as parts of a replica's state machine: when each part is given and fetched.

A heal has two parts: the *bulk*, which is the large tensors, and then the small *rest*. While the donor waits
for the roster, its state stands still, and both parts go at once. While it trains:

    LocalSGD, DiLoCo   The bulk stands still until the next sync, so it goes at once. The rest follows when
                       the joiner is ready for it.
    EveryStep          The sync under way is about to change everything, so the order is *held*. That sync
                       ends the quorum, and no later one can commit without the joiner. So the bulk is
                       *lent* while the next step is computed, and the rest follows at that step's sync.
"""

from otptorch.training.protocol import actions, messages


def fetch(heal: messages.Heal, *, in_place: bool) -> actions.Acting[bool]:
    """The joiner's side. Returns True only if both parts have arrived on every rank."""
    has_bulk = yield actions.FetchBulk(heal, in_place)
    if not (yield from actions.all_ranks(has_bulk)):
        return False
    yield actions.Send(messages.HasBulk())
    has_rest = yield actions.FetchRest()
    return (yield from actions.all_ranks(has_rest))


def has_received() -> actions.Acting[bool]:
    """Whether anything of the last heal has arrived, on any of the joiner's ranks."""
    has_begun = yield actions.HasReceived()
    is_untouched = yield from actions.all_ranks(not has_begun)
    return not is_untouched


class Donations:
    """The donor's side: the heals that it has been told to serve, each known by its number."""

    def __init__(self, *, is_every_step: bool) -> None:
        # Whether our loop has yet to finish the turn of our last step.
        self.repeats_turn = False
        self._is_every_step = is_every_step
        # The numbers of heals that have not begun, and of those that have had their bulk.
        self._held: list[int] = []
        self._begun: list[int] = []

    def note(self, notice: messages.Donate | messages.DonateRest) -> actions.Acting[None]:
        """Act on an order that has come while we train, or hold it until our state stands still."""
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
        """Begin the held heals, which send the bulk from where it lies while the next step is computed."""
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
        """Cut off the heals that have begun, since what they send is about to change. Held ones stay."""
        self._begun = []
        yield actions.CancelDonations()

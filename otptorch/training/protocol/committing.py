"""One try at a sync, as part of a replica's state machine, and the report of a sync that has committed.

    share headers ──> compare whole states, if need be ──> average ──> confirm ──> tally the replica's ranks

Each rank does the collectives with the ranks of its own number in the other replicas, so it may fail alone.
The tally at the end makes the outcome the same on all ranks of a replica. sync.py says what the headers mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

from otptorch.training.protocol import actions, messages
from otptorch.training.protocol.actions import Acting
from otptorch.training.protocol.drift import Drift
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.sync import Agreement, Header


class SyncOutcome(NamedTuple):
    """How a try at a sync has ended. It is the same on all ranks of a replica."""

    # What to commit, or None if the sync must be done again in another quorum.
    agreement: Agreement | None
    # What some rank has found, if the replicas' states differ.
    drift: Drift | None


def try_sync(
    quorum: messages.Train, header: Header, saved_step: int, save_every: int | None, *, is_every_step: bool
) -> Acting[SyncOutcome]:
    """Do a sync's collectives once. Whole states are compared before a save, hence its two arguments."""
    headers = yield actions.ShareHeaders(quorum, header)
    agreement = None if headers is None else Agreement(headers, is_every_step)
    drift = None
    has_failed = agreement is None
    is_averaged = False
    if agreement and not agreement.is_postponed:
        finding = True
        if agreement.compares_all(saved_step, save_every):
            finding = yield actions.Compare(agreement)
        if isinstance(finding, Drift):
            drift = finding
        else:
            # A peer's abort can let the average end here without an error, but with stale numbers.
            is_averaged = finding and (yield actions.Average(agreement)) and (yield actions.Confirm())
            has_failed = not is_averaged
    if has_failed:
        yield actions.ReportFailure(quorum.quorum)
    # Ranks have headers and states of their own, so only some may have found a reason to stop.
    objections, drifts = yield actions.Tally([not is_averaged, drift is not None])
    if drifts:
        drift = yield actions.FirstOf(drift)
    return SyncOutcome(None if objections else agreement, drift)


def report_of(
    replica: int,
    agreement: Agreement,
    progress: Progress,
    *,
    losses: Sequence[float],
    writer: int | None,
    last_step: int | None,
) -> messages.Committed:
    """What that replica tells the roster of the sync that has brought it to `progress`.

    `losses` are those that its loop has given since the sync before. If there are none, whatever the
    replicas have logged as "loss" stands in.
    """
    assert progress.version is not None
    place = progress.place
    logged = agreement.logged()
    # These stay None for a sync that has trained on nothing, which is then no step in the journal.
    round = loss = batches = samples = None
    if agreement.contributors or agreement.has_updates:
        round = progress.round
        batches = place.batches.get(replica)
        losses = losses or [numbers["loss"] for numbers in logged.values() if "loss" in numbers]
        if losses:
            loss = sum(losses) / len(losses)
        if place.plan and place.plan.kind == "samples":
            samples = place.samples
    return messages.Committed(
        progress.version,
        progress.step,
        round=round,
        loss=loss,
        batches=batches,
        writer=writer,
        samples=samples,
        logged=logged,
        can_lend=agreement.is_dealt,
        slowness=place.slowness.get(replica, 1.0),
        drag=agreement.work_of(place.plan, place.present).drag(place.slowness, replica),
        steps_left=None if last_step is None else last_step - progress.step,
    )

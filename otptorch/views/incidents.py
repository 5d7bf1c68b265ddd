"""One incident in words, for the terminal and the report alike."""

from otptorch.journal import events
from otptorch.journal.incidents import Decision, IncidentState
from otptorch.journal.state import RunState
from otptorch.views.formatting import clock, count, duration, plural, ranges, size, some
from otptorch.views.summary import what_happened

# One failure has a decision for each supervisor that it has passed through.
_DECISIONS_SHOWN = 8


def title(incident: IncidentState) -> str:
    """Its number, time, culprit and cause."""
    text = f"#{incident.number}  {clock(incident.at)}  {incident.culprit} {what_happened(incident)}"
    if incident.injected:
        text += f" [injected: {incident.injected}]"
    return text


def brief(incident: IncidentState) -> str:
    """The title with the outcome, for lists."""
    if incident.recovered_at is not None:
        return f"{title(incident)}; back in {duration(incident.recovered_at - incident.at)}"
    if incident.overtaken_by:
        return f"{title(incident)}; then #{incident.overtaken_by}"
    return f"{title(incident)}; not back"


def facts(run: RunState, incident: IncidentState) -> list[tuple[str, str]]:
    """Labelled sentences, in the order in which things happened. An empty label continues the last."""
    labelled = [("victims", _victims(incident))]
    decisions = [_decision(each) for each in incident.decisions[:_DECISIONS_SHOWN]]
    has_supervisor = "/" in incident.path
    if not decisions and incident.recovered_at is None and has_supervisor:
        decisions = ["no supervisor has restarted it"]
    if decisions:
        labelled.append(("decided", decisions[0]))
        labelled += [("", text) for text in decisions[1:]]
    labelled.append(("new hosts", some(incident.new_hosts, 8)))
    labelled.append(("outcome", _outcome(run, incident)))
    if incident.culprit.replica is not None or incident.stall:
        labelled.append(("cost", _cost(incident)))
    phases = [f"{name} {duration(seconds)}" for name, seconds in _phases(incident).items()]
    labelled.append(("phases", ", ".join(phases)))
    return [(label, text) for label, text in labelled if text]


def _victims(incident: IncidentState) -> str:
    """The other ranks of the culprit's own replica, and then everyone else."""
    ranks = []
    others = []
    for victim in incident.victims:
        if victim.rank is not None and victim.replica == incident.culprit.replica:
            ranks.append(victim.rank)
        elif victim.replica is None:
            others.append(victim.path)
        else:
            others.append(f"replica-{victim.replica}")

    parts = []
    unlisted = incident.victim_count - len(incident.victims)
    if unlisted:
        parts.append(f"{len(ranks) + unlisted} other ranks, stopped with it")
    elif ranks:
        parts.append(f"{plural(len(ranks), 'rank')} {ranges(ranks)}, stopped with it")
    if others:
        parts.append(f"{some(others)}, which lost the step under way")
    return "; ".join(parts)


def _decision(event: Decision) -> str:
    """What one supervisor did about the failure."""
    if isinstance(event, events.SupervisorGaveUp):
        return f"{event.path} gave up: {event.reason}"
    text = f"{event.path} restarted {event.child}"
    others = [name for name in event.group if name != event.child]
    if others:
        text += f", and with it {some(others)}"
    if event.delay:
        text += f", after {duration(event.delay)}"
    if event.counts:
        return f"{text} ({event.restarts} of {event.max_restarts} restarts used)"
    return f"{text} (no budget spent)"


def _outcome(run: RunState, incident: IncidentState) -> str:
    """Whether the child came back, how soon, and where it got its state from."""
    if incident.recovered_at is None:
        if incident.overtaken_by:
            return f"it failed again before it was back: see #{incident.overtaken_by}"
        if run.is_live:
            return f"not back yet, after {duration(run.end - incident.at)}"
        return "it did not come back"
    text = f"back after {duration(incident.recovered_at - incident.at)}"
    heal = incident.heal
    if heal:
        moved = size(heal.bytes)
        if heal.transport:
            moved += f" over {heal.transport}"
        text += f", healed from replica-{heal.donor} at step {heal.step} ({moved})"
    if incident.restored:
        text += f", from {restored_from(incident.restored)}"
    return text


def restored_from(event: events.Restored) -> str:
    """As in "resumed from ..."."""
    if isinstance(event, events.SnapshotRestored):
        return f"the snapshot of step {event.step} in memory"
    return f"the checkpoint of step {event.step}"


def _cost(incident: IncidentState) -> str:
    """The total, and then its parts: work thrown away, time away, and the others' wait."""
    discarded = incident.lost.get("discarded", 0.0)
    parts = []
    if incident.steps_discarded:
        steps = count(incident.steps_discarded, "step")
        parts.append(f"{duration(discarded)} since its last sync ({steps})")
    elif discarded:
        parts.append(f"{duration(discarded)} since its last sync")
    if incident.culprit.replica is not None:
        parts.append(f"{duration(sum(incident.lost.values()) - discarded)} away")
    if incident.stall:
        parts.append(f"the others stood still for {duration(incident.stall)}")
    return f"{duration(incident.cost)} of replica time: {', '.join(parts)}"


def _phases(incident: IncidentState) -> dict[str, float]:
    """As the heal measured them, or else as the journal's own times give them."""
    if incident.heal:
        return incident.heal.phases
    seen = {name: seconds for name, seconds in incident.lost.items() if name != "discarded"}
    if len(seen) <= 1:
        # A single phase would only repeat the outcome.
        return {}
    return seen

"""One incident in words, for the terminal and the report alike."""

from otptorch.journal import events
from otptorch.journal.causes import Party
from otptorch.journal.state import RunState
from otptorch.journal.stories import Story
from otptorch.views.summary import what_happened
from otptorch.views.words import clock, count, duration, ranges, size, some

_DECISIONS_SHOWN = 8


def title(story: Story) -> str:
    injected = f" [injected: {story.injected}]" if story.injected else ""
    return f"#{story.number}  {clock(story.at)}  {story.culprit} {what_happened(story)}{injected}"


def brief(story: Story) -> str:
    """A title with the outcome, for lists."""
    if story.recovered_at is not None:
        return f"{title(story)}; back in {duration(story.recovered_at - story.at)}"
    return f"{title(story)}; {f'then #{story.overtaken_by}' if story.overtaken_by else 'not back'}"


def facts(run: RunState, story: Story) -> list[tuple[str, str]]:
    """Labelled sentences, in the order in which things happened."""
    told = [("victims", _victims(story))]
    decisions = [_decision(each) for each in story.decisions[:_DECISIONS_SHOWN]]
    if not decisions and story.recovered_at is None and "/" in story.path:
        decisions = ["no supervisor has restarted it"]
    told += [("" if number else "decided", text) for number, text in enumerate(decisions)]
    told.append(("new hosts", some(story.new_hosts, 8)))
    told.append(("outcome", _outcome(run, story)))
    if story.culprit.replica is not None or story.stall:
        told.append(("cost", _cost(story)))
    told.append(("phases", ", ".join(f"{name} {duration(each)}" for name, each in _phases(story).items())))
    return [(label, text) for label, text in told if text]


def _victims(story: Story) -> str:
    def is_mate(victim: Party) -> bool:
        return victim.rank is not None and victim.replica == story.culprit.replica

    ranks = [victim.rank or 0 for victim in story.victims if is_mate(victim)]
    others = [
        victim.path if victim.replica is None else f"replica-{victim.replica}"
        for victim in story.victims
        if not is_mate(victim)
    ]
    parts = []
    if unlisted := story.victim_count - len(story.victims):
        parts.append(f"{len(ranks) + unlisted} other ranks, stopped with it")
    elif ranks:
        parts.append(f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)}, stopped with it")
    if others:
        parts.append(f"{some(others)}, which lost the step under way")
    return "; ".join(parts)


def _decision(event: events.RestartDecided | events.SupervisorGaveUp) -> str:
    if isinstance(event, events.SupervisorGaveUp):
        return f"{event.path} gave up: {event.reason}"
    others = [name for name in event.group if name != event.child]
    budget = f"{event.restarts} of {event.max_restarts} restarts used" if event.counts else "no budget spent"
    return (
        f"{event.path} restarted {event.child}"
        + (f", and with it {some(others)}" if others else "")
        + (f", after {duration(event.delay)}" if event.delay else "")
        + f" ({budget})"
    )


def _outcome(run: RunState, story: Story) -> str:
    if story.overtaken_by and story.recovered_at is None:
        return f"it failed again before it was back: see #{story.overtaken_by}"
    if story.recovered_at is None:
        return (
            f"not back yet, after {duration(run.end - story.at)}" if run.is_live else "it did not come back"
        )
    text = f"back after {duration(story.recovered_at - story.at)}"
    if heal := story.heal:
        way = f" over {heal.transport}" if heal.transport else ""
        text += f", healed from replica-{heal.donor} at step {heal.step} ({size(heal.bytes)}{way})"
    if story.restored:
        text += f", from the checkpoint of step {story.restored.step}"
    return text


def _cost(story: Story) -> str:
    discarded = story.lost.get("discarded", 0.0)
    steps = f" ({count(story.steps_discarded, 'step')})" if story.steps_discarded else ""
    parts = [f"{duration(discarded)} since its last sync{steps}"] if discarded or steps else []
    if story.culprit.replica is not None:
        parts.append(f"{duration(sum(story.lost.values()) - discarded)} away")
    if story.stall:
        parts.append(f"the others stood still for {duration(story.stall)}")
    return f"{duration(story.cost)} of replica time: {', '.join(parts)}"


def _phases(story: Story) -> dict[str, float]:
    """As the heal measured them, or else as the journal's own times give them."""
    if story.heal:
        return story.heal.phases
    seen = {name: seconds for name, seconds in story.lost.items() if name != "discarded"}
    return seen if len(seen) > 1 else {}

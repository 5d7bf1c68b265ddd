"""Looking inside real ranks from outside: they append digests of their state to files, and tests compare."""

import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path


def digest(value):
    import torch
    from torch.utils._pytree import tree_leaves

    total = hashlib.sha256()
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf = getattr(leaf, "_local_tensor", leaf).detach().cpu().contiguous().view(-1).view(torch.uint8)
            total.update(leaf.numpy().tobytes())
        else:
            total.update(repr(leaf).encode())
    return total.hexdigest()[:16]


def note(kind, **fields):
    with Path(f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def notes(folder, kind):
    path = folder / f"{kind}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def watch_state(describe):
    """Note `describe(state)` at each boundary that follows a sync, as a donor gives it, and after a heal."""
    from otptorch.training.loop.driver import Driver
    from otptorch.training.state.heal.parts import DonatedState
    from otptorch.training.state.state import State

    def noted(kind, state, repeats_turn=False):
        where = {"replica": int(os.environ["REPLICA_GROUP_ID"]), "rank": int(os.environ["RANK"])}
        note(kind, step=state.progress.step - repeats_turn, **where, **describe(state))

    versions = set()

    def note_sync(driver):
        progress = driver.state.progress
        # Replicas come to the closing sync after different numbers of turns, so their schedules differ.
        if progress.version not in {None, *versions} and progress.ending != "finished":
            versions.add(progress.version)
            noted("synced", driver.state)

    def note_taken(driver):
        versions.add(driver.state.progress.version)
        noted("taken", driver.state)

    after(Driver, "_end_turn", note_sync)
    after(Driver, "_apply", note_sync)
    after(Driver, "_adopt", note_taken)
    after(State, "state_dicts", lambda state: noted("given", state))
    after(DonatedState, "__init__", lambda snapshot: noted("given", snapshot._state))
    rest = DonatedState.rest

    def note_rest(snapshot, **options):
        """A donor that waits at the end of a round has the joiner repeat the round's last turn."""
        parts = rest(snapshot, **options)
        noted("given", snapshot._state, options["repeats_turn"])
        return parts

    DonatedState.rest = note_rest


def after(kind, name, hook):
    """Have each call of that method followed by `hook(self)`."""
    method = getattr(kind, name)

    def hooked(self, *args, **options):
        result = method(self, *args, **options)
        hook(self)
        return result

    setattr(kind, name, hooked)


def describe(state):
    """Read from the live objects, not from what a heal would send."""
    optimizer, outer = state.stateful["optimizer"], state.stateful.get("outer optimizer")
    inner = getattr(optimizer, "optimizers", [optimizer])
    others = {name: each.state_dict() for name, each in state.stateful.items() if "optimizer" not in name}
    return {
        # A rescue comes here during a forward pass, when a module's own parameters are FSDP's gathered ones.
        "weights": digest(state.parameters),
        "lr": [group["lr"] for each in inner for group in each.param_groups],
        "outer": digest(outer and outer.state_dict()),
        "inner": digest(
            [
                [each.state[p][k] for k in sorted(each.state[p])]
                for each in inner
                for p in state.trained
                if p in each.state
            ]
        ),
        "others": digest(others),
    }


def assert_synced_is_bit_equal(folder, *, inner, drifted=()):
    """Returns how many replicas took part in each sync, by step. The pids in `drifted` are left out."""
    keys = ["weights", "lr", "outer", *(["inner"] if inner else [])]
    seen, replicas = defaultdict(set), defaultdict(set)
    entries = notes(folder, "synced")
    # A process may have died just after a sync that its death then made fail for the rest, who did it anew.
    survivors = {(entry["replica"], entry["rank"]): entry["pid"] for entry in entries}.values()
    last_words = {entry["pid"]: entry for entry in entries if entry["pid"] not in survivors}
    for entry in entries:
        if entry is last_words.get(entry["pid"]) or entry["pid"] in drifted:
            continue
        seen[entry["step"], entry["rank"]].add(json.dumps([entry[key] for key in keys]))
        replicas[entry["step"]].add(entry["replica"])
    assert seen and {where: values for where, values in seen.items() if len(values) > 1} == {}
    return {step: len(each) for step, each in replicas.items()}


def assert_joiner_equals_donor(folder, heal, ranks=1):
    """After a heal at a sync. For one between syncs, see `assert_joiner_resumes_the_round`."""
    keys = ["weights", "lr", "outer", "inner", "others"]
    for rank in range(ranks):
        given, taken = (
            [
                [entry[key] for key in keys]
                for entry in notes(folder, kind)
                if (entry["step"], entry["rank"]) == (heal.step, rank)
                and (entry["replica"] == heal.replica) == (kind == "taken")
            ]
            for kind in ("given", "taken")
        )
        assert taken and taken[-1] in given


def assert_joiner_resumes_the_round(folder, heal, ranks=1):
    """It has the last synced weights, its donor's inner optimizer of one moment, and its donor's schedule."""
    for rank in range(ranks):
        given, synced, taken = (
            [
                e
                for e in notes(folder, kind)
                if (e["replica"], e["rank"]) == (replica, rank) and e["step"] <= heal.step
            ]
            for kind, replica in [("given", heal.donor), ("synced", heal.donor), ("taken", heal.replica)]
        )
        ours = taken[-1]
        assert ours["step"] == given[-1]["step"] == heal.step
        assert (ours["lr"], ours["others"]) == (given[-1]["lr"], given[-1]["others"])
        assert (ours["weights"], ours["outer"]) in [(each["weights"], each["outer"]) for each in synced[-2:]]
        assert ours["inner"] in [each["inner"] for each in given]


def assert_joiner_has_a_whole_state(folder, heal, ranks=1):
    """With short rounds, a replacement may come between two syncs or at one."""
    try:
        assert_joiner_equals_donor(folder, heal, ranks)
    except AssertionError:
        assert_joiner_resumes_the_round(folder, heal, ranks)

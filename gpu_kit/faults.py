"""Takes examples/gpt.py through a kill and a hang, stops it, and resumes it to its end.

    python -m gpu_kit.faults GROUP FOLDER [OPTIONS OF gpt.py]

A step may take milliseconds or a second, so the first run has no end of its own. We follow its journal,
and stop it once both faults have healed.
"""

import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from gpu_kit.report import note
from otptorch.journal import Event, read_events

EVALUATE_EVERY = 10
HANG_SECONDS = 8
# After so long without the event that we wait for, stacks go to the log, in case the job is stuck.
STALL_SECONDS = 30
# The kit stops this script at its own deadline. This one only bounds a run by hand.
PATIENCE = 600


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def seconds_between(earlier: Event, later: Event) -> float:
    elapsed = datetime.fromisoformat(later.timestamp) - datetime.fromisoformat(earlier.timestamp)
    return elapsed.total_seconds()


class Run:
    """One run of the example. Its console goes to our own output, which is the kit's log."""

    def __init__(self, folder: Path, words: Sequence[str]) -> None:
        self.folder = folder
        self.process = subprocess.Popen([sys.executable, "examples/gpt.py", f"--run-dir={folder}", *words])

    def events(self, name: str) -> list[Event]:
        if not (self.folder / "events.jsonl").exists():
            return []
        return [event for event in read_events(self.folder) if event.event == name]

    def wait_for(self, name: str, is_wanted: Callable[[Event], bool]) -> Event:
        began = time.monotonic()
        has_shown_stacks = False
        while True:
            has_ended = self.process.poll() is not None
            for event in self.events(name):
                if is_wanted(event):
                    return event
            require(not has_ended, f"the job ended while we waited for {name}")
            waited = time.monotonic() - began
            require(waited < PATIENCE, f"no {name} came in {PATIENCE} s")
            if waited > STALL_SECONDS and not has_shown_stacks:
                print(f"No {name} has come in {STALL_SECONDS} s. The job's processes are here:", flush=True)
                subprocess.run(self.argv("why", "--stacks"), timeout=PATIENCE)
                has_shown_stacks = True
            time.sleep(0.2)

    def wait_until_both_pass(self, step: int) -> None:
        """Waits until both replicas have evaluated after `step`, so that we can compare them."""
        wanted = step + EVALUATE_EVERY + 2
        self.wait_for("step_committed", lambda event: event.replica == 0 and event.step >= wanted)
        self.wait_for("step_committed", lambda event: event.replica == 1 and event.step >= wanted)

    def argv(self, name: str, *words: str) -> list[str]:
        return [sys.executable, "-m", "otptorch", name, str(self.folder), *words]

    def command(self, name: str, *words: str) -> None:
        subprocess.run(self.argv(name, *words), check=True, timeout=PATIENCE)

    def wait_for_success(self) -> None:
        status = self.process.wait(PATIENCE)
        require(status == 0, f"the job ended with status {status}")

    def held_out_losses(self) -> dict[int, list[float]]:
        """What the replicas printed at each evaluation, by step."""
        losses = defaultdict(list)
        for path in self.folder.glob("output/**/*.log"):
            for step, loss in re.findall(r"step (\d+) on \w+: held-out loss (\S+)", path.read_text()):
                losses[int(step)].append(float(loss))
        return losses


def heal_through(run: Run, kind: str, replica: int, cause: str) -> int:
    """Injects a fault, and checks that only its replica is blamed. Returns the step at which that healed."""
    run.command("inject", kind, f"--replica={replica}")
    fault = run.wait_for("fault_injected", lambda event: event.kind == kind)
    incident = run.wait_for("incident", lambda event: event.seq > fault.seq)
    is_right = incident.culprit.replica == replica and type(incident.cause).__name__ == cause
    require(is_right, f"after the {kind} of replica {replica}, {incident.culprit} {incident.cause}")
    heal = run.wait_for("heal_finished", lambda event: event.seq > fault.seq and event.replica == replica)
    rejoined = run.wait_for("step_committed", lambda event: event.seq > heal.seq and event.replica == replica)
    run.wait_until_both_pass(heal.step)

    # A commit that was on its way at the fault says nothing of recovery, so we take the longest gap.
    commits = [event for event in run.events("step_committed") if event.replica != replica]
    gaps = [seconds_between(before, after) for before, after in pairwise(commits) if after.seq > fault.seq]
    note(
        f"{kind}: the survivor's longest pause was {max(gaps):.2f} s, and the replica rejoined after "
        f"{seconds_between(fault, rejoined):.2f} s ({heal.bytes / 2**20:.1f} MiB in {heal.seconds:.2f} s)"
    )
    return heal.step


def check_replicas_agree(losses: dict[int, list[float]], last_heal: int) -> None:
    """Equal weights give equal losses, so a heal or an aborted sync that spoilt one replica shows here."""
    compared = {step: values for step, values in losses.items() if len(values) > 1}
    require(any(step > last_heal for step in compared), "the replicas never evaluated the same step")
    different = {step: values for step, values in compared.items() if len(set(values)) > 1}
    require(not different, f"the replicas' held-out losses differ: {different}")
    note(f"the replicas agreed at all {len(compared)} evaluations that both made")


def main(group: str, logs: str, *model: str) -> None:
    folder = Path(logs) / f"faults-{group}"
    export = folder / "gpt.pt"
    words = [*model, f"--collectives={group}", f"--checkpoints={folder / 'saves'}", f"--export={export}"]
    words += [f"--evaluate-every={EVALUATE_EVERY}", f"--hang-timeout={HANG_SECONDS}"]

    first = Run(folder / "first", [*words, "--steps=1000000"])
    first.wait_until_both_pass(0)
    heal_through(first, "kill", replica=1, cause="Signalled")
    # The replica that has just healed now holds the only state, and is the donor.
    last_heal = heal_through(first, "hang", replica=0, cause="Hung")
    first.command("stop")
    first.wait_for_success()
    incidents = first.events("incident")
    require(len(incidents) == 2, f"2 faults caused {len(incidents)} incidents")
    require(not first.events("checkpoint_restored"), "a replica read a checkpoint, in place of healing")
    losses = first.held_out_losses()
    check_replicas_agree(losses, last_heal)

    [stopped] = first.events("job_finished")
    last_step = stopped.step + EVALUATE_EVERY
    second = Run(folder / "second", [*words, f"--steps={last_step}"])
    second.wait_for_success()
    restored = {event.step for event in second.events("checkpoint_restored")}
    require(restored == {stopped.step}, f"it stopped at step {stopped.step}, and resumed from {restored}")
    require(not second.events("incident"), "the resumed job had an incident")
    require(export.exists(), "the resumed job exported nothing")
    initial = losses[0][0]
    final = second.held_out_losses()[last_step][0]
    require(final < initial, f"the held-out loss went from {initial} to {final}")
    note(f"stopped, resumed and exported; held-out loss {initial:.2f} to {final:.2f} in {last_step} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])

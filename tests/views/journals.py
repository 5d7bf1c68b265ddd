"""Made-up journals with exact times, so that a test knows what each sum must be."""

from datetime import UTC, datetime, timedelta

import msgspec

from otptorch.journal import events, read_runs
from otptorch.journal.causes import Party, Signalled
from otptorch.journal.events import level_of

START = datetime(2026, 3, 1, tzinfo=UTC)
KILLED = Signalled("SIGKILL")


class MadeUp:
    """A job of one rank to a replica and one replica to a host, which commits a step each second."""

    def __init__(self, folder, replicas=3, run_id="run-a", name="job"):
        self.folder, self.run_id, self.name = folder, run_id, name
        self.now, self.step, self.seq = 0.0, 0, 0
        self.attempts = dict.fromkeys(range(replicas), 0)
        folder.mkdir(exist_ok=True)
        self.emit(events.RunStarted(["otptorch"], path=name))
        self.emit(events.ChildStarted(path=f"{name}/lighthouse", attempt=1))
        for replica in range(replicas):
            self.start(replica)
            self.emit(events.ChildStarted(3, 60.0), replica, "")
        self.emit(events.ChildStarted(8, path=name, attempt=1))
        self.quorum(*range(replicas))

    def emit(self, event, replica=None, below="/trainers"):
        if replica is not None:
            event.path, event.replica = f"{self.name}/replica-{replica}{below}", replica
            event.attempt = self.attempts[replica] if below else 1
        self.seq += 1
        event.v, event.run_id, event.seq, event.level = 1, self.run_id, self.seq, level_of(event)
        event.timestamp = (START + timedelta(seconds=self.now)).isoformat()
        with (self.folder / "events.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def start(self, replica):
        self.attempts[replica] += 1
        self.emit(events.ChildStarted(), replica)
        self.emit(events.ChildStarted(rank=0, host=f"n{replica}", pid=100 + replica), replica, "/trainers/0")

    def quorum(self, *participants):
        self.participants = list(participants)
        self.emit(events.QuorumChanged(self.seq, self.participants, path=self.name))

    def train(self, steps, seconds=1.0):
        for _ in range(steps):
            self.now, self.step = self.now + seconds, self.step + 1
            for replica in self.participants:
                self.emit(events.StepCommitted(self.step, self.step, 1 / self.step), replica)

    def take_over(self):
        self.emit(events.ControllerReplaced("was killed by SIGKILL", [], 0, [], path=self.name))

    def leave(self, replica):
        self.quorum(*(other for other in self.participants if other != replica))

    def incident(self, replica, cause=KILLED, steps=0):
        culprit = Party(f"{self.name}/replica-{replica}/trainers/0", replica, 0, f"n{replica}", 100 + replica)
        self.emit(events.Incident(culprit, [], cause, steps), replica)

    def restart(self, replica, cause=KILLED):
        self.emit(events.ChildExited("crash", cause), replica)
        self.emit(events.RestartDecided("trainers", ["trainers"], 1, 3, 0.0, True), replica, "")

    def rejoin(self, replica):
        self.start(replica)
        self.quorum(*sorted([*self.participants, replica]))
        donor = next(other for other in self.participants if other != replica)
        self.emit(
            events.HealFinished(donor, self.step, 1 << 20, 0.0, {"detect": 0.5, "transfer": 0.25}), replica
        )

    def failure(self, replica, cause=KILLED):
        self.leave(replica)
        self.incident(replica, cause)
        self.restart(replica, cause)
        self.train(2)
        self.rejoin(replica)
        self.train(2)

    def finish(self):
        self.emit(events.JobFinished("finished", self.step, path=self.name))
        self.emit(events.RunFinished("finished", path=self.name))
        return read_runs(self.folder)[-1]

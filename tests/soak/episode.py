"""One job under a seeded series of faults, and all that must hold of it, judged from outside."""

import json
import os
import signal
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp

from otptorch.controller import control
from otptorch.training import Checkpoints, DiLoCo, EveryStep, LocalSGD, Timeouts
from otptorch.training.state.checkpoint.folder import complete
from tests.soak import moments
from tests.support import PATIENCE, THEN_WAIT, controllers, marked_processes, wait_for
from tests.training import probes
from tests.training.loops import loop_job

EXACT = EveryStep(exact=True)
# The slow ones are rare, so that a soak is not all waiting.
KINDS = {"kill": 8, "abort": 6, "segfault": 4, "exception": 4, "exit": 4, "agent": 3, "oom": 2}
KINDS |= {"lighthouse": 2, "hang": 1, "hang-gil": 1, "freeze": 1, "slow": 0.5, "throttle": 1, "drift": 3}
KINDS |= {"mid-snapshot": 2}
# Nobody is blamed for these.
HARMLESS = ("abort", "slow", "throttle")
CONTROLLER_KINDS = {"controller": 5, "controller-freeze": 1}
# These come with a kill, which brings the moment about.
IN_A_RECOVERY = ["donor", "joiner", "start-up", "restart", "two at once"]
# The job gets a /dev/shm of its own, so that whatever is left there is the job's.
_OWN_SHM = ["unshare", "-Urm", "sh", "-c", 'mount --bind shm /dev/shm && exec "$@"', "sh"]
# Growth that still counts as flat, from a quarter of the way in.
_MORE_BYTES, _MORE_DESCRIPTORS = 8 << 20, 4


def tensors_in(checkpoint):
    """A digest of each, by its key."""
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(each.size, dtype=each.properties.dtype)
        for key, each in stored.items()
        if isinstance(each, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    assert "optimizer.state.0.weight.exp_avg" in tensors
    return {key: probes.digest(tensor) for key, tensor in tensors.items()}


def assert_equals_a_clean_run(job_folder, loop, ranks):
    """One replica that never fails must come to the same model and optimizer, bit for bit."""
    step, ours = max(complete(job_folder / "saves").items())
    folder = job_folder / "clean"
    folder.mkdir()
    saves = Checkpoints(folder / "saves", every=10**9)
    loop = loop | {"steps": step, "pause": 0}
    with controllers(folder) as start:
        clean = start(loop_job(loop, replicas=1, procs_per_host=ranks, sync=EXACT, checkpoints=saves))
        clean.wait(timeout=PATIENCE + step / 2)  # A long soak has thousands of steps to repeat.
    assert tensors_in(ours) == tensors_in(complete(folder / "saves")[step]), f"step {step} differs"


class Episode:
    def __init__(self, start, chance, hang, *, is_detached):
        self.chance, self.faults = chance, Counter()
        self.sync = chance.choice([EXACT, EXACT, EveryStep(), LocalSGD(5), DiLoCo(5)])
        self.ranks, self.replicas, standby = chance.choice([(1, 4, False), (2, 3, False), (1, 3, True)])
        per_step = chance.choice([4, 5] if self.sync == EXACT else [None, 4])
        self.name = f"{self.sync}, {self.replicas} x {self.ranks}{', standbys' * standby}"
        self.name += f", {per_step} microbatches" if per_step else ", batches"
        self._loop = {"ballast": 100_000, "per_step": per_step, "seed": 0 if self.sync == EXACT else None}
        loop = self._loop | {"before": moments.before, "during": moments.during, "pause": 0.02}
        limits = {
            "max_restarts": 10,
            "within": 5,
            "max_reallocations": 10**6,
            "timeouts": Timeouts(hang=hang),
        }
        sizes = {"replicas": self.replicas, "procs_per_host": self.ranks, "standby": standby}
        saves = Checkpoints(start.folder / "saves", every=20)
        for name in ("shm", "tmp"):
            (start.folder / name).mkdir()
        job = loop_job(loop, sync=self.sync, checkpoints=saves, **sizes, **limits)
        env = {"TMPDIR": str(start.folder / "tmp")}
        self._is_detached = is_detached
        if is_detached:
            self.name += ", detached"
            words = ["--detach", "--controller-timeout", 2 * hang]
            self.run = start(job, *words, prefix=[*_OWN_SHM, *THEN_WAIT], env=env)
        else:
            self.run = start(job, prefix=_OWN_SHM, env=env)
        self.events, self._offset, self._unread, self._killed = [], 0, b"", set()
        self._lone_restores = []
        wait_for((self.run.run_dir / "events.jsonl").exists)

    def _read(self):
        with (self.run.run_dir / "events.jsonl").open("rb") as file:
            file.seek(self._offset)
            self._offset += len(data := file.read())
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.events += map(json.loads, lines)

    def _named(self, name, since=0):
        return [event for event in self.events[since:] if event["event"] == name]

    def _wait(self, condition):
        def look():
            assert self.run.process.poll() is None, "the job has ended"
            self._read()
            return condition()

        return wait_for(look)

    def settle(self):
        """Until every replica has committed twice since anything last went wrong."""

        def is_whole():
            commits = Counter()
            for event in reversed(self.events[since:]):
                if event["event"] in ("child_exited", "fault_injected"):
                    break
                commits[event.get("replica")] += event["event"] == "step_committed"
            return all(commits[replica] >= 2 for replica in range(self.replicas))

        self._read()
        since = len(self.events)
        self._wait(is_whole)

    def _inject(self, kind, replica):
        since, rank = len(self.events), self.chance.randrange(self.ranks)
        control.ask(self.run.run_dir, control.InjectFault(kind, None, replica, rank))
        self.faults[kind] += 1
        (fault,) = self._wait(lambda: self._named("fault_injected", since))[-1:]
        return fault

    def _blamed(self, pid, since):
        self._wait(lambda: pid in [each["culprit"].get("pid") for each in self._named("incident", since)])

    def _armed(self, moment, cause):
        """A moment may pass without being met, as when a joiner dies before it has a donor."""
        (trigger := self.run.folder / f"armed-{moment}").touch()
        cause()
        with suppress(FileNotFoundError):
            trigger.unlink()
            return
        self.faults[moment] += 1
        self.settle()

    def strike(self):
        chance = self.chance
        replica, other = chance.sample(range(self.replicas), 2)
        if self._is_detached and (not self.faults or chance.random() < 0.15):
            self._lose_the_controller(replica)
            return
        moment = chance.choices([None, "save", "sync", "bucket", "resize", *IN_A_RECOVERY], [14, *[1] * 9])[0]

        since = len(self.events)

        def fault(kind="kill"):
            event = self._inject(kind, replica)
            if kind == "agent":
                self._wait(lambda: self._named("allocation_granted", since))
            elif kind == "abort":
                self._wait(lambda: self._named("sync_failed", since))
            elif kind not in HARMLESS:
                self._blamed(event["pid"], since)
            self.settle()

        if moment is None:
            kind = chance.choices(list(KINDS), KINDS.values())[0]
            if kind != "mid-snapshot":
                fault(kind)
            elif self.sync == EXACT:  # Otherwise a step that is done again may come out differently.
                self.strike_alone()
        elif moment in ("save", "sync", "bucket"):
            self._armed(moment, lambda: self._wait(lambda: not list(self.run.folder.glob("armed-*"))))
        elif moment == "resize":
            usual = self.replicas
            self._resize(usual + chance.choice([-1, 1]), victim=min(replica, other))
            self._resize(usual)
        elif moment == "two at once":
            self._inject("kill", other)
            fault()
        elif moment == "restart":
            self._inject("kill", replica)
            self._kill_the_next(replica, since)
            self.settle()
        else:
            self._armed(moment, fault)

    def strike_alone(self):
        """Shrink to one replica, which must come through two faults by its snapshots, and grow again."""
        usual, since = self.replicas, len(self.events)
        self._resize(1)
        self._wait(lambda: self._named("snapshots_started", since))
        for kind in ("mid-snapshot", self.chance.choice(["kill", "exception", "hang", "freeze"])):
            since = len(self.events)
            self._blamed(self._inject(kind, 0)["pid"], since)
            (restored,) = self._wait(partial(self._restores, since))
            # A snapshot follows each checkpoint before the next step. So a checkpoint can be the newer of
            # the two only if no step has been committed since.
            most_lost = 2 if restored["event"] == "snapshot_restored" else 0
            assert restored["steps_discarded"] <= most_lost, restored
            self._lone_restores.append(restored)
            self.settle()
        self._resize(usual)

    def _restores(self, since):
        """A lone replica takes a checkpoint in place of its snapshot if the checkpoint is newer."""
        return self._named("snapshot_restored", since) + self._named("checkpoint_restored", since)

    def _lose_the_controller(self, replica):
        """A rank may die shortly before it, so that it dies in that recovery, or while there is none."""
        victim, since = self._trainers(replica)[-1], len(self.events)
        kind = self.chance.choices(list(CONTROLLER_KINDS), CONTROLLER_KINDS.values())[0]
        self._inject(kind, None)
        if self.chance.random() < 0.7:
            time.sleep(self.chance.random() / 2)
            self._killed.add(victim)
            os.kill(victim, signal.SIGKILL)
            self.faults["kill near a takeover"] += 1
            self._blamed(victim, since)
        self._wait(lambda: self._named("controller_replaced", since))
        self.settle()

    def _resize(self, replicas, victim=None):
        """A replica that stays may be killed while the others come or go."""
        since, leaving = len(self.events), self.replicas - replicas
        control.ask(self.run.run_dir, control.Scale(replicas))
        self.replicas = replicas
        self.faults["resize"] += 1
        if victim is not None and self.chance.random() < 0.5:
            self._blamed(self._inject("kill", victim)["pid"], since)
        self._wait(lambda: len(self._named("allocation_released", since)) >= leaving)
        self.settle()

    def _trainers(self, replica, since=0):
        """The pids of the ranks that this replica has had, oldest first. A standby is not among them."""
        self._read()
        ranks = [each for each in self._named("child_started", since) if "/trainers/" in each["path"]]
        return [each["pid"] for each in ranks if each["replica"] == replica]

    def _kill_the_next(self, replica, since):
        self._killed.add(pid := self._wait(partial(self._trainers, replica, since))[0])
        os.kill(pid, signal.SIGKILL)
        self.faults["restart"] += 1

    def machinery(self):
        """Memory and descriptors of the controller and the agents, by pid."""
        agents = [each for each in marked_processes() if each.name() == "otp-agent"]
        controller = self.run.process
        if self._is_detached:
            controller = psutil.Process(self.run.controller_pid)
        return {
            each.pid: (each.memory_info().rss, each.num_fds())
            for each in [psutil.Process(controller.pid), *agents]
        }

    def play(self, count):
        self.settle()
        early = None
        while self.faults.total() < count - 1:
            self.strike()
            early = early or (self.faults.total() >= count / 4 and self.machinery())
        late = self.machinery()
        self._end()
        self._check_journal()
        drifted = {each["pid"] for each in self._named("fault_injected") if each["kind"] == "drift"}
        is_every_step = isinstance(self.sync, EveryStep)
        probes.assert_synced_is_bit_equal(self.run.folder, inner=is_every_step, drifted=drifted)
        for pid in late.keys() & (early or {}).keys():
            assert late[pid][0] - early[pid][0] < _MORE_BYTES, f"pid {pid} grew: {early[pid]}, {late[pid]}"
            # A standby that is still starting holds fewer than one that is parked.
            assert late[pid][1] - early[pid][1] <= _MORE_DESCRIPTORS + 12 * ("standby" in self.name)
        wait_for(lambda: not marked_processes(), timeout=15)
        assert not [*self.run.folder.glob("shm/*"), *filter(Path.is_socket, self.run.folder.rglob("*"))]
        if self.sync == EXACT:
            assert_equals_a_clean_run(self.run.folder, self._loop, self.ranks)

    def _end(self):
        if self.ranks == 1 and self.chance.random() < 0.5:
            (self.run.folder / "armed-last step").touch()
            (self.run.folder / "enough").touch()
            self.faults["last step"] += 1
        else:
            replica = self.chance.randrange(self.replicas)
            self._killed.add(pid := self._trainers(replica)[-1])
            control.ask(self.run.run_dir, control.Stop())
            time.sleep(self.chance.random() / 20)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            self.faults["shutdown"] += 1
        self.run.wait()
        self._read()

    def _check_journal(self):
        faults, struck = self._named("fault_injected"), probes.notes(self.run.folder, "struck")
        guilty = {each["pid"] for each in faults if each["kind"] not in HARMLESS}
        guilty |= self._killed | {each["pid"] for each in struck}
        blamed = {each["culprit"].get("pid") for each in self._named("incident")}
        assert {each["pid"] for each in struck if each["moment"] != "last step"} <= blamed
        hostless = {each.get("replica") for each in faults if each["kind"] == "agent"}
        for incident in self._named("incident"):
            is_host = incident["cause"]["kind"] == "lost_host" and incident["replica"] in hostless
            assert is_host or incident["culprit"]["pid"] in guilty, f"an innocent is blamed: {incident}"
        steps = {}
        for event in self.events:
            if event in self._lone_restores:
                steps.clear()
            elif event["event"] == "checkpoint_restored":
                # Only replica 0 may read one, to run the code after the loop once training is over.
                final = self._named("job_finished")[0]["step"]
                assert (event["replica"], event["step"]) == (0, final), f"the whole job restarted: {event}"
            elif event["event"] == "snapshot_restored":
                assert self.faults["mid-snapshot"], f"the whole job restarted: {event}"
                steps.clear()
            elif event["event"] == "step_committed":
                assert event["step"] >= steps.get(event["replica"], 0), f"a step went back: {event}"
                steps[event["replica"]] = event["step"]
        saves = [event["step"] for event in self._named("checkpoint_saved")]
        assert max(saves) == max(steps.values()) and not self._named("checkpoint_failed")
        assert not self._named("events_dropped")

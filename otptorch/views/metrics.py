"""`otptorch metrics`: the fold, for Prometheus."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from otptorch.journal import events
from otptorch.journal.state import RunState
from otptorch.views.lines import one_line

_Samples = Mapping[Any, float | None]  # By the tuple of label values.


def _family(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"otptorch_{name}", text, labels=labels)
    for values, sample in samples.items():
        if sample is not None:
            family.add_metric([one_line(value) for value in values], sample)
    return family


def _families(run: RunState) -> Iterator[Metric]:
    causes: Counter[tuple[str, ...]] = Counter()
    for repeats in run.stories.repeats.values():
        cause = repeats.first.cause
        causes["other" if repeats.is_mixed or not cause else str(cause.__struct_config__.tag),] += (
            repeats.count
        )
    for name, text, value in (
        ("live", "1 while the run's controller is alive.", run.is_live),
        ("last_event_timestamp_seconds", "When the journal was last written.", run.now),
        ("restarts_total", "Restarts that supervisors decided.", run.counts[events.RestartDecided]),
        ("heals_total", "Replicas healed from a peer.", run.counts[events.HealFinished]),
        ("steps_discarded_total", "Steps lost to failures.", run.steps_discarded),
        ("checkpoints_failed_total", "Saves that failed.", run.counts[events.CheckpointFailed]),
        ("events_dropped_total", "Events that the disk did not take.", run.events_dropped),
    ):
        yield _family(name, text, [], {(): value})
    status = run.status or ("running" if run.is_live else "unknown")
    yield _family("run_info", "The run.", ["name", "run_id", "status"], {(run.name, run.run_id, status): 1})
    yield _family("incidents_total", "Incidents, by the kind of their cause.", ["cause"], causes)
    hosts: _Samples = {(host,): failures for host, failures in run.stories.hosts.items()}
    yield _family("host_failures_total", "Failures that began on a host.", ["host"], hosts)
    slow: _Samples = {(path,): each.waited for path, each in run.slow.items()}
    yield _family("slow_seconds_total", "Time that others waited for a slow rank.", ["path"], slow)
    budgets = {(n.path,): n.restarts_used(run.end) for n in run.nodes.values() if n.max_restarts is not None}
    yield _family("restarts_used", "Restarts that count against a supervisor's budget.", ["path"], budgets)
    yield from _job_families(run)


def _job_families(run: RunState) -> Iterator[Metric]:
    # Not `job`, which is Prometheus's own label.
    jobs = [((path,), job) for path, job in run.jobs.items()]
    for name, text, samples in (
        ("step", "The last committed step.", {key: job.step for key, job in jobs}),
        ("loss", "The replicas' mean loss.", {key: job.loss for key, job in jobs}),
        ("replicas", "Replicas in the job.", {key: len(job.lanes) for key, job in jobs}),
        ("participants", "Replicas in the quorum.", {key: len(job.participants) for key, job in jobs}),
        (
            "goodput_ratio",
            "The share of time in kept steps.",
            {key: job.goodput(run.end) for key, job in jobs},
        ),
        (
            "last_sync_timestamp_seconds",
            "When it last committed.",
            {key: job.committed_at for key, job in jobs},
        ),
        ("checkpoint_step", "The last saved step.", {key: job.saved_step for key, job in jobs}),
    ):
        yield _family(name, text, ["path"], samples)
    spent = {(*key, name): each for key, job in jobs for name, each in job.seconds(run.end).items()}
    yield _family("replica_seconds", "What the replicas' time went into.", ["path", "activity"], spent)


class _Collector(Collector):
    def __init__(self, latest: Callable[[], RunState]) -> None:
        self._latest = latest
        self._lock = threading.Lock()  # Each scrape has a thread of its own.

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(_families(self._latest()))


def _registry(latest: Callable[[], RunState]) -> CollectorRegistry:
    (registry := CollectorRegistry()).register(_Collector(latest))
    return registry


def exposition(run: RunState) -> bytes:
    return generate_latest(_registry(lambda: run))


def serve(latest: Callable[[], RunState], address: str, port: int) -> tuple[int, threading.Thread]:
    """Each scrape reads what is new in the journal. Returns the port, and the server's thread."""
    server, thread = start_http_server(port, address, _registry(latest))
    return server.server_port, thread

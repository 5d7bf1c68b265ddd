"""`otptorch metrics`: the fold, for Prometheus."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from otptorch.journal import events
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views.display.lines import one_line

# Each sample is under the tuple of its label values. One that is None is not known yet, and is left out.
_Samples = Mapping[Any, float | None]


def _family(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    """A counter if its name ends in `_total`, as Prometheus has it, and otherwise a gauge."""
    family: CounterMetricFamily | GaugeMetricFamily
    if name.endswith("_total"):
        family = CounterMetricFamily(f"otptorch_{name}", text, labels=labels)
    else:
        family = GaugeMetricFamily(f"otptorch_{name}", text, labels=labels)
    for values, sample in samples.items():
        if sample is not None:
            family.add_metric([one_line(value) for value in values], sample)
    return family


def _incidents_by_cause(run: RunState) -> _Samples:
    """Counted from the groups, since those cover the whole run and `run.incidents` only the latest."""
    counts: Counter[tuple[str]] = Counter()
    for group in run.incident_log.groups.values():
        kind = "other"
        if group.first.cause and not group.is_mixed:
            kind = str(group.first.cause.__struct_config__.tag)
        counts[(kind,)] += group.count
    return counts


def _status(run: RunState) -> str:
    if run.status:
        return run.status
    if run.is_live:
        return "running"
    return "unknown"


def _families(run: RunState) -> Iterator[Metric]:
    """Every metric. Their names and labels are public, since users' alerts and dashboards depend on them."""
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
    info = {(run.name, run.run_id, _status(run)): 1}
    yield _family("run_info", "The run.", ["name", "run_id", "status"], info)
    causes = _incidents_by_cause(run)
    yield _family("incidents_total", "Incidents, by the kind of their cause.", ["cause"], causes)
    hosts: _Samples = {(host,): failures for host, failures in run.incident_log.failures_by_host.items()}
    yield _family("host_failures_total", "Failures that began on a host.", ["host"], hosts)
    slow: _Samples = {(path,): each.waited for path, each in run.slow.items()}
    yield _family("slow_seconds_total", "Time that others waited for a slow rank.", ["path"], slow)
    supervisors = [node for node in run.nodes.values() if node.max_restarts is not None]
    budgets = {(node.path,): node.restarts_used(run.end) for node in supervisors}
    yield _family("restarts_used", "Restarts that count against a supervisor's budget.", ["path"], budgets)
    yield from _job_families(run)


def _job_families(run: RunState) -> Iterator[Metric]:
    """A job's label is `path`, since Prometheus sets `job` itself."""

    def for_each_job(name: str, text: str, measure: Callable[[JobState], float | None]) -> Metric:
        return _family(name, text, ["path"], {(path,): measure(job) for path, job in run.jobs.items()})

    yield for_each_job("step", "The last committed step.", lambda job: job.step)
    yield for_each_job("loss", "The replicas' mean loss.", lambda job: job.loss)
    yield for_each_job("replicas", "Replicas in the job.", lambda job: len(job.replicas))
    yield for_each_job("participants", "Replicas in the quorum.", lambda job: len(job.participants))
    yield for_each_job("goodput_ratio", "The share of time in kept steps.", lambda job: job.goodput(run.end))
    yield for_each_job("last_sync_timestamp_seconds", "When it last committed.", lambda job: job.committed_at)
    yield for_each_job("checkpoint_step", "The last saved step.", lambda job: job.saved_step)
    spent = {}
    for path, job in run.jobs.items():
        for activity, seconds in job.seconds(run.end).items():
            spent[path, activity] = seconds
    yield _family("replica_seconds", "What the replicas' time went into.", ["path", "activity"], spent)


class _Collector(Collector):
    """Gives the metrics of the run that `latest` returns, at each scrape."""

    def __init__(self, latest: Callable[[], RunState]) -> None:
        self._latest = latest
        self._lock = threading.Lock()  # Each scrape has a thread of its own.

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(_families(self._latest()))


def _registry(latest: Callable[[], RunState]) -> CollectorRegistry:
    """A registry of our own, since the default one would add this process's metrics to the run's."""
    registry = CollectorRegistry()
    registry.register(_Collector(latest))
    return registry


def exposition(run: RunState) -> bytes:
    """All the metrics once, in Prometheus's text format."""
    return generate_latest(_registry(lambda: run))


def serve(latest: Callable[[], RunState], address: str, port: int) -> tuple[int, threading.Thread]:
    """Each scrape reads what is new in the journal. Returns the port, and the server's thread."""
    server, thread = start_http_server(port, address, _registry(latest))
    return server.server_port, thread

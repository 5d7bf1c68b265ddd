"""What has been promised: a journal of format 1 stays readable, and no field or attribute goes away."""

import json
import shutil
from typing import get_args

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from docs.hooks import generated
from otptorch.journal import causes, events, read_events, read_runs
from tests.support import ROOT

SAMPLE = ROOT / "tests/data/journal-v1"
PUBLIC = {
    "run": "run_id name status is_live started end jobs incidents steps_discarded failing_hosts",
    "job": "step loss participants goodput seconds",
    "incident": "number at culprit cause injected recovered_at cost steps_discarded",
}


def test_no_field_has_gone_and_none_is_newly_required():
    kinds = {"party": causes.Party, "every event": events.Event}
    kinds |= {f"event {name}": kind for name, kind in events.EVENT_TYPES.items()}
    kinds |= {f"cause {kind.__struct_config__.tag}": kind for kind in get_args(causes.Cause)}
    for name, pinned in json.loads((SAMPLE / "fields.json").read_text()).items():
        fields = msgspec.structs.fields(kinds[name])
        assert set(pinned.replace("?", "").split()) <= {field.encode_name for field in fields}, name
        assert {field.encode_name for field in fields if field.required} <= set(pinned.split()), name


def test_it_opens_whole():
    lines = (SAMPLE / "events.jsonl").read_bytes().splitlines()
    assert len(lines) == 117
    for line, event in zip(lines, read_events(SAMPLE), strict=True):
        written, read = json.loads(line), json.loads(msgspec.json.encode(event))
        assert {name: read.get(name) for name in written} == written


def test_the_public_attributes_are_those_of_the_manual():
    names = generated.public_names("otptorch.journal")
    classes = {"run": "RunState", "job": "jobs.JobState", "incident": "incidents.IncidentState"}
    for owner, name in classes.items():
        assert sorted(names[f"otptorch.journal.{name}"]) == sorted(PUBLIC[owner].split())


def test_the_public_attributes_hold_its_facts():
    (run,) = read_runs(SAMPLE)
    assert (run.run_id, run.name, run.status, run.is_live) == (
        "20261226-013718-e638",
        "job",
        "stopped",
        False,
    )
    assert (round(run.end - run.started, 1), run.steps_discarded, run.failing_hosts()) == (25.8, 7, [])
    job = run.jobs["job"]
    assert (job.step, round(job.loss, 3), job.participants) == (115, 0.141, [0, 1])
    assert (round(job.goodput(run.end), 2), round(job.seconds(run.end)["stalled"])) == (0.67, 4)
    assert [
        (each.number, each.culprit.replica, type(each.cause), each.injected, each.steps_discarded)
        for each in run.incidents
    ] == [
        (1, 1, causes.Signalled, "kill", 3),
        (2, 0, causes.Raised, None, 0),
        (3, 1, causes.Hung, "hang", 0),
        (4, 1, causes.LostHost, "agent", 4),
    ]
    hang = run.incidents[2]
    assert (round(hang.recovered_at - hang.at, 1), round(hang.cost)) == (0.8, 9)


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        (
            "why",
            [
                "job was stopped after 25.8 s",
                "4 incidents (3 injected) cost 12.0 s of replica time and 7 steps. It recovered from all",
                "replica-1 rank 0 on n1 (pid 9446) hung for 4.0 s [injected: hang]",
                'sabotage.py", line 70 in strike',
                "job/replica-1 gave up: trainers needs new hosts",
                "healed from replica-0 at step 95 (8.0 KiB over tcp)",
            ],
        ),
        ("why 2", ["raised KeyError: 'no such shard'", "line 12, in trouble", "│ looking for shard 7"]),
        ("tree", ["job stopped 1 1 of 8", "replica-0 stopped n1 1 1 of 3 in 600 s", "0 finished n1 9742 4"]),
        (
            "top",
            ["Step 115, loss 0.407 -> 0.141, last checkpoint at step 115, goodput 67.1%", "back in 1.21 s"],
        ),
        ("logs --level error", ["logged job/replica-0/trainers/0 attempt=1 shard 7 is missing"]),
        ("logs --output --replica 0", ["[job/replica-0/trainers/0 #1] looking for shard 7"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_text_view_tells_its_facts(view, words, facts):
    name, *rest = words.split()
    shown = " ".join(view(name, SAMPLE, *rest).split())
    assert [fact for fact in facts if fact not in shown] == [] and not view.errors


def test_the_metrics_count_its_facts(view):
    families = text_string_to_metric_families(view("metrics", SAMPLE, "--once"))
    values = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert values["otptorch_step", "job"] == values["otptorch_checkpoint_step", "job"] == 115
    assert values["otptorch_restarts_total",] == values["otptorch_heals_total",] == 4
    for cause in ("signal", "exception", "hang", "lost_host"):
        assert values["otptorch_incidents_total", cause] == 1


def test_the_report_shows_its_facts(view, tmp_path):
    view("report", shutil.copytree(SAMPLE, tmp_path / "run"))
    page = (tmp_path / "run/report.html").read_text()
    for fact in ("<b>115</b>", "<b>67.1%</b>", "0.407 → 0.141", 'id="incident-4"', "What each replica did"):
        assert fact in page

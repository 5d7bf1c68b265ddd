"""Keeps the manual and the code in step."""

import re
from typing import get_args

import pytest

from otptorch.cli.run import load_spec
from otptorch.journal import causes, events
from tests.support import ROOT

README = (ROOT / "README.md").read_text()


def test_every_event_and_cause_is_documented_with_its_fields():
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", (ROOT / "docs/journal.md").read_text(), re.MULTILINE)
    documented = {
        name: set(re.findall(r"`(\w+)`", fields)) for name, fields in rows if name not in ("event", "kind")
    }
    common = set(events.Event.__struct_fields__)
    actual = {name: set(kind.__struct_fields__) - common for name, kind in events.EVENT_TYPES.items()}
    actual |= {kind.__struct_config__.tag: set(kind.__struct_fields__) for kind in get_args(causes.Cause)}
    assert documented == actual


def test_the_readmes_diff_is_that_of_the_examples():
    before, after = (
        {line for line in (ROOT / "examples" / name).read_text().splitlines() if "import " not in line}
        for name in ("plain_loop.py", "fault_tolerant_loop.py")
    )
    diff = re.search(r"```diff\n(.*?)```", README, re.DOTALL)[1].splitlines()
    assert {line[1:] for line in diff if line[0] == "+"} == after - before
    assert {line[1:] for line in diff if line[0] == "-"} == before - after


def test_the_readmes_spec_is_valid(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "spec.py").write_text(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
    assert load_spec(str(tmp_path / "spec.py")).ranks == 4


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

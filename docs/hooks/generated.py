"""A MkDocs hook that fills in the parts of the reference that come from the code.

A page asks for a part with a line such as `<!-- generated: events -->`. The name of a package, as in
`<!-- generated: otptorch.cluster -->`, asks for the docstrings of its public names.
"""

import argparse
import inspect
import json
import pkgutil
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec

from otptorch.cli import make_parser
from otptorch.journal import causes, events

# The list of public names. A test holds the code to it.
PUBLIC = Path(__file__).parents[2] / "tests/data/public.txt"
# Public classes that a package returns but does not export.
HANDED_OUT = {"otptorch.journal": ["jobs.JobState", "incidents.IncidentState"]}


def table_of(heading: str, kinds: Iterable[type[msgspec.Struct]], shared_fields: tuple[str, ...]) -> str:
    """A row for each kind of event or cause, with its own fields and its docstring."""
    rows = [f"| {heading}, and class | Fields | Meaning |", "|---|---|---|"]
    for kind in kinds:
        fields = ", ".join(f"`{name}`" for name in kind.__struct_fields__ if name not in shared_fields)
        meaning = " ".join((kind.__doc__ or "").split())
        rows.append(f"| `{kind.__struct_config__.tag}`<br>`{kind.__name__}` | {fields} | {meaning} |")
    return "\n".join(rows)


def help_of_commands() -> str:
    (commands,) = [each for each in make_parser()._actions if isinstance(each, argparse._SubParsersAction)]
    sections = []
    for name, parser in commands.choices.items():
        # Without a width, argparse would use that of whichever terminal builds the site.
        parser.formatter_class = partial(parser.formatter_class, width=100)
        sections.append(f"## {name}\n\n```text\n{parser.format_help()}```")
    return "\n\n".join(sections)


def public_names(package: str) -> dict[str, list[str]]:
    """The full name of each public class and function of a package, with its public members."""
    lines = PUBLIC.read_text().partition("\n# Events")[0]
    listed = re.findall(r"^(?:class |async )?([\w.]+)", lines, re.MULTILINE)

    def members_of(owner: str) -> list[str]:
        return [name.rpartition(".")[2] for name in listed if name.rpartition(".")[0] == owner]

    found = {f"{package}.{name}": members_of(f"{package}.{name}") for name in members_of(package)}
    for name in HANDED_OUT.get(package, ()):
        found[f"{package}.{name}"] = members_of(name.rpartition(".")[2])
    return found


def docstrings_of(package: str) -> str:
    """Directives for mkdocstrings."""
    directives = []
    for name, members in public_names(package).items():
        thing = pkgutil.resolve_name(name)
        if inspect.ismodule(thing):
            continue
        # A field has no docstring of its own. Its class's docstring describes it.
        shown = [member for member in members if has_docstring(getattr(thing, member, None))]
        options = {
            "members": shown,
            "inherited_members": shown,
            "merge_init_into_class": f"class {name}(" in PUBLIC.read_text(),
        }
        directives.append(f"::: {name}\n    options: {json.dumps(options)}")
    return "\n\n".join(directives)


def has_docstring(member: object) -> bool:
    return (inspect.isroutine(member) or isinstance(member, property)) and bool(member.__doc__)


def part(name: str) -> str:
    match name:
        case "events":
            return table_of("`event`", events.EVENT_TYPES.values(), events.Event.__struct_fields__)
        case "causes":
            return table_of("`kind`", get_args(causes.Cause), ())
        case "commands":
            return help_of_commands()
        case _:
            return docstrings_of(name)


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"^<!-- generated: (\S+) -->$", lambda line: part(line[1]), markdown, flags=re.MULTILINE)

"""Pins what is public to tests/data/public.txt. `python -m tests.test_public` writes that file anew.

The packages' `__all__`, the events and the commands are all listed. A class's constructor and members are
listed only by choice: to promise one, describe it in a docstring, add a line with its name, and write anew.
"""

import argparse
import dataclasses
import difflib
import dis
import inspect
import pkgutil
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import Unpack, get_args, get_origin

from docs.hooks import generated
from otptorch import Child
from otptorch.cli import make_parser
from otptorch.journal import causes, events
from tests.support import ROOT

PINNED = ROOT / "tests/data/public.txt"
HEADER = """\
# What otptorch promises. Anything else may change, whether or not its name begins with an underscore.
# A class without parentheses has no public constructor. After "is" come its public bases.
# A class without a package is one that you are handed, and do not import. tests/test_public.py writes this.
"""
PACKAGES = ["otptorch", "otptorch.training", "otptorch.cluster", "otptorch.journal"]
HANDED_OUT = {
    "otptorch.actors.buffer": ["BlockingBuffer"],
    "otptorch.actors.calls": ["BlockingEndpoint"],
    "otptorch.journal.jobs": ["JobState"],
    "otptorch.journal.incidents": ["IncidentState"],
    "otptorch.native.gpu.cuda_collectives": ["Communicator", "Library"],
    "otptorch.native.gpu.cuda_driver": ["Context", "Device", "Driver", "Event", "Memory", "Stream"],
}
WIDTH = 110


def find(name):
    home = [module for module, names in HANDED_OUT.items() if name.partition(".")[0] in names]
    return pkgutil.resolve_name(".".join([*home, name]))


def has_field(cls, name):
    """Whether its instances get this attribute."""
    for base in cls.__mro__:
        init = vars(base).get("__init__")
        steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
        stored = [step.argval for step in steps if step.opname == "STORE_ATTR"]
        if name in [*stored, *inspect.get_annotations(base)]:
            return True
    return False


def show_default(value):
    return "sys.executable" if value == sys.executable else repr(value)


def parameters(function):
    """Without annotations, which each version of Python prints in its own way."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f"{f.default_factory.__name__}()" for f in fields if callable(f.default_factory)}
    words, previous = [], None
    for one in inspect.signature(function).parameters.values():
        if one.name == "self":
            continue
        if previous == one.POSITIONAL_ONLY != one.kind:
            words.append("/")
        if one.kind == one.KEYWORD_ONLY and previous not in (one.KEYWORD_ONLY, one.VAR_POSITIONAL):
            words.append("*")
        previous = one.kind
        if one.kind == one.VAR_KEYWORD and get_origin(one.annotation) is Unpack:
            known = inspect.signature(Child).parameters
            for key in get_args(one.annotation)[0].__annotations__:
                words.append(f"{key}={known[key].default!r}" if key in known else f"{key}=...")
        elif one.default is one.empty:
            words.append(str(one.replace(annotation=one.empty)))
        else:
            words.append(f"{one.name}={made.get(one.name) or show_default(one.default)}")
    return words


def entry(head, words=None, tail=""):
    if words is None:
        return head + tail
    line = f"{head}({', '.join(words)}){tail}"
    return line if len(line) <= WIDTH else "\n    ".join([f"{head}(", *words]) + f"\n    ){tail}"


def public_bases(cls, classes):
    for base in cls.__bases__:
        if base in classes:
            yield classes[base]
        elif base.__module__ in ("builtins", "collections.abc") and base is not object:
            yield base.__name__
        elif base.__module__.startswith("otptorch."):
            yield from public_bases(base, classes)


def describe(name, with_constructor, classes):
    """Raises AttributeError if there is no such thing."""
    owner, _, member = name.rpartition(".")
    if owner and inspect.isclass(cls := find(owner)) and has_field(cls, member):
        return name
    thing = find(name)
    if inspect.isclass(thing):
        bases = ", ".join(public_bases(thing, classes))
        words = parameters(thing) if with_constructor else None
        return entry(f"class {name}", words, f" is {bases}" if bases else "")
    if get_origin(thing):
        choices = [getattr(choice, "__name__", repr(choice)) for choice in get_args(thing)]
        return f"{name} = {' | '.join(choices)}"
    if not callable(thing):
        return name
    is_async = inspect.iscoroutinefunction(thing) or inspect.isasyncgenfunction(thing)
    return entry(f"async {name}" if is_async else name, parameters(thing))


def listed(text):
    """Each name in the file's part about Python, and whether it has parentheses."""
    found = re.findall(r"^(?:class |async )?([\w.]+)(\(?)", text.partition("\n# Events")[0], re.MULTILINE)
    return {name: bool(parenthesis) for name, parenthesis in found}


def python_entries(text):
    names = {f"{package}.{name}": False for package in PACKAGES for name in import_module(package).__all__}
    names |= listed(text)
    classes = {}
    for name in names:
        with suppress(AttributeError):
            if inspect.isclass(thing := find(name)):
                classes[thing] = name

    def place(name):
        package = max((each for each in PACKAGES if name.startswith(f"{each}.")), key=len, default=None)
        return PACKAGES.index(package) if package and ".native." not in name else len(PACKAGES), name

    for name in sorted(names, key=place):
        with suppress(AttributeError):  # What is gone shows in the diff.
            yield describe(name, names[name], classes)


def record_entries():
    for kind in [*events.EVENT_TYPES.values(), *get_args(causes.Cause), causes.Party]:
        common = events.Event.__struct_fields__ if issubclass(kind, events.Event) else ()
        fields = "".join(f" .{field}" for field in kind.__struct_fields__ if field not in common)
        tag = f' "{kind.__struct_config__.tag}"' if kind.__struct_config__.tag else ""
        yield f"{kind.__module__}.{kind.__name__}{tag}{fields}"


def commands():
    return make_parser()._subparsers._group_actions[0].choices


def command_entries():
    for name, parser in sorted(commands().items()):
        yield f"otptorch {name}"
        for action in parser._actions:
            if argparse.SUPPRESS in (action.help, action.default):
                continue
            value = f"{{{','.join(action.choices)}}}" if action.choices else action.metavar or "VALUE"
            value = f"[{value}]" if action.nargs == "?" else value
            words = [*action.option_strings, *([] if action.nargs == 0 else [value])]
            has_default = action.nargs != 0 and action.default not in (None, [])
            yield f"    {' '.join(words)}" + (f" = {action.default}" if has_default else "")


def surface(text):
    parts = [*python_entries(text), "\n# Events and causes", *record_entries()]
    return "\n".join([HEADER, *parts, "\n# Commands", *command_entries(), ""])


def test_what_is_public_is_as_pinned():
    pinned = PINNED.read_text()
    diff = difflib.unified_diff(pinned.splitlines(), surface(pinned).splitlines(), lineterm="", n=1)
    changes = "\n".join(list(diff)[2:])
    assert not changes, (
        f"{changes}\n\nAn addition is fine: run `python -m tests.test_public`, and commit {PINNED.name}. "
        "A removal, a new name for something or a changed default breaks a promise: put it back."
    )


def test_the_manual_names_all_that_is_promised():
    """Those that the site takes from docstrings are left to tests/test_docs.py."""
    on_site = set()
    for package in PACKAGES:
        for name, members in generated.public_names(package).items():
            for owner in (name, name.rpartition(".")[2]):
                on_site |= {owner, *(f"{owner}.{member}" for member in members)}
    manual = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    rest = listed(PINNED.read_text()).keys() - on_site
    assert [name for name in rest if name.rpartition(".")[2] not in words] == []


if __name__ == "__main__":
    PINNED.write_text(surface(PINNED.read_text()))

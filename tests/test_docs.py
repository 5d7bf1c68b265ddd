"""Keeps the manual and the code in step, and runs the manual's examples."""

import ast
import dataclasses
import inspect
import itertools
import os
import pkgutil
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest.mock import AsyncMock, MagicMock

import pytest
import trio

import otptorch as otp
from docs.hooks import generated
from otptorch import cluster, training
from otptorch.cli import make_parser
from otptorch.cli.options import allocator
from otptorch.controller import control
from otptorch.controller.control import CONTROLLER_FAULTS
from otptorch.journal import causes, events
from otptorch.training.control.faults import KINDS
from tests.native.support import StandIn, build_stand_in
from tests.support import PATIENCE, ROOT
from tests.test_public import PACKAGES, commands
from tests.views.journals import MadeUp

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# Their examples start processes that import torch, or import a framework.
LONG = {"accelerate.md", "actors.md", "lightning.md", "monarch.md", "rdma.md", "transformers.md"}
FENCE = re.compile(r'^ *```(\w*)(?: title="([^"]*)")?\n(.*?)^ *```$', re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def test_what_comes_before_the_reference_is_under_10_000_words():
    pages = [page for page in PAGES if "reference" not in page.relative_to(ROOT).parts]
    words = {name_of(page): len(page.read_text().split()) for page in pages}
    assert "guides/slurm.md" in words and sum(words.values()) < 10_000, words


def test_a_reader_without_the_site_can_reach_every_page_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        page = waiting.pop()
        reached.add(page)
        waiting += {target for target in targets_in(page) if target.suffix == ".md"} - reached
    assert [name_of(page) for page in PAGES if page not in reached] == []


def test_the_table_of_faults_has_every_kind():
    table = (ROOT / "docs/reference/failures.md").read_text().partition("## Injecting faults")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert sorted(re.findall(r"`([\w-]+)`", first_cells)) == sorted([*KINDS, *CONTROLLER_FAULTS])


def public_things():
    """Each class and function that the site describes, with its public members."""
    for package in PACKAGES:
        for name, members in generated.public_names(package).items():
            thing = pkgutil.resolve_name(name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield name, thing, members


def test_docstrings_describe_every_public_name_and_member():
    missing = []
    for name, thing, members in public_things():
        if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):  # A dataclass makes that up.
            missing.append(name)
        for member in members:
            is_described = generated.has_docstring(getattr(thing, member, None))
            if not is_described and not re.search(rf"\b{member}\b", thing.__doc__ or ""):
                missing.append(f"{name}.{member}")
    assert missing == []


def test_docstrings_describe_every_setting_of_a_spec():
    missing = []
    for name, thing, _ in public_things():
        if dataclasses.is_dataclass(thing) and f"class {name}(" in generated.PUBLIC.read_text():
            text = "\n".join(base.__doc__ or "" for base in thing.__mro__)
            described = {*re.findall(r"^ +\**(\w+): ", text, re.MULTILINE), "options"}
            missing += [f"{name}({each}=)" for each in inspect.signature(thing).parameters.keys() - described]
    assert missing == []


def test_the_example_in_a_specs_docstring_makes_that_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()

    class Counter(otp.Actor):
        def __init__(self, start): ...

    async def poll(*paths): ...

    names = {**vars(cluster), **vars(training), "otp": SimpleNamespace(**vars(otp) | {"run": id})}
    names |= {"Counter": Counter, "children": [], "train": id, "feed": id, "poll": poll}
    specs = [thing for _, thing, _ in public_things() if dataclasses.is_dataclass(thing)]
    examples = [(spec, code) for spec in specs for _, _, code in FENCE.findall(spec.__doc__)]
    assert len(examples) > 15
    for spec, code in examples:
        assert f"{spec.__name__}(" in code
        exec(textwrap.dedent(code), dict(names))


def test_help_says_what_every_argument_of_a_command_means():
    arguments = [(name, action) for name, parser in commands().items() for action in parser._actions]
    bare = [(name, each.dest) for name, each in arguments if not each.help or each.help.startswith("default")]
    assert bare == []


def test_every_event_and_cause_has_a_docstring_for_the_manuals_table():
    page = generated.on_page_markdown((ROOT / "docs/reference/journal.md").read_text())
    meanings = dict(re.findall(r"^\| `(\w+)`<br>.*\| (.*) \|$", page, re.MULTILINE))
    kinds = [*events.EVENT_TYPES.values(), *get_args(causes.Cause)]
    assert [kind.__name__ for kind in kinds if not meanings[kind.__struct_config__.tag]] == []


def test_the_readmes_diff_is_that_of_the_examples():
    def is_other_import(line):
        return "import " in line and "otptorch" not in line

    before, after = (
        {line for line in (ROOT / "examples" / name).read_text().splitlines() if not is_other_import(line)}
        for name in ("plain_loop.py", "fault_tolerant_loop.py")
    )
    diff = re.search(r"```diff\n(.*?)```", README, re.DOTALL)[1].splitlines()
    assert {line[1:] for line in diff if line[0] == "+"} == after - before
    assert {line[1:] for line in diff if line[0] == "-"} == before - after


def targets_in(page):
    return [
        (page.parent / link).resolve() for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    """`make docs` checks their anchors too."""
    assert [target for target in targets_in(page) if not target.exists()] == []


def blocks(page, *languages):
    """Each is padded to its place in the page, so that an error gives the page's line."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3])
        for match in FENCE.finditer(text)
        if match[1] in languages
    ]


def commands_in(page):
    """The arguments of each `otptorch` in a page's scripts."""
    for line in "".join(blocks(page, "sh", "bash", "yaml")).replace("\\\n", " ").splitlines():
        if "otptorch " in line:
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for word in lexer:
                if Path(word).name == "otptorch":
                    yield list(itertools.takewhile(lambda word: set(word) - set("();<>|&"), lexer))


@pytest.mark.parametrize(
    "words", [words for page in PAGES for words in commands_in(page) if words], ids=" ".join
)
def test_a_command_in_the_manual_is_understood(words):
    options = make_parser().parse_args(words)
    assert callable(options.perform)
    if "on" in options:
        assert type(allocator(options)).__name__.lower() == options.on


# A page's prelude gives stand-ins for the names that its examples leave to the reader.


@asynccontextmanager
async def no_prelude(patch):
    yield {}


@asynccontextmanager
async def supervision(patch):
    async def fail_soon():
        await trio.sleep(0.05)
        raise OSError("a stand-in's failure")

    await trio.Path("tensorboard").write_text("#!/bin/sh\nexec sleep 600\n")
    await trio.Path("tensorboard").chmod(0o700)
    patch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    children = [otp.Worker("flaky", fail_soon)]
    async with otp.open_tree(otp.Supervisor("root", children, max_restarts=10_000)) as tree:
        yield {
            "feed": trio.sleep,
            "queue": 600,
            "evaluate": partial(print, "evaluated"),
            "train": signal.pause,
            "work": trio.sleep,
            "children": children,
            "tree": tree,
            "handle": tree["root/flaky"],
        }


@asynccontextmanager
async def actors(patch):
    import torch

    class Echo(otp.Actor):
        @otp.endpoint
        def add(self, n):
            return n

    counters = otp.Mesh("counters", Echo, shape={"gpus": 1})
    grid = otp.Mesh("grid", otp.Actor, shape={"rows": 2, "inner": 2}, distributed="cpu")
    async with otp.open_tree(otp.Supervisor("root", [counters, grid])) as tree:
        spec = otp.Supervisor("root", [counters])
        a, b = torch.ones(4, 6), torch.ones(6, 2)
        yield {"tree": tree, "spec": spec, "Sampler": Echo, "torch": torch, "a": a, "b": b}


@asynccontextmanager
async def inspection(patch):
    Path("runs").mkdir()
    journal = MadeUp(Path("runs/llama"), name="llama")
    journal.train(5)
    journal.failure(2)
    journal.finish()
    yield {"job": otp.Worker("job", trio.sleep_forever), "page_someone": print}


@asynccontextmanager
async def native(patch):
    import torch

    for name, value in StandIn(build_stand_in(Path.cwd()), Path.cwd()).env.items():
        patch.setenv(name, value)
    yield {"config": SimpleNamespace(dataloader=None), "tensor": torch.ones(4)}


@asynccontextmanager
async def loops(patch):
    """These are fragments. tests/training/test_everyday_loops.py runs whole loops of each kind."""
    import torch

    yield {
        "torch": torch,
        "replica": MagicMock(),
        "tree": {"root/job": AsyncMock()},
        **dict.fromkeys(("critic", "generator", "d_optimizer", "g_optimizer")),
        **dict.fromkeys(("loader", "model", "optimizer")),
    }


PRELUDES = {f"{prelude.__name__}.md": prelude for prelude in (supervision, actors, inspection, native, loops)}


def run_briefly(spec, *, run=otp.run, run_dir="run", on_event=None, **options):
    """`otp.run`, which lets a job train to its end, and stops any other tree once it has started."""

    def hear(event):
        if on_event:
            on_event(event)
        if (event.event, event.path) == ("child_started", spec.name):
            control.ask(Path(run_dir), control.Stop())

    is_job = isinstance(spec, training.TrainingJob)
    run(spec, run_dir=run_dir, on_event=on_event if is_job else hear, **options)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.long] if page.name in LONG else [])
        for page in PAGES
        if blocks(page, "python") and page != TUTORIAL
    ],
)
async def test_a_pages_python_runs(page, tmp_path, monkeypatch, no_leftovers):
    """Blocks run in order and share their names. One may await, and its `main` is run if it has one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(otp, "run", run_briefly)
    Path("train.py").touch()
    monkeypatch.setitem(sys.modules, "my_loop", SimpleNamespace(train=lambda replica: None))
    names = {"__name__": "__main__", "otp": otp}
    for package in (cluster, training):  # A fragment need not repeat these imports.
        names |= {name: value for name, value in vars(package).items() if name in package.__all__}
    with trio.fail_after(PATIENCE):
        async with PRELUDES.get(page.name, no_prelude)(monkeypatch) as stand_ins:
            for block in blocks(page, "python"):
                names |= stand_ins
                code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if code.co_flags & inspect.CO_COROUTINE:
                    await eval(code, names)
                else:
                    await trio.to_thread.run_sync(exec, code, names, abandon_on_cancel=True)
                if main := names.pop("main", None):
                    await main()


def save_tutorials_files(folder):
    for language, title, text in FENCE.findall(TUTORIAL.read_text()):
        if language == "python":
            (folder / title).write_text(text)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch, no_leftovers):
    """A command with a title needs something else first. tests/cluster/test_slurm.py runs the last one."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On a busy machine, more only wait for each other.
    save_tutorials_files(tmp_path)
    printed = {}
    for language, title, command in FENCE.findall(TUTORIAL.read_text()):
        if language == "sh" and not title:
            words = shlex.split(command)
            done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
            print("$", command, done.stdout, done.stderr)
            assert done.returncode == 0
            subject = next((word for word in words if word.endswith(".py")), words[1])
            printed[subject] = done.stdout + done.stderr

    def last_number(subject, label):
        return float(re.findall(rf"{label} (\S+)", printed[subject])[-1])

    plain, first, killed = (last_number(f"{name}.py", "add up to") for name in ("plain", "first", "killed"))
    assert plain != first == killed
    assert "replica-1 healed from" in printed["killed.py"] and "was killed by SIGKILL" in printed["why"]
    # Each is rounded to four places.
    exported = last_number("use.py", "held-out loss")
    assert exported == pytest.approx(last_number("full.py", "held-out loss"), abs=1.5e-4) and exported < 1


def examples_without_a_test():
    tests = "".join(test.read_text() for test in ROOT.glob("tests/*/test_*.py"))
    return [path.name for path in sorted(ROOT.glob("examples/*.py")) if f'{path.name}"' not in tests]


@pytest.mark.long
@pytest.mark.parametrize("name", examples_without_a_test())
def test_an_example_that_no_other_test_runs_ends_well(name, tmp_path, monkeypatch, no_leftovers):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On a busy machine, more only wait for each other.
    argv = [sys.executable, ROOT / "examples" / name]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr

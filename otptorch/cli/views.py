"""`otptorch tree`, `logs`, `why`, `top`, `report` and `metrics`: views of a run folder.

A view that needs rich, Matplotlib or an HTTP server is imported by its own command, so that no other waits.
"""

import argparse
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, get_args

from otptorch.cli.options import Commands, add_existing_run_dir
from otptorch.controller import control
from otptorch.journal import JournalError, events
from otptorch.journal.query import Filter, follow_run
from otptorch.journal.reader import Reader
from otptorch.journal.state import History, RunState
from otptorch.tree.checks import check_choice, check_count, check_seconds
from otptorch.tree.exits import SpecError
from otptorch.views import logs, summary
from otptorch.views.display.lines import StyledLine, one_line, show
from otptorch.views.display.terminal import width_of
from otptorch.views.formatting import some

# So many damaged lines are reported one by one.
_DAMAGE_TOLD = 5
# The seconds in each unit of an age, such as 15m.
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_to(commands: Commands) -> None:
    def command(
        name: str, perform: Callable[[argparse.Namespace], None], text: str, *, has_run: bool = True
    ) -> Callable[..., Any]:
        """Adds a command, and returns its `add_argument`. With `has_run`, it takes --run."""
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(perform=perform)
        add_existing_run_dir(parser)
        if has_run:
            parser.add_argument("--run", metavar="ID", help="one of the folder's runs: its id, or part of it")
        return parser.add_argument

    add = command("why", _why, "tell what broke, where, and what it cost")
    add("number", type=int, nargs="?", metavar="NUMBER", help="tell this incident in full")
    add("--all", action="store_true", help="tell every incident, or with --stacks every frame")
    add("--stacks", action="store_true", help="show where each process of a live run is now")

    add = command("tree", _tree, "show the supervision tree")
    add("--all", action="store_true", help="list every child, however many")

    add = command("logs", _logs, "show a run's events, or what its processes wrote")
    add("--path", metavar="PATH", help="this child and all below it; may be a glob")
    add(
        "--event",
        action="append",
        default=[],
        metavar="NAMES",
        help="only these, such as incident,heal_finished",
    )
    add("--level", choices=get_args(events.Level), default="info", help="only this level and above")
    for name in ("replica", "rank", "attempt"):
        add(f"--{name}", type=int, metavar="N", help=f"only this {name}")
    add("--host", metavar="NAME", help="only this host")
    add(
        "--since",
        type=_moment,
        metavar="TIME",
        help="ISO 8601, local unless it has a zone; or an age: 90s, 8h",
    )
    add("--until", type=_moment, metavar="TIME", help="as for --since")
    add("-n", "--tail", type=int, metavar="N", help="only the last N, of each attempt with --output")
    add("-f", "--follow", action="store_true", help="go on until the run ends")
    add("--json", action="store_true", help="one JSON object a line")
    add("--output", action="store_true", help="the processes' stdout and stderr, in place of events")

    add = command("top", _top, "watch a live run; q quits", has_run=False)
    add("--every", type=float, default=1, metavar="SECONDS", help="redraw this often (default: 1)")

    add = command("report", _report, "write a run's charts and incidents to one HTML file")
    add("--compare", type=Path, action="append", default=[], metavar="OTHER_RUN", help="draw its loss too")
    add("-o", "--out", type=Path, metavar="FILE", help="where to write (default: RUN_DIR/report.html)")

    add = command("metrics", _metrics, "serve a run's metrics to Prometheus", has_run=False)
    add("--port", type=int, default=9464, metavar="N", help="0 takes a free one (default: 9464)")
    add("--address", default="127.0.0.1", help="where to listen, with no authentication (default: 127.0.0.1)")
    add("--once", action="store_true", help="print them and exit")


def _moment(text: str) -> datetime:
    """The value of --since or --until, which is a time or an age."""
    age = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)
    try:
        if age:
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _UNITS[age[2]])
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time. Write one like 2026-03-01T02:30, or an age like 90s, 15m, 8h or 2d"
        ) from None


def _reader(folder: Path) -> Reader:
    """A reader that tells of the first few damaged lines on standard error."""
    told = 0

    def damaged(message: str) -> None:
        nonlocal told
        told += 1
        if told <= _DAMAGE_TOLD:
            print(f"otptorch: {one_line(message)}", file=sys.stderr)
        elif told == _DAMAGE_TOLD + 1:
            print("otptorch: More lines are damaged, and are skipped in silence.", file=sys.stderr)

    return Reader(folder, damaged)


def _choose(runs: list[RunState], wanted: str | None) -> RunState:
    """The one run whose id contains `wanted`, or by default the latest."""
    if wanted is None:
        return runs[-1]
    found = [run for run in runs if wanted in run.run_id]
    if len(found) != 1:
        ids = some([run.run_id for run in reversed(runs)], 20)
        raise JournalError(f"--run {wanted} fits {len(found)} runs. This folder has: {ids}.")
    return found[0]


def _why(options: argparse.Namespace) -> None:
    from otptorch.views import why

    folder = options.run_dir
    if options.stacks:
        _stacks(options)
        return
    runs = History(_reader(folder)).refresh()
    run = _choose(runs, options.run)
    if options.number is None:
        lines = why.overview(run, runs, folder, every=options.all, width=width_of(sys.stdout))
    else:
        incident = why.find(run, options.number)
        last_output = logs.last_output(folder, run, incident.culprit.path, incident.attempt, 10)
        lines = why.in_full(run, incident, last_output)
    show(lines, sys.stdout)


def _stacks(options: argparse.Namespace) -> None:
    """Unlike the other views, this asks the live controller, since the journal has no present stacks."""
    from otptorch.views import why

    stacks = control.stacks(options.run_dir)
    if stacks:
        show(why.stacks(stacks, limit=None if options.all else 16), sys.stdout)
    else:
        show([StyledLine("No Python process is running.")], sys.stdout)


def _tree(options: argparse.Namespace) -> None:
    from otptorch.views.tree import tree

    run = _choose(History(_reader(options.run_dir)).refresh(), options.run)
    siblings = None if options.all else 16
    show([summary.headline(run), StyledLine(), *tree(run, siblings=siblings)], sys.stdout)


def _logs(options: argparse.Namespace) -> None:
    names = [name.strip() for names in options.event for name in names.split(",")]
    for name in names:
        check_choice("logs", "--event", name, events.EVENT_TYPES)
    check_count("logs", "--tail", options.tail or 0, least=0)
    if options.output and (names or options.level != "info" or options.since or options.until):
        raise SpecError(
            "logs: output has no events, levels or times. Choose it by --path, --rank or --attempt."
        )
    history = History(_reader(options.run_dir))
    # Events come from all of the folder's runs unless one is named. Output is always that of one run.
    run = None
    if options.output or options.run:
        run = _choose(history.refresh(), options.run)
    fields = ("path", "level", "replica", "rank", "host", "attempt", "since", "until")
    wanted = Filter(
        kinds=tuple(events.EVENT_TYPES[name] for name in names),
        run_id=run.run_id if run else None,
        **{field: getattr(options, field) for field in fields},
    )
    if run and options.output:
        lines = logs.output(
            history, run, wanted, tail=options.tail, follow=options.follow, as_objects=options.json
        )
        show(lines, sys.stdout, at_once=options.follow)
    else:
        _show_events(options, wanted)


def _show_events(options: argparse.Namespace, wanted: Filter) -> None:
    """Shows what is in the journal, cut to --tail, and with --follow then each new event."""
    form = logs.as_json if options.json else logs.as_text
    reader = _reader(options.run_dir)
    past: Iterable[events.Event] = filter(wanted, reader.read())
    if options.tail is not None:
        past = deque(past, options.tail)
    show(map(form, past), sys.stdout)
    if options.follow:
        sys.stdout.flush()
        show(map(form, filter(wanted, follow_run(reader))), sys.stdout, at_once=True)


def _latest(folder: Path) -> Callable[[], RunState]:
    """A function that reads what is new in the folder, and returns its latest run."""
    history = History(_reader(folder))
    return lambda: history.refresh()[-1]


def _top(options: argparse.Namespace) -> None:
    from otptorch.views.top import top

    check_seconds("top", "--every", options.every)
    top(_latest(options.run_dir), sys.stdin, sys.stdout, every=min(options.every, 3600))


def _report(options: argparse.Namespace) -> None:
    file = report(options.run_dir, options.out, options.run, options.compare)
    show([StyledLine(str(file))], sys.stdout)


def report(
    folder: Path, file: Path | None = None, run_id: str | None = None, compared: Iterable[Path] = ()
) -> Path:
    """Write the report of a folder's run, with the loss of the `compared` folders, and return its path."""
    from otptorch.views.report import write_report

    runs = History(_reader(folder)).refresh()
    run = _choose(runs, run_id)
    others = [(str(other), _latest(other)()) for other in compared]
    # A rerun usually resumes from a checkpoint, so the runs before it have the start of its curve.
    others += [(f"earlier run {each.run_id}", each) for each in runs[: runs.index(run)][-3:]]
    file = file or folder / "report.html"
    write_report(file, run, others)
    return file


def _metrics(options: argparse.Namespace) -> None:
    """Reads the journal once before it listens, so that a wrong folder is an error and not a bad scrape."""
    from otptorch.views import metrics

    latest = _latest(options.run_dir)
    run = latest()
    if options.once:
        sys.stdout.buffer.write(metrics.exposition(run))
        return
    try:
        port, server = metrics.serve(latest, options.address, options.port)
    except (OSError, OverflowError) as error:
        raise SpecError(
            f"metrics: cannot listen on {options.address}:{options.port} ({error}). "
            "Choose another --port or --address."
        ) from None
    host = f"[{options.address}]" if ":" in options.address else options.address
    print(f"Serving http://{host}:{port}/metrics", flush=True)
    server.join()

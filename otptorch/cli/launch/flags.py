"""torchrun's flags, with their other spellings, their abbreviations and their PET_ variables."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from otptorch.tree.exits import SpecError

# The help of the flags that tune torchrun's own agent, which we do not run.
_NO_PURPOSE = "accepted, and has no effect"


def _phrases(text: str) -> list[str]:
    """A list with commas between its items, in which two commas stand for one that is part of an item."""
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")]


@dataclass(frozen=True)
class _Flag:
    """One of torchrun's flags, for argparse and for its environment variable."""

    name: str
    # A flag without a metavar takes no value.
    metavar: str | None
    help: str
    default: object = None
    convert: Callable[[str], object] = str
    short: str | None = None
    choices: Sequence[str] | None = None
    # A second variable that stands for the flag, beside PET_ and its name.
    also_from: str | None = None

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_")


_FLAGS = [
    _Flag("nproc-per-node", "N", "ranks on each host: a number, gpu, xpu, cpu or auto", "1"),
    _Flag("nnodes", "N", "hosts, or MIN:MAX (default: 1)", "1"),
    _Flag("node-rank", "N", "this host's number, where each host runs this command", convert=int),
    _Flag("master-addr", "ADDRESS", "node 0, or where the store listens (default: loopback)"),
    _Flag("master-port", "PORT", "its port (default: 29500 with --node-rank, or else a free one)", 0, int),
    _Flag(
        "rdzv-endpoint", "HOST[:PORT]", "the host that becomes the controller, where each runs this command"
    ),
    _Flag("rdzv-backend", "NAME", "static numbers hosts by --node-rank, and c10d as they come", "static"),
    _Flag("rdzv-id", "ID", "the same on all hosts of a job; its TORCHELASTIC_RUN_ID"),
    _Flag("rdzv-conf", "KEY=VALUE,...", "join_timeout, timeout, last_call_timeout and is_host have effect"),
    _Flag("local-addr", "ADDRESS", "where other hosts reach this one"),
    _Flag("standalone", None, "this is the job's only command, whatever the --rdzv flags say"),
    _Flag("max-restarts", "K", "restarts in place (default: 0, or 3 with --replicas)", convert=int),
    _Flag(
        "shutdown-timeout",
        "SECONDS",
        "the grace on a stop (default: 30)",
        30,
        float,
        also_from="TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    ),
    _Flag("signals-to-handle", "NAMES", "more signals to pass on", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
    _Flag("module", None, "run SCRIPT as `python -m` does", short="-m"),
    _Flag("no-python", None, "run SCRIPT as a program"),
    _Flag("run-path", None, "run SCRIPT as a Python file, whatever -m and --no-python say"),
    _Flag("role", "NAME", "the ranks' ROLE_NAME, and the prefix of --tee", "default"),
    _Flag("log-dir", "FOLDER", "where --redirects and --tee write, on each host"),
    _Flag(
        "redirects",
        "STREAMS",
        "keep off the console: 1 stdout, 2 stderr, 3 both; or 0:3,1:2",
        "0",
        short="-r",
    ),
    _Flag("tee", "STREAMS", "like --redirects, but shown too, with a prefix", "0", short="-t"),
    _Flag("local-ranks-filter", "RANKS", "show only these local ranks, as in 0,1"),
    _Flag(
        "duplicate-stdout-filters", "TEXTS", "copy --tee's lines that have one to a file", convert=_phrases
    ),
    _Flag("duplicate-stderr-filters", "TEXTS", "the same for stderr", convert=_phrases),
    _Flag("logs-specs", "NAME", "an entry point in torchrun.logs_specs that chooses the log files"),
    _Flag("virtual-local-rank", None, "each rank sees only its own GPU, and has LOCAL_RANK 0"),
    _Flag(
        "numa-binding",
        "MODE",
        "bind each rank to CPUs near its GPU: %(choices)s",
        choices=("node", "socket", "exclusive", "core-complex"),
    ),
    _Flag("monitor-interval", "SECONDS", _NO_PURPOSE, convert=float),
    _Flag("start-method", "METHOD", _NO_PURPOSE, choices=("spawn", "fork", "forkserver")),
    _Flag("event-log-handler", "NAME", _NO_PURPOSE),
]
# torchrun reads no variable for these.
_WITHOUT_VARIABLE = ("logs-specs", "numa-binding")


def spellings(name: str) -> list[str]:
    """A flag with hyphens, and with underscores."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


class _StoreGiven(argparse.Action):
    """Stores a flag's value, and notes that it was given, so that it outranks its variable."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None
    ) -> None:
        setattr(namespace, self.dest, True if self.nargs == 0 else value)
        namespace.given = {*namespace.given, self.dest}


def add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
    """Adds them all, with torchrun's abbreviations. The parser must take no abbreviations of its own."""
    parser.set_defaults(given=frozenset())
    group = parser.add_argument_group("torchrun's flags", "Each can be abbreviated, or given as PET_<FLAG>.")
    # For each beginning of a flag's name, all the flags that it could be short for.
    meanings: dict[str, list[argparse.Action]] = {}
    for flag in _FLAGS:
        settings: dict[str, Any] = {"nargs": 0, "default": False}
        if flag.metavar:
            settings = {
                "metavar": flag.metavar,
                "default": flag.default,
                "type": flag.convert,
                "choices": flag.choices,
            }
        names = spellings(flag.name)
        action = group.add_argument(
            *filter(None, [flag.short, *names]), action=_StoreGiven, help=flag.help, **settings
        )
        starts = {name[:end] for name in names for end in range(len("--x"), len(name))}
        for start in starts:
            meanings.setdefault(start, []).append(action)
    # argparse's own abbreviations would let our flags spoil torchrun's, as --max-reallocations does --max-r.
    for start, actions in meanings.items():
        if len(actions) == 1:
            parser._option_string_actions.setdefault(start, actions[0])


def read_variables(options: argparse.Namespace) -> None:
    """Take each of torchrun's flags that was not given from its variable, if that is set and not empty."""
    for flag in _FLAGS:
        if flag.dest in options.given or flag.name in _WITHOUT_VARIABLE:
            continue
        for variable in (f"PET_{flag.dest.upper()}", flag.also_from):
            if variable and os.environ.get(variable):
                setattr(options, flag.dest, _value_of(variable, flag))
                break


def _value_of(variable: str, flag: _Flag) -> object:
    """What the variable gives for that flag. Raises SpecError if it is not a value of the flag."""
    text = os.environ[variable]
    try:
        if flag.metavar is None:
            return bool(int(text))
        return flag.convert(text)
    except ValueError:
        cure = "a number" if flag.metavar else "1 or 0"
        raise SpecError(f"{variable} is {text!r}, and stands for --{flag.name}. Use {cure}.") from None

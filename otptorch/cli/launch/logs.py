"""Where each rank's output goes, by torchrun's --log-dir, --redirects, --tee and filters."""

import argparse
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from string import Template
from typing import Any, Self

from otptorch.tree.checks import check_choice
from otptorch.tree.exits import SpecError

# In torchrun's numbers for streams, each descriptor is also its own bit.
_STREAM_NAMES = {1: "stdout", 2: "stderr"}
# The group of entry points that --logs-specs chooses from.
_PLUG_INS = "torchrun.logs_specs"

# The streams of every rank, or those of each local rank.
Streams = int | dict[int, int]
# The environment of each of a host's ranks, by local rank.
Environments = dict[int, dict[str, str]]


def _streams(flag: str, text: str) -> Streams:
    """The value of --redirects or --tee."""
    if re.fullmatch("[0-3]", text):
        return int(text)
    if not re.fullmatch(r"(\d+:[0-3],)*\d+:[0-3]", text):
        raise SpecError(
            f"{flag} is {text!r}. Use 0 for no stream, 1 for stdout, 2 for stderr or 3 for both; "
            "or one for each local rank, as in 0:3,1:2."
        )
    return {int(rank): int(streams) for rank, streams in re.findall(r"(\d+):(\d)", text)}


def _includes(streams: Streams, local_rank: int, fd: int) -> bool:
    """Whether `streams` names that stream of that rank."""
    if isinstance(streams, dict):
        streams = streams.get(local_rank, 0)
    return bool(streams & fd)


def _local_ranks(text: str | None) -> set[int] | None:
    """The value of --local-ranks-filter."""
    if not text:
        return None
    try:
        return {int(rank) for rank in text.split(",")}
    except ValueError:
        raise SpecError(f"--local-ranks-filter is {text!r}. Use numbers with commas, as in 0,1.") from None


@dataclass(frozen=True)
class LogOptions:
    """One launcher's flags about output."""

    folder: str | None
    redirects: Streams
    tee: Streams
    # The local ranks whose output is shown, or None for all.
    shown_ranks: set[int] | None
    # By descriptor, the texts for which a line is copied to the filtered file.
    needles: Mapping[int, Sequence[str]]
    prefix_template: str
    plug_in: str | None

    @classmethod
    def from_flags(cls, options: argparse.Namespace) -> Self:
        """Raises SpecError for a flag whose value cannot be used."""
        folder = None
        if options.log_dir and options.log_dir != os.devnull:
            folder = str(Path(options.log_dir).absolute())
            if Path(folder).is_file():
                raise SpecError(f"--log-dir {options.log_dir} is a file. Name a folder.")
        plug_in = None
        if options.logs_specs not in (None, "default"):
            plug_in = options.logs_specs
            check_choice("launch", "--logs-specs", plug_in, sorted(entry_points(group=_PLUG_INS).names))
        return cls(
            folder,
            _streams("--redirects", options.redirects),
            _streams("--tee", options.tee),
            _local_ranks(options.local_ranks_filter),
            {1: options.duplicate_stdout_filters or (), 2: options.duplicate_stderr_filters or ()},
            os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:",
            plug_in,
        )

    def prefix(self, local_rank: int, env: Mapping[str, str]) -> str:
        """What --tee puts before each line of a rank."""
        values = {"role_name": env["ROLE_NAME"], "rank": env["RANK"], "local_rank": local_rank}
        return Template(self.prefix_template).safe_substitute(values)


@dataclass(frozen=True)
class StreamRoute:
    """Where one stream of one rank goes, besides the run folder."""

    # The file for all of it, and the one for the filtered lines of its host. Either may be empty.
    file: str
    filtered_file: str
    is_shown: bool
    # If it is shown, whether that is by --tee.
    is_teed: bool


# By local rank, and then by descriptor.
Routes = dict[int, dict[int, StreamRoute]]


class HostLogs:
    """The logs of one host, through all its attempts. Without --log-dir, filtered files go to `fallback`."""

    def __init__(self, options: LogOptions, fallback: Path) -> None:
        self.options = options
        self._fallback = fallback
        # It keeps two runs with the same --rdzv-id apart in one --log-dir.
        self._suffix = secrets.token_hex(4)
        self._plug_in = _make_plug_in(options) if options.plug_in else None

    def routes(self, envs: Environments) -> Routes:
        """The routes of one attempt's ranks. It adds TORCHELASTIC_ERROR_FILE to each environment."""
        if self._plug_in:
            return _routes_of(self._plug_in.reify(envs))
        options = self.options
        attempt = Path(
            options.folder or self._fallback,
            f"{envs[0]['TORCHELASTIC_RUN_ID'].replace('/', '_')}_{self._suffix}",
            f"attempt_{envs[0]['TORCHELASTIC_RESTART_COUNT']}",
        )
        routes: Routes = {}
        for rank, env in envs.items():
            env["TORCHELASTIC_ERROR_FILE"] = f"{attempt}/{rank}/error.json" if options.folder else ""
            routes[rank] = {fd: self._route(attempt, rank, fd) for fd in _STREAM_NAMES}
        return routes

    def _route(self, attempt: Path, rank: int, fd: int) -> StreamRoute:
        """As under torchrun, --tee implies --redirects, and what is only redirected is not shown."""
        options = self.options
        is_teed = _includes(options.tee, rank, fd)
        is_redirected = is_teed or _includes(options.redirects, rank, fd)
        passes_filter = options.shown_ranks is None or rank in options.shown_ranks
        file = ""
        if is_redirected and options.folder:
            file = f"{attempt}/{rank}/{_STREAM_NAMES[fd]}.log"
        is_shown = passes_filter and (is_teed or not is_redirected)
        return StreamRoute(file, f"{attempt}/filtered_{_STREAM_NAMES[fd]}.log", is_shown, is_teed)


def _make_plug_in(options: LogOptions) -> Any:
    """The `LogsSpecs` object that --logs-specs names, made with the arguments that torchrun gives it."""
    from torch.distributed.elastic.multiprocessing import Std

    def as_torchs(streams: Streams) -> Any:
        if isinstance(streams, dict):
            return {rank: Std(each) for rank, each in streams.items()}
        return Std(streams)

    kind = entry_points(group=_PLUG_INS)[options.plug_in or ""].load()
    return kind(
        log_dir=options.folder,
        redirects=as_torchs(options.redirects),
        tee=as_torchs(options.tee),
        local_ranks_filter=options.shown_ranks,
    )


def _routes_of(destinations: Any) -> Routes:
    """The routes for a plug-in's `LogsDest`, in which a stream with no file goes to the console."""
    routes: Routes = {}
    for fd, name in _STREAM_NAMES.items():
        filtered_file = getattr(destinations, f"filtered_{name}")
        for rank, file in getattr(destinations, f"{name}s").items():
            is_teed = bool(file) and rank in getattr(destinations, f"tee_{name}s")
            routes.setdefault(rank, {})[fd] = StreamRoute(file, filtered_file, is_teed or not file, is_teed)
    return routes

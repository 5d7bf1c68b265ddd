"""The kit's command: its parts in order, each with a share of the time."""

import argparse
import json
import platform
import re
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from gpu_kit import environment, gpu_tests, isolation
from gpu_kit.processes import CommandFailed, Shell
from gpu_kit.report import Result, failure, notes_in, render, summary

TEST_MINUTES = 8
BENCH_MINUTES = 25
# The last of that time is for ending the last part's processes, and for packing the logs.
CLOSING_SECONDS = 20.0
# A GPU gets a model whose state is large enough to be healed in place, as real ones are.
GPU_MODEL = ["--width=384", "--layers=4", "--context=256", "--lr=1e-3"]
LOG_SUFFIXES = {".log", ".txt", ".jsonl"}
# The systems of step_time.py. Each comes after its baseline, so that the two can be compared.
STEPS = {
    "alone": "A step of one process alone",
    "ddp": "A step under DDP",
    "torchft": "A step on TorchFT's group",
    "native": "A step on the native group",
    "dealt": "A step of microbatches",
    "exact": "A step with exact sums",
    "bf16": "A step with bfloat16 on the wire",
    "diloco": "A step under DiLoCo",
    "streaming": "A step under Streaming DiLoCo",
    "ddp-frozen": "A step of a frozen model under DDP",
    "frozen": "A step of a frozen model",
}
# For each limit on the link, in Gbit/s, the systems that are timed again under it.
LIMITED_STEPS = {
    3: ["ddp", "torchft", "dealt", "exact", "diloco", "streaming", "ddp-frozen", "frozen"],
    1: ["ddp", "bf16"],
}


@dataclass(frozen=True)
class Part:
    """`check` takes the name and a deadline. A part with a reason to `skip` leaves its time to the rest."""

    name: str
    weight: float
    check: Callable[[str, float], Iterable[Result]]
    skip: str = ""


def run_parts(parts: Sequence[Part], end: float) -> Iterator[Result]:
    """Each part gets its weight's share of the time that is left, so one that hangs starves no other."""
    for index, part in enumerate(parts):
        if part.skip:
            yield Result(part.name, "skipped", [part.skip])
            continue
        remaining_weight = sum(later.weight for later in parts[index:] if not later.skip)
        now = time.monotonic()
        deadline = now + (end - now) * part.weight / remaining_weight
        try:
            yield from part.check(part.name, deadline)
        except CommandFailed as error:
            yield failure(part.name, error)
        except Exception as error:
            yield Result(part.name, "failed", [repr(error)], traceback.format_exc())


class Acceptance:
    """One run of the kit. All that it installs and writes is under `work`."""

    def __init__(self, kit: Path, manifest: dict, work: Path) -> None:
        self.kit = kit
        self.manifest = manifest
        self.logs = work / "logs"
        self.logs.mkdir()
        self.python = environment.create(kit, work)
        self.shell = Shell(work / "project", environment.variables(work), self.logs)
        self.has_gpu = False
        self.is_installed = False

    def results(self, end: float, *, is_bench: bool) -> Iterator[Result]:
        # Which parts can run is known only after these two, which may take up to half of the time.
        halfway = (time.monotonic() + end) / 2
        yield from run_parts([Part("Versions", 1, self.versions), Part("Install", 2, self.install)], halfway)

        parts = self._bench_parts() if is_bench else self._test_parts()
        if not self.is_installed:
            parts = [replace(part, skip="otptorch could not be installed") for part in parts]
        yield from run_parts(parts, end)

    def _test_parts(self) -> list[Part]:
        faults = partial(self.with_model, "faults")
        return [
            Part("otptorch doctor", 1, self.doctor),
            Part("GPU tests", 8, self.tests),
            Part("gpt.py through faults, TorchFT's group", 3, partial(faults, "torchft")),
            Part("gpt.py through faults, native group", 3, partial(faults, "native"), self._skip_native()),
        ]

    def _bench_parts(self) -> list[Part]:
        row = partial(self.script, "rows", [])
        return [
            *self._step_parts(),
            Part("A 64 MiB argument of an actor", 1, partial(row, "argument")),
            *self._peer_parts(),
            Part("A kill every 5 s", 2, partial(row, "kill-5s")),
            Part("A kill every second", 1.5, partial(row, "kill-1s")),
            Part("Microbatches with a kill every 5 s", 3, partial(row, "dealt-kills")),
            Part("A heal of 128 MiB", 2, partial(row, "heal")),
            Part("A heal of 1 GiB under DiLoCo", 3, partial(row, "diloco-heal")),
            Part("1,024 simulated hosts, 1 to a replica", 2, partial(row, "hosts-by-1")),
            Part("1,024 simulated hosts, 4 to a replica", 2, partial(row, "hosts-by-4")),
            *self._limited_step_parts(),
        ]

    def _step_parts(self) -> Iterator[Part]:
        for system, name in STEPS.items():
            skip = self._skip_native() if system == "native" else ""
            yield Part(name, 1, partial(self.with_model, "step_time", system), skip)

    def _limited_step_parts(self) -> Iterator[Part]:
        skip = isolation.why_no_link_limit()
        for gbit, systems in LIMITED_STEPS.items():
            for system in systems:
                check = partial(self.with_model, "step_time", f"{system}@{gbit * 1000}", is_isolated=True)
                yield Part(f"{STEPS[system]}, at {gbit} Gbit/s", 2, check, skip)

    def _peer_parts(self) -> Iterator[Part]:
        """The peers would not fit in the kit, so it measures the ones that the host has."""
        for peer in ("Monarch", "Ray"):
            module = peer.lower()
            skip = isolation.why_no_namespaces() if find_spec(module) else f"this Python has no {peer}"
            check = partial(self.script, "rows", [], f"argument-{module}", is_isolated=True)
            yield Part(f"A 64 MiB argument under {peer}", 3, check, skip)

    def _skip_native(self) -> str:
        return "" if self.has_gpu else "the native group needs a GPU"

    def versions(self, name: str, deadline: float) -> Iterator[Result]:
        output = self.shell.run("versions", [self.python, "-m", "gpu_kit.versions"], deadline)
        notes = notes_in(output)
        self.has_gpu = "GPUs: 0" not in notes
        yield Result(name, "passed", notes)

    def install(self, name: str, deadline: float) -> Iterator[Result]:
        began = time.monotonic()
        environment.install(self.shell, self.python, self.kit / "wheels", deadline)
        self.is_installed = True
        notes = [f"{time.monotonic() - began:.0f} s"]
        if not list(self.shell.folder.glob("otptorch/native/verbs.*.so")):
            notes.append("without RDMA, which needs verbs.h")
        yield Result(name, "passed", notes)

    def doctor(self, name: str, deadline: float) -> Iterator[Result]:
        try:
            output = self.shell.run("doctor", [self.python, "-m", "otptorch", "doctor"], deadline)
        except CommandFailed as error:
            problems = set(re.findall(r"^problem +(\S+)", error.output, re.MULTILINE))
            if not problems or not problems <= set(self.manifest["left_out"]):
                raise
            missing = f"it misses only {', '.join(sorted(problems))}, which the kit does not bring or need"
            yield Result(name, "passed", [missing], error.output)
        else:
            yield Result(name, "passed", detail=output)

    def tests(self, name: str, deadline: float) -> Iterator[Result]:
        tests = gpu_tests.collect(self.shell, self.python, deadline)
        if self.has_gpu:
            yield from gpu_tests.run_all(self.shell, self.python, tests, deadline)
        else:
            yield Result(name, "skipped", [f"all {len(tests)} need a GPU"])

    def with_model(
        self, module: str, case: str, name: str, deadline: float, *, is_isolated: bool = False
    ) -> Iterator[Result]:
        """Runs a script that takes the options of examples/gpt.py."""
        options = GPU_MODEL if self.has_gpu else []
        return self.script(module, options, case, name, deadline, is_isolated=is_isolated)

    def script(
        self,
        module: str,
        options: list[str],
        case: str,
        name: str,
        deadline: float,
        *,
        is_isolated: bool = False,
    ) -> Iterator[Result]:
        argv = [self.python, "-m", f"gpu_kit.{module}", case, self.logs, *options]
        if is_isolated:
            argv = isolation.closed_off(argv)
        output = self.shell.run(f"{module}-{case}", argv, deadline)
        yield Result(name, "passed", notes_in(output))

    def headline(self, results: Sequence[Result], seconds: float) -> str:
        text = f"otptorch {self.manifest['revision']}: {summary(results)} in {seconds:.0f} s."
        if not self.has_gpu:
            text += " **torch found no GPU that it can use, so nothing here ran on one.**"
        return text


def pack_logs(logs: Path, archive: Path) -> None:
    """Each command's output and each run's journal, without the checkpoints and exports beside them."""
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for path in sorted(logs.rglob("*")):
            if path.suffix in LOG_SUFFIXES and path.is_file():
                tar.add(path, path.relative_to(logs.parent))


def check_host(manifest: dict) -> None:
    """Exits unless the kit's wheels suit this Python."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if (python, platform.machine()) != (manifest["python"], manifest["machine"]):
        sys.exit(
            f"This kit is for Python {manifest['python']} on {manifest['machine']}, and this is "
            f"{python} on {platform.machine()}. Run it with the Python that has torch, or make another: "
            f'make gpu-kit KIT="--python {python} --machine {platform.machine()}"'
        )


def main(kit: Path) -> int:
    """Returns the exit status: 0 if nothing failed."""
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=f"Tests otptorch on this host, in {TEST_MINUTES} minutes.")
    parser.add_argument("--out", type=Path, default=Path("gpu-kit-report"), help="the folder for the report")
    parser.add_argument("--bench", action="store_true", help=f"measure instead, in {BENCH_MINUTES} minutes")
    options = parser.parse_args()
    out = options.out
    minutes = BENCH_MINUTES if options.bench else TEST_MINUTES
    end = began + 60 * minutes - CLOSING_SECONDS
    manifest = json.loads((kit / "kit.json").read_text())
    check_host(manifest)
    report = out / "report.md"
    try:
        out.mkdir(parents=True, exist_ok=True)
        report.write_text("")
    except OSError as error:
        parser.error(f"cannot write {report} ({error.strerror}). Name another folder with --out.")

    results = []
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as work:
        acceptance = Acceptance(kit, manifest, Path(work))
        try:
            for result in acceptance.results(end, is_bench=options.bench):
                results.append(result)
                seconds = time.monotonic() - began
                print(f"[{seconds:4.0f} s] {result}", flush=True)
                # It is written after each result, so that a run that is cut short leaves what it found.
                report.write_text(render(f"Unfinished. {acceptance.headline(results, seconds)}", results))
        finally:
            pack_logs(acceptance.logs, out / "logs.tar.gz")
    headline = acceptance.headline(results, time.monotonic() - began)
    report.write_text(render(headline, results))
    print(f"{headline}\nThe report is {report}.")
    return int(any(result.status == "failed" for result in results))

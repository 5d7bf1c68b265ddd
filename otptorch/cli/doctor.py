"""`otptorch doctor`: what this host has, and what to do about what it lacks.

Each check yields `Diagnosis` lines. Those that call a driver or the resolver are *probes*, listed in
`_PROBES`, and each runs in a process of its own. The others run here.
"""

import argparse
import importlib.util
import ipaddress
import os
import resource
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from itertools import chain
from typing import Literal

import msgspec
from packaging.requirements import Requirement
from packaging.version import Version

from otptorch.cli.options import Commands
from otptorch.native import gpu, linux, rdma
from otptorch.native.gpu import discovery
from otptorch.native.gpu.check import Demands, check_gpus
from otptorch.native.gpu.errors import GpuError
from otptorch.runtime.child import python_argv
from otptorch.training.compat import titan_releases
from otptorch.tree.exits import SpecError
from otptorch.views.display.lines import Row, Tone, show
from otptorch.views.display.terminal import width_of

_PROBE_SECONDS = 60.0
# Below these, there is a warning.
_LEAST_SHARED_MEMORY = 1 << 30
_LEAST_FILES = 4096
_TONES: dict[str, Tone] = {"ok": "plain", "absent": "faint", "warning": "warning", "problem": "error"}


class Diagnosis(msgspec.Struct):
    """One row of the table. Only a `problem` keeps a job from running; a `warning` may, on some setups."""

    status: Literal["ok", "absent", "warning", "problem"]
    subject: str
    text: str


def add_to(commands: Commands) -> None:
    summary = "check this host: GPUs, RDMA, packages, name resolution and limits"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(perform=perform)


def perform(options: argparse.Namespace) -> None:
    """Prints the table, and exits with status 1 if it has a problem."""
    with ThreadPoolExecutor() as pool:
        probed = chain.from_iterable(pool.map(_ask, _PROBES))
        lines = [*_packages(), _titan(), *probed, *_shared_memory(), *_limits()]
    _show(lines)
    if any(line.status == "problem" for line in lines):
        raise SystemExit(1)


def _show(diagnoses: list[Diagnosis]) -> None:
    from otptorch.views.display.tables import table  # No other command should wait for rich to be imported.

    rows: list[Row] = []
    for each in diagnoses:
        first, *others = each.text.split("\n")
        rows.append(([each.status, each.subject, first], _TONES[each.status]))
        rows += [(["", "", text], _TONES[each.status]) for text in others]
    show(table((), rows, width=width_of(sys.stdout)), sys.stdout)


def _ask(subject: str) -> list[Diagnosis]:
    """Runs one probe in a new process, because a broken driver or resolver can hang or crash its caller."""
    argv = python_argv(f"{__name__}:probe", subject)
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = process.communicate(timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # And no wait: a process that is stuck in a driver outlives SIGKILL.
        return [Diagnosis("problem", subject, f"No answer in {_PROBE_SECONDS:g} s. See `dmesg`.")]
    if process.returncode:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return [
            Diagnosis("problem", subject, f"Asking ended a process with status {process.returncode}. {last}")
        ]
    return msgspec.json.decode(output, type=list[Diagnosis])


def probe(subject: str) -> None:
    """The whole of the process that `_ask` starts. It answers with JSON on standard output."""
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # The libraries log to standard output, which would spoil the answer.
        answer.write(msgspec.json.encode(list(_PROBES[subject]())))


def _packages() -> Iterator[Diagnosis]:
    """Compares what is installed with what otptorch's own metadata requires."""
    yield Diagnosis("ok", "python", f"{sys.version.split()[0]}, {sys.executable}")
    yield Diagnosis("ok", "otptorch", metadata.version("otptorch"))
    requirements = [Requirement(text) for text in metadata.requires("otptorch") or ()]
    found = []
    for requirement in requirements:
        is_optional = requirement.marker is not None
        if requirement.marker and not requirement.marker.evaluate({"extra": "kubernetes"}):
            continue  # It is for development, or for TorchTitan, which has a line of its own.
        name = requirement.name
        advice = f"Run pip install '{name}{requirement.specifier}'."
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            if is_optional:
                yield Diagnosis(
                    "absent", name, 'For it, run pip install ".[kubernetes]" in otptorch\'s folder.'
                )
            else:
                yield Diagnosis("problem", name, f"It is not installed. {advice}")
            continue
        found.append(f"{name} {version}")
        # We compare the base version, so that a nightly or a vendor's build counts as its release.
        if Version(version).base_version not in requirement.specifier:
            yield Diagnosis("warning", name, f"otptorch does not support {version}. {advice}")
    rows = [", ".join(found[first : first + 3]) for first in range(0, len(found), 3)]
    yield Diagnosis("ok", "packages", "\n".join(rows))


def _titan() -> Diagnosis:
    """TorchTitan is optional, and each of its releases runs on only some of torch's."""
    try:
        release = titan_releases.installed()
    except SpecError as error:
        if importlib.util.find_spec("torchtitan") is None:
            return Diagnosis("absent", "torchtitan", str(error))
        return Diagnosis("warning", "torchtitan", f"`Titan` and the demo will not start. {error}")
    torch = " or ".join(release.torch)
    return Diagnosis("ok", "torchtitan", f"{metadata.version('torchtitan')}, which runs on torch {torch}")


def _platform() -> Iterator[Diagnosis]:
    """Which kind of GPU jobs will use, with a warning if the host has one that torch is not built for."""
    try:
        chosen = gpu.platform()
    except GpuError as error:
        yield Diagnosis("problem", "GPU platform", str(error))
        return
    built_for = discovery.torch_platform()
    devices = [each for each in discovery.PLATFORMS if discovery.has_device_file(each)]
    if chosen or os.environ.get(discovery.PLATFORM_VARIABLE):
        yield Diagnosis(
            "ok", "GPU platform", f"{chosen or 'none'}; torch is built for {built_for or 'the CPU'}"
        )
    elif devices:
        text = f"This host has a {devices[0]} device, but torch is built for {built_for or 'the CPU'}."
        yield Diagnosis("warning", "GPU platform", f"{text} To train on it, install the matching torch.")
    else:
        yield Diagnosis(
            "absent", "GPU platform", "This host has no GPU device file. Jobs run on the CPU, on Gloo."
        )


def _is_in_use(flavour: gpu.Platform) -> bool:
    """Whether jobs would use that platform. If not, a library that it lacks is no cause for a warning."""
    try:
        return gpu.platform() == flavour
    except GpuError:
        return False


def _driver(flavour: gpu.Platform) -> Iterator[Diagnosis]:
    """The driver's version and, if jobs would use it, the check that each GPU gets before a start."""
    name = gpu.NAMES[flavour, "driver"]
    is_in_use = _is_in_use(flavour)
    try:
        driver = gpu.driver(flavour)
        code = driver.version()
        # Each vendor packs its version into one number: CUDA 12.4 is 12040, and HIP 7.1 begins 701.
        if flavour == "cuda":
            major, minor = code // 1000, code % 1000 // 10
        else:
            major, minor = code // 10_000_000, code // 100_000 % 100
        if flavour == "hip" and major < 7:
            yield Diagnosis("warning", name, f"{major}.{minor}, {driver.path}. Use ROCm 7.0 or later.")
        else:
            yield Diagnosis("ok", name, f"{major}.{minor}, {driver.path}")
        findings = check_gpus(Demands()) if is_in_use else []
    except GpuError as error:
        yield Diagnosis("warning" if is_in_use else "absent", name, str(error))
        return
    for each in findings:
        if each.problem:
            text = f"{each.device}: {each.problem}. See `dmesg`; reset the GPU or take this host out of use."
            yield Diagnosis("problem", "GPU", text)
        else:
            free = f"{each.free >> 20} of {each.total >> 20} MiB free"
            yield Diagnosis("ok", "GPU", f"{each.device}, {each.name}, {free}; a copy read back right")


def _collectives(flavour: gpu.Platform) -> Iterator[Diagnosis]:
    """The version of NCCL or RCCL, and whether it has what recovery needs."""
    name = gpu.NAMES[flavour, "collectives"]
    try:
        library = gpu.collectives(flavour)
        text = f"{'.'.join(map(str, library.version()))}, {library.path}"
    except GpuError as error:
        yield Diagnosis("warning" if _is_in_use(flavour) else "absent", name, str(error))
        return
    if library.can_connect:
        can = "can" if library.can_shrink else "cannot"
        yield Diagnosis("ok", name, f"{text}; it {can} shrink")
    else:
        yield Diagnosis("warning", name, f"{text}; it has no non-blocking mode. Install a newer torch.")


def _verbs() -> Iterator[Diagnosis]:
    try:
        yield Diagnosis("ok", "verbs", rdma.describe())
    except rdma.RdmaUnavailable as error:
        yield Diagnosis("absent", "verbs", str(error))


def _host_name() -> Iterator[Diagnosis]:
    """Whether this host's name gives an address that other hosts could reach."""
    name = socket.gethostname()
    advice = (
        "One machine is fine. For several, give it the address that the others reach, in DNS or /etc/hosts."
    )
    try:
        addresses = sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)})
    except OSError as error:
        yield Diagnosis("warning", "host name", f"{name} does not resolve ({error.strerror}). {advice}")
        return
    if all(ipaddress.ip_address(address).is_loopback for address in addresses):
        yield Diagnosis("warning", "host name", f"{name} resolves to loopback only. {advice}")
    else:
        yield Diagnosis("ok", "host name", f"{name} is {', '.join(addresses)}")


def _shared_memory() -> Iterator[Diagnosis]:
    advice = "DataLoader workers and NCCL need it. In Docker, pass --shm-size=8g."
    if not os.access("/dev/shm", os.W_OK):
        yield Diagnosis("warning", "shared memory", f"/dev/shm cannot be written to. {advice}")
        return
    free = shutil.disk_usage("/dev/shm").free
    if free < _LEAST_SHARED_MEMORY:
        yield Diagnosis("warning", "shared memory", f"/dev/shm has only {free >> 20} MiB free. {advice}")
    else:
        yield Diagnosis("ok", "shared memory", f"/dev/shm has {free >> 20} MiB free")


def _limits() -> Iterator[Diagnosis]:
    """The limits on open files and locked memory, and the kernel's pidfds, by which deaths are noticed."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if files < _LEAST_FILES:
        yield Diagnosis(
            "warning", "open files", f"{files}, which large jobs outgrow. Raise it: ulimit -n 65536."
        )
    else:
        yield Diagnosis("ok", "open files", str(files))
    if locked == resource.RLIM_INFINITY:
        yield Diagnosis("ok", "locked memory", "unlimited")
    else:
        yield Diagnosis(
            "warning", "locked memory", f"{locked >> 10} KiB. Only RDMA needs more: ulimit -l unlimited."
        )
    try:
        os.close(linux.pidfd_open(os.getpid()))
    except OSError as error:
        yield Diagnosis("problem", "kernel", f"pidfd_open fails ({error.strerror}). Use Linux 5.3 or later.")
    else:
        yield Diagnosis("ok", "kernel", os.uname().release)


_PROBES: dict[str, Callable[[], Iterator[Diagnosis]]] = {
    "GPU platform": _platform,
    "CUDA": lambda: _driver("cuda"),
    "NCCL": lambda: _collectives("cuda"),
    "HIP": lambda: _driver("hip"),
    "RCCL": lambda: _collectives("hip"),
    "verbs": _verbs,
    "host name": _host_name,
}

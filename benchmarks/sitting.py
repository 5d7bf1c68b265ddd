"""One sitting: it runs measuring scripts one at a time, each closed off, and keeps what they print."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS = {"monarch", "monarch-tuned", "torchrun", "ray", "ray-train", "ray-train-tuned"}
LIMIT_SECONDS = 420

# A network with only loopback, a host name that resolves there, and nothing left running afterwards.
ISOLATED = [
    *["unshare", "--user", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"],
    *["sh", "-c", 'ip link set lo up && hostname localhost && "$@"; exit $?', "sh"],
]
# This variable tells a script that the loopback link is its own.
IS_ISOLATED = "OTPTORCH_BENCH_ISOLATED"
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCHFT_USE_OTEL": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
# The peers' torch is a build for the CPU, so ours must not use a GPU either. The GPU kit has the GPU's rows.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Sitting:
    def __init__(self, folder, peers, *, quick):
        self.folder = folder
        self.failures = []
        self._peers = peers
        self._quick = quick
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def size(self, full, quick):
        return quick if self._quick else full

    def python(self, system):
        """None for a peer, in a sitting without peers."""
        if system in PEERS:
            return self._peers and self._peers / "bin/python"
        return Path(sys.executable)

    def measure(self, script, system, **options):
        """One system's figures; none if it is left out or fails."""
        return next(iter(self.run(script, system, **options)), {})

    def run(self, script, system=None, **options):
        """The JSON lines that benchmarks/SCRIPT.py prints. A list is a flag's values; None leaves it out."""
        if (python := self.python(system)) is None:
            return []
        words = [system] if system else []
        for name, value in options.items():
            if value is not None:
                words += [
                    f"--{name.replace('_', '-')}",
                    *map(str, value if isinstance(value, list) else [value]),
                ]
        name = " ".join([f"{script}.py", *words])
        number = len(list(self.folder.glob("logs/*.log")))
        stem = self.folder / "logs" / f"{number:02}-{script}-{system or 'all'}"
        began = time.monotonic()
        failure = _run_isolated([python, ROOT / "benchmarks" / f"{script}.py", *words], stem)
        lines, seconds = list(json_lines(stem.with_suffix(".out"))), time.monotonic() - began
        if failure or not lines:
            self.failures.append(f"`{name}` {failure or 'printed no figures'}: see logs/{stem.name}.log.")
        with (self.folder / "results.jsonl").open("a") as results:
            results.writelines(json.dumps({"command": name, "figures": line}) + "\n" for line in lines)
        print(f"{name}: {failure or 'done'} after {seconds:.0f} s", file=sys.stderr)
        return lines


def tc_command(mbit):
    """The command that limits the loopback link, for both directions together."""
    return f"tc qdisc replace dev lo root tbf rate {mbit}mbit burst 2mb latency 200ms".split()


def limit_link(mbit):
    """Limit the loopback link of this run. Exits if that link is the whole machine's."""
    if os.environ.get(IS_ISOLATED) != "1":
        sys.exit("This would limit the machine's own loopback. Run it through `make bench` or the GPU kit.")
    subprocess.run(tc_command(mbit), check=True, timeout=LIMIT_SECONDS)


def _run_isolated(argv, stem):
    """Says what went wrong, if anything."""
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= NO_TELEMETRY | NO_GPU | {"PYTHONPATH": str(ROOT), IS_ISOLATED: "1"}
    with stem.with_suffix(".out").open("w") as out, stem.with_suffix(".log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": log}
        try:
            status = subprocess.run([*ISOLATED, *argv], env=env, timeout=LIMIT_SECONDS, **streams).returncode
        except subprocess.TimeoutExpired:
            return f"took more than {LIMIT_SECONDS} s"
    return f"exited with status {status}" if status else None


def json_lines(path):
    """The figures that a script printed. Ray prints its warnings among them."""
    for line in path.read_text(errors="replace").splitlines():
        if line.startswith("{"):
            with suppress(ValueError):
                yield json.loads(line)

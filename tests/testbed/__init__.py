"""Real schedulers on one machine, in namespaces with no route out. The hosts are head, n1, n2, ..."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import MARK, ROOT

HERE = Path(__file__).parent
PATH = f"{ROOT}/.vendor/kubernetes/bin:/usr/sbin:/sbin:{os.environ['PATH']}"
PROGRAMS = {
    "slurm": ["slurmctld", "slurmd", "sbatch", "munged"],
    "k8s": ["kubelet", "kubectl", "etcd", "containerd", "runc", "busybox", "openssl"],
}
PROGRAMS["sky"] = [*PROGRAMS["slurm"], "sshd", "rsync", str(ROOT / ".vendor/sky/skyvenv/bin/sky")]


def needs(*missing):
    """Skips if anything is missing, or fails where OTPTORCH_TEST_CLUSTERS=1 says that nothing should be."""
    if missing:
        give_up = pytest.fail if os.environ.get("OTPTORCH_TEST_CLUSTERS") == "1" else pytest.skip
        give_up(f"a test cluster needs {', '.join(missing)} (see .ci/clusters.sh)")


class Testbed:
    """A cluster that is up inside the `with` block. `kind` is a key of PROGRAMS; `env` is for its script."""

    __test__ = False

    def __init__(self, kind, scratch, nodes, env=None):
        self.kind = kind
        self.scratch = Path(scratch).resolve()
        self.nodes = [f"n{number + 1}" for number in range(nodes)]
        # Runs a command on the head, with the PYTHONPATH and the MARK that the prefix is given.
        self.prefix = [str(HERE / "in.sh"), str(self.scratch)]
        self._up = [HERE / f"{kind}-up.sh", self.scratch]
        self._env = env or {}

    def missing(self):
        programs = ["ip", "bridge", "nsenter", "pgrep", *PROGRAMS[self.kind]]
        missing = [program for program in programs if not shutil.which(program, path=PATH)]
        if os.geteuid() != 0:
            missing.append("root")
        elif subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            missing.append("the right to make namespaces")
        if self.kind == "k8s" and not Path("/sys/fs/cgroup/memory").is_dir():
            missing.append("cgroup v1")
        return missing

    def __enter__(self):
        needs(*self.missing())
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            self._script(*self._up, len(self.nodes))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._script(HERE / "down.sh", self.scratch)

    def run(self, *argv, input=None):
        """Runs a command on the head, which must succeed, and returns its output."""
        return _output([*self.prefix, *argv], os.environ | {"PYTHONPATH": str(ROOT)}, input)

    def inside(self, process):
        """The command that `process` runs through the prefix. Send signals to this, SIGKILL aside."""
        (child,) = psutil.Process(process.pid).children()
        return child

    def crash(self, node):
        """Kills all that runs on the node. Its sockets are closed; after a `cut`, nobody hears of that."""
        pid_file = self.scratch / node / "pid"
        self.run("bash", "-c", '. "$0" && box_kill "$1"', HERE / "lib.sh", pid_file)

    def boot(self, node):
        """Starts a crashed node. The scheduler takes a moment more to use it."""
        self._script(*self.prefix, *self._up, self._number(node), "node")

    def cut(self, node):
        """Drops all packets to and from the node, with no error on either side."""
        self._set_port(node, "disabled")

    def mend(self, node):
        self._set_port(node, "forwarding")

    @contextmanager
    def bad_wire(self, node, *, delay, loss):
        """Delays the node's packets both ways, and loses that share of them."""
        words = [sys.executable, HERE / "bad_wire.py", f"v{self._number(node)}", delay, loss]
        self.cut(node)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*self.prefix, *map(str, words)], **pipes) as wire:
            yield
            assert int(wire.communicate(timeout=30)[0]) > 0, "no packet was lost"
        self.mend(node)

    def _set_port(self, node, state):
        self.run("bridge", "link", "set", "dev", f"v{self._number(node)}", "state", state)

    def _number(self, node):
        return self.nodes.index(node) + 1

    def _script(self, *argv):
        # The daemons outlive any one test, so they must not bear its mark.
        env = {name: value for name, value in os.environ.items() if name != MARK}
        _output(argv, env | {"PATH": PATH} | self._env)


def _output(argv, env, input=None):
    argv = [str(word) for word in argv]
    result = subprocess.run(argv, env=env, input=input, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, f"{argv} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout

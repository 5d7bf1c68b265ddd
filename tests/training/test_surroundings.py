"""Jobs on awkward hosts: slow ones, odd networks, and a console that nobody reads."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from otptorch.training import Timeouts, slow_section
from tests.support import OTPTORCH, ROOT, Controller, events, needs_namespaces, wait_for
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long


@pytest.mark.thorough
def test_a_slow_first_step_a_slow_transfer_and_a_marked_section_kill_nobody(otptorch):
    def before(replica):
        from otptorch.training.state.heal.channel import HealChannel

        def receive_slowly(self, tensor):
            HealChannel.receive_tensor = receive
            time.sleep(3)
            return receive(self, tensor)

        if replica.index == 1:
            receive, HealChannel.receive_tensor = HealChannel.receive_tensor, receive_slowly

    def during(replica):
        if (replica.index, replica.steps_done) == (0, 0):
            time.sleep(3)
        if (replica.index, replica.steps_done) == (1, 5):
            with slow_section():
                time.sleep(3)

    loop = {"before": before, "during": during, "steps": 10}
    run = otptorch(loop_job(loop, replicas=2, timeouts=Timeouts(hang=2)))
    run.wait()
    assert run.events("incident") == [] and len(run.events("step_committed")) == 20


def in_a_network(setup):
    needs_namespaces()
    script = f'hostname no-such-host.invalid && {setup} && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-c", script, "sh"]


@pytest.mark.parametrize(
    "only", ["ip addr del 127.0.0.1/8 dev lo", "ip addr del ::1/128 dev lo"], ids=["IPv6", "IPv4"]
)
@pytest.mark.thorough
def test_healing_works_on_one_ip_version_with_a_host_name_that_does_not_resolve(otptorch, only):
    if not Path("/proc/net/if_inet6").exists():
        pytest.skip("this kernel has no IPv6")
    run = otptorch(loop_job(replicas=2), prefix=in_a_network(f"ip link set lo up && {only}"))
    run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1), signal.SIGKILL)
    assert run.wait_for("heal_finished", replica=1).donor == 0
    finish(run)


def test_with_no_network_at_all_the_start_fails_at_once_and_names_the_address(otptorch):
    assert "127.0.0.1" in otptorch(loop_job(), prefix=in_a_network("true")).wait(1)


CHATTY = """
import os, pathlib, time, torch
torch.distributed.init_process_group("gloo")
lines = ("x" * 200 + "\\n") * 500
for step in range(400):
    print(lines, end="")
    torch.distributed.barrier()
if torch.distributed.get_rank() == 5:
    pathlib.Path("crashing").touch()
    raise ValueError("lost in the noise")
time.sleep(600)
"""


@pytest.mark.usefixtures("no_leftovers")
@pytest.mark.thorough
def test_eight_ranks_print_flat_out_while_nobody_reads_the_console(tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    argv = [
        OTPTORCH,
        "launch",
        "--run-dir",
        "run",
        "--nproc-per-node",
        "8",
        "--hang-timeout",
        "5",
        "chatty.py",
    ]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as controller:
        try:
            wait_for((tmp_path / "crashing").exists)
            memory = [psutil.Process(controller.pid), *psutil.Process(controller.pid).children()]
            assert all(process.memory_info().rss < 150 << 20 for process in memory)  # They printed 300 MiB.
            (incident,) = wait_for(lambda: events(tmp_path / "run", "incident"))
            _, errors = controller.communicate(timeout=120)
        finally:
            controller.kill()
    assert incident.culprit.rank == 5 and "chatty.py" in incident.cause.traceback
    assert controller.returncode == 1 and errors.rstrip().endswith(b"ValueError: lost in the noise")
    assert sum(event.lines for event in events(tmp_path / "run", "output_dropped")) > 1_000_000


@pytest.mark.usefixtures("no_leftovers")
@pytest.mark.thorough
def test_the_example_loop_learns(tmp_path):
    run = Controller([sys.executable, ROOT / "examples/fault_tolerant_loop.py"], tmp_path)
    run.wait()
    (folder,) = (tmp_path / "runs").iterdir()
    losses = [event.loss for event in events(folder, "step_committed", replica=0)]
    assert losses[-1] < losses[0] / 4

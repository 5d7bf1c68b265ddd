import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import otptorch as otp
from tests.actors.support import Gate, die, puppets
from tests.support import PATIENCE, is_gone, wait_for

pytestmark = pytest.mark.usefixtures("no_leftovers")

# Given on stdin, as a notebook's cells are: the class has no file to be imported from.
NOTEBOOK = """
import dataclasses, os, signal, sys
import otptorch as otp

@dataclasses.dataclass
class Reading:
    value: int

SCALE = 3

class Meter(otp.Actor):
    @otp.endpoint
    def scale(self, reading):
        return Reading(reading.value * SCALE)

    def __cleanup__(self):
        open("cleaned", "w").close()

tree = otp.start_tree(otp.Mesh("meters", Meter, shape={"p": 2}))
print(tree["meters"].scale.blocking().choose(Reading(2)) == Reading(6), "torch" in sys.modules, flush=True)
"""


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_notebook_needs_no_trio_and_leaves_nothing_however_it_ends(ending, tmp_path):
    done = subprocess.run(
        [sys.executable, "-"],
        input=NOTEBOOK + ending,
        text=True,
        capture_output=True,
        cwd=tmp_path,
        timeout=PATIENCE,
    )
    assert (done.stdout, done.stderr) == ("True False\n", "")
    assert (done.returncode, (tmp_path / "cleaned").exists()) == (
        (-signal.SIGKILL, False) if ending else (0, True)
    )


def test_every_verb_blocks_from_threads_forks_and_supervised_processes(tmp_path):
    def trainer(mesh):
        mesh.note.blocking().call("trainer")

    with otp.start_tree(otp.Supervisor("root", [puppets(2)])) as tree:
        mesh = tree["root/m"]
        pids = mesh.pid.blocking().call()
        assert (
            set(mesh.pid.blocking().stream()) == set(pids.values())
            and mesh.pid.blocking().choose() in pids.values()
        )
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(mesh.slice(p=0).echo.blocking().call_one, range(100))) == list(range(100))
        mesh.note.blocking().broadcast("script")
        fork = multiprocessing.get_context("fork").Process(
            target=mesh.note.blocking(PATIENCE).call, args=["fork"]
        )
        fork.start()
        fork.join(PATIENCE)
        child = tree.run(tree["root"].start_child, otp.Process("t", trainer, mesh, restart="temporary"))
        assert tree.run(child.wait).reason == "normal"
        assert mesh.slice(p=1).noted.blocking().call_one() == ["script", "fork", "trainer"]

        gate = Gate(tmp_path)
        with pytest.raises(TimeoutError, match=r"did not answer do\(\) within 0.1 s"):
            mesh.do.blocking(timeout=0.1).call(gate.hold)
        gate.open()
    assert all(map(is_gone, pids.values()))
    with pytest.raises(otp.ActorDied, match="stopped with its tree"):
        mesh.pid.blocking().call()
    with pytest.raises(RuntimeError, match="has been closed"):
        tree.run(child.wait)


def test_a_background_tree_reports_a_failed_start_and_giving_up():
    with pytest.raises(otp.StartFailed, match="ZeroDivisionError"):
        otp.start_tree(puppets(kwargs={"on_start": lambda _: 1 / 0}))
    with pytest.raises(otp.SpecError, match="not a spec"):
        otp.start_tree("root")
    with (
        pytest.raises(otp.GaveUp, match="SIGKILL"),
        otp.start_tree(otp.Supervisor("root", [puppets()], max_restarts=0)) as tree,
    ):
        with pytest.raises(otp.ActorDied):
            tree["root/m"].do.blocking().call_one(die)
        wait_for(lambda: not tree["root"].running)


def test_a_background_tree_reports_an_error_that_is_no_exception():
    async def interrupted(task_status):
        raise KeyboardInterrupt("from a worker")

    with pytest.raises(KeyboardInterrupt, match="from a worker"):
        otp.start_tree(otp.Supervisor("root", [otp.Worker("w", interrupted)]))

"""Which signal a script gets, when it does not handle every one."""

import signal
import subprocess
import sys

import pytest

from otptorch.runtime import stop_signal
from tests.support import wait_for

HANDLERS = """
import asyncio, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])

def save(how):
    open(f"saved {rank} {how}", "w").close()
    os._exit(0)

def handle(*signums):
    for signum in signums:
        signal.signal(signum, lambda got, _: save(signal.Signals(got).name))

def train(wait=time.sleep):
    open(f"ready {rank}", "w").close()
    wait(600)

async def train_in_a_loop():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, save, "SIGTERM")
    open(f"ready {rank}", "w").close()
    await asyncio.sleep(600)

if rank in (0, 1):
    handle(*[signal.SIGTERM] * rank)
    try:
        train()
    except KeyboardInterrupt:
        save("KeyboardInterrupt")
elif rank == 2:
    handle(signal.SIGTERM)
    train(subprocess.Popen(["sleep", "600"]).wait)  # This has an `except KeyboardInterrupt` of its own.
elif rank == 3:
    asyncio.run(train_in_a_loop())
elif rank == 5:
    if len(sys.argv) == 1:
        os.execv(sys.executable, [sys.executable, "-S", __file__, "again"])
    handle(signal.SIGTERM)
    train()
else:
    handle(signal.SIGTERM, signal.SIGINT, signal.SIGXCPU)
    train()
"""


@pytest.mark.parametrize(
    ("signum", "expected"),
    [
        (
            signal.SIGINT,
            ["0 KeyboardInterrupt", "1 KeyboardInterrupt", "2 SIGTERM", "3 SIGTERM", "4 SIGINT", "5 SIGTERM"],
        ),
        (signal.SIGXCPU, ["1 SIGTERM", "2 SIGTERM", "3 SIGTERM", "4 SIGXCPU", "5 SIGTERM"]),
    ],
)
@pytest.mark.sampled
@pytest.mark.long
def test_a_rank_gets_the_launchers_signal_unless_it_would_only_save_on_sigterm(otptorch, signum, expected):
    (otptorch.folder / "s.py").write_text(HANDLERS)
    run = otptorch("launch", "--nproc-per-node", 6, "s.py")
    wait_for(lambda: len(list(run.folder.glob("ready *"))) == 6)
    run.process.send_signal(signum)
    run.wait(128 + signum)
    assert sorted(path.name.removeprefix("saved ") for path in run.folder.glob("saved *")) == expected
    assert run.events("incident") == []


WAIT = "print(flush=True); input()"
CATCH_SIGTERM = "import os, signal; signal.signal(signal.SIGTERM, print)"
# A fork that catches SIGTERM, as a DataLoader's worker does.
WITH_WORKER = f"import os\nif os.fork(): os.wait()\nelse: {CATCH_SIGTERM}; {WAIT}"


@pytest.mark.parametrize(
    ("argv", "signum", "expected"),
    [
        (["sh", "-c", "echo; read _"], signal.SIGUSR1, signal.SIGUSR1),
        (["sh", "-c", "trap : TERM; echo; read _"], signal.SIGUSR1, signal.SIGTERM),
        (["sh", "-c", "trap : TERM USR1; echo; read _"], signal.SIGUSR1, signal.SIGUSR1),
        (["sh", "-c", "trap : TERM; echo; read _"], signal.SIGINT, signal.SIGTERM),
        (["bash", "-c", "trap : TERM; echo; read _"], signal.SIGINT, signal.SIGTERM),
        (["sh", "-c", f'{sys.executable} -Sc "{CATCH_SIGTERM}; {WAIT}"; :'], signal.SIGINT, signal.SIGTERM),
        ([sys.executable, "-Sc", WITH_WORKER], signal.SIGINT, signal.SIGINT),
    ],
)
def test_a_program_is_judged_by_the_signals_that_its_processes_catch(argv, signum, expected):
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        chosen = stop_signal.for_program(program.pid, signum)
        program.communicate(b"\n")
    assert chosen == expected

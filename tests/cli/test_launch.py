"""`otptorch launch` with scripts that know nothing of TorchFT."""

import ast
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from otptorch.cli import main
from otptorch.journal import causes
from otptorch.training import Script
from otptorch.training.script.cold import why_cold
from otptorch.training.script.integrated import integrated
from tests.support import OTPTORCH, controllers, wait_for

DDP = Path(__file__).with_name("scripts") / "ddp.py"

AS_UNDER_PYTHON = """
import atexit, json, multiprocessing, os, pickle, random, signal, socket, sys, threading
import neighbour

class Local: pass
def square(x): return x * x

if __name__ == "__main__":
    import numpy, torch  # Only here, so that the pool's worker does not spend seconds on them too.
    atexit.register(print, "atexit", flush=True)
    threading.Timer(0.2, print, ["thread"]).start()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        squares = pool.map(square, [2, 3])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    torch.distributed.init_process_group("gloo", init_method=address, rank=0, world_size=1)
    loader = torch.utils.data.DataLoader([1, 2], num_workers=1, persistent_workers=True)
    print(sys.argv, __name__, __file__, __spec__, sys.path[0], os.getcwd())
    print(squares, list(loader), sys.stdin.read(), signal.getsignal(signal.SIGTERM))
    print(type(pickle.loads(pickle.dumps(Local()))), threading.current_thread().name)
    print(signal.getsignal(signal.SIGINT).__name__, sys.flags, "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ)
    sys.exit(0)
"""


def launch(folder, *words):
    argv = [OTPTORCH, "launch", "--run-dir", "run", *map(str, words)]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.usefixtures("no_leftovers")
@pytest.mark.thorough
def test_a_script_runs_and_ends_as_it_does_under_python(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").touch()
    (tmp_path / "code/script.py").write_text(AS_UNDER_PYTHON, encoding="utf-8-sig", newline="\r\n")
    words = ["code/script.py", "--replicas", "--", "a b", "-m"]
    python = [sys.executable, *words]
    expected = subprocess.check_output(python, cwd=tmp_path, text=True, stdin=subprocess.DEVNULL)
    result = launch(tmp_path, *words)
    assert result.returncode == 0 and sorted(result.stdout.splitlines()) == sorted(expected.splitlines())
    assert result.stdout.endswith("atexit\n")


@pytest.mark.usefixtures("no_leftovers")
@pytest.mark.long
def test_ranks_get_torchruns_variables_and_their_own_randomness(tmp_path):
    (tmp_path / "show.py").write_text(
        "import json, os, random, numpy, torch\n"
        "draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]\n"
        "torch.distributed.init_process_group('gloo'); torch.distributed.barrier()\n"
        "print(json.dumps({**os.environ, 'draws': draws, 'main': __spec__.name}))"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        "--standalone",
        "--nnodes=2",
        "--nproc_per_node",
        2,
        "--max_restarts=1",
        "--master_addr",
        "localhost",
    ]
    result = launch(tmp_path, *flags, "--master-port", port, "-m", "show")
    assert result.returncode == 0, result.stderr
    ranks = sorted(map(json.loads, result.stdout.splitlines()), key=lambda env: env["RANK"])
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"]
    assert ["".join(env[name] for name in names) for env in ranks] == ["000422", "110422", "201422", "311422"]
    names = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "main"]
    assert {tuple(env[name] for name in names) for env in ranks} == {
        ("localhost", str(port), "0", "1", "show")
    }
    assert (
        len({draw for env in ranks for draw in env["draws"]}) == 12 and "TORCHFT_LIGHTHOUSE" not in ranks[0]
    )


@pytest.mark.long
def test_a_program_is_restarted_k_times_over_the_whole_run(otptorch):
    command = ["sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT >> attempts; exit 7"]
    run = otptorch("launch", "--max-restarts", 2, "--no-python", *command)
    assert "exited with code 7" in run.wait(1) and (run.folder / "attempts").read_text() == "0\n1\n2\n"
    assert len(run.events("allocation_granted")) == 1


@pytest.mark.thorough
def test_a_script_that_sets_what_torch_reads_at_import_starts_cold_and_says_so(otptorch):
    source = (
        "import os\nos.environ['OMP_NUM_THREADS'] = '3'\nos.environ['TORCH_LOGS'] = '+dynamo'\nimport torch\n"
    )
    (otptorch.folder / "s.py").write_text(
        f"{source}print('level', torch._dynamo.eval_frame.log.getEffectiveLevel())"
    )
    console = otptorch("launch", "s.py").wait()
    assert "starts cold: s.py sets OMP_NUM_THREADS" in console and "level 10" in console


@pytest.mark.parametrize(
    ("source", "is_cold"),
    [
        ("import os; os.environ.setdefault('TORCH_LOGS', 'x')", True),
        ("import os; os.environ.update(TORCHDYNAMO_DISABLE='1')", True),
        ("from os import environ\nfor name in ['MKL_NUM_THREADS']: environ[name] = '1'", True),
        ("import settings.env", True),
        (
            "import os; os.environ['A'] = os.environ.get('TORCH_HOME', os.environ['OMP_NUM_THREADS'])",
            False,
        ),
        ("print('TORCH_LOGS')", False),
        ("def (", False),
    ],
)
def test_what_calls_for_a_cold_start(tmp_path, source, is_cold):
    (tmp_path / "settings").mkdir()
    (tmp_path / "settings/env.py").write_text("from . import deeper")
    (tmp_path / "settings/deeper.py").write_text("import os\nos.putenv('TORCH_LOGS', 'x')")
    (tmp_path / "s.py").write_text(source)
    assert bool(why_cold(Script(tmp_path / "s.py"))) == is_cold


def test_a_script_is_parsed_once_for_all_questions_and_again_after_an_edit(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("import otptorch.integrations.accelerate")
    (tmp_path / "s.py").write_text("import beside")
    script = Script(tmp_path / "s.py")
    monkeypatch.setattr(ast, "parse", parse := Mock(wraps=ast.parse))
    assert integrated(script) and not why_cold(script)
    assert parse.call_count == 2
    (tmp_path / "beside.py").write_text("import os; os.environ['TORCH_LOGS'] = 'x'")
    assert not integrated(script) and why_cold(script)
    assert parse.call_count == 3


def test_an_integration_may_be_named_in_an_argument_as_lightnings_cli_takes_it(tmp_path):
    (tmp_path / "s.py").write_text("import lightning")
    found = integrated(
        Script(tmp_path / "s.py", "--trainer.strategy.class_path=otptorch.integrations.lightning.Strategy")
    )
    assert "otptorch.integrations.lightning" in found.preload
    assert not integrated(Script(tmp_path / "s.py", "--trainer.strategy=ddp"))


@pytest.mark.long
def test_a_culprit_that_exits_slowly_comes_last_on_the_screen_and_the_rest_are_victims(otptorch):
    run = otptorch("launch", "--nproc-per-node", 4, "--shutdown-timeout", 1, DDP, "raise")
    console = run.wait(1)
    (incident,) = run.events("incident")
    assert (incident.culprit.rank, [victim.rank for victim in incident.victims]) == (2, [0, 1, 3])
    story = console.rpartition("The first failure")[2]
    assert f"rank 2 on {socket.gethostname()}" in story and story.rstrip().endswith("ValueError: a bad batch")
    assert "victims: ranks 0, 1, 3" in console


@pytest.mark.long
def test_a_rank_is_not_blamed_for_an_exception_that_it_handles_in_passing_or_after_it_failed(otptorch):
    run = otptorch("launch", "--nproc-per-node", 3, "--shutdown-timeout", 0.1, DDP.with_name("bystanders.py"))
    run.wait(1)
    (incident,) = run.events("incident")
    assert (incident.culprit.rank, incident.cause.message) == (2, "a bad batch")


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    with controllers(tmp_path_factory.mktemp("ddp")) as start:
        run = start("launch", "--nproc-per-node", 3, "--max-restarts", 10, "--hang-timeout", 3, DDP)
        yield run
        wait_until_training(run)
        (run.folder / "enough").touch()
        run.wait()


def wait_until_training(run):
    attempt = len(run.events("incident"))
    wait_for(lambda: all((run.folder / f"training {attempt} {rank}").exists() for rank in range(3)))


@pytest.mark.parametrize(("kind", "rank"), [("hang", 1), ("hang-gil", 2), ("freeze", 0), ("kill", 1)])
@pytest.mark.sampled
def test_the_rank_that_the_others_wait_for_is_found_by_its_collective_count(ddp, kind, rank):
    wait_until_training(ddp)
    incident = ddp.wait_for("incident", after=ddp.inject(kind, rank=rank))
    assert incident.culprit.rank == rank and len(incident.victims) == 2
    if kind != "kill":
        assert isinstance(incident.cause, causes.Hung) and len(incident.stacks) == 3
        assert all("ddp.py" in stack for stack in incident.stacks.values())


@pytest.mark.thorough
def test_a_script_with_no_sign_of_progress_is_never_killed_on_a_guess_but_a_frozen_one_is(otptorch):
    (otptorch.folder / "s.py").write_text(
        "import itertools, os, time, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "time.sleep(1.5)\n"
        "sum(itertools.repeat(0, 300_000_000))\n"
        "open(f'quiet {os.environ[\"RANK\"]}', 'w').close()\n"
        "time.sleep(600)"
    )
    run = otptorch("launch", "--nproc-per-node", 2, "--hang-timeout", 0.2, "s.py")
    wait_for(lambda: len(list(run.folder.glob("quiet *"))) == 2 or run.events("incident"))
    assert run.events("incident") == []
    os.kill(run.pid(0, rank=1), signal.SIGSTOP)
    run.wait(1)
    assert [(event.culprit.rank, event.cause.frozen) for event in run.events("incident")] == [(1, True)]


@pytest.mark.thorough
def test_a_signal_is_passed_on_with_the_whole_grace(otptorch):
    run = otptorch("launch", "--nproc-per-node", 3, "--shutdown-timeout", 100, DDP, "slow save")
    wait_until_training(run)
    run.process.send_signal(signal.SIGUSR1)
    run.wait(128 + signal.SIGUSR1)
    assert sorted(path.name for path in run.folder.glob("saved *")) == [
        f"saved {n} SIGUSR1" for n in range(3)
    ]


@pytest.mark.parametrize(("prefix", "stopped_by"), [((), signal.SIGHUP), (("nohup",), signal.SIGTERM)])
def test_a_hang_up_stops_the_job_except_under_nohup(otptorch, prefix, stopped_by):
    run = otptorch("launch", "--no-python", "sleep", 600, prefix=prefix)
    run.wait_for("child_started", rank=0)
    for signum in sorted({signal.SIGHUP, stopped_by}):
        run.process.send_signal(signum)
    run.wait(128 + stopped_by)


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["--tee", "4", DDP], "3 for both"),
        (["--local-ranks-filter", "all", DDP], "numbers with commas"),
        (["--log-dir", DDP, DDP], "Name a folder"),
        (["--logs-specs", "mine", DDP], "Use one of 'default'"),
        (["--signals-to-handle", "SIGKILL", DDP], "such as SIGUSR1"),
        (["--nnodes", "4:1", DDP], "MIN:MAX"),
        (["--rdzv-endpoint", "localhost:99999", DDP], "HOST:PORT"),
        (["--rdzv-conf", "timeout", DDP], "KEY=VALUE"),
        (["--nnodes=2", "--node-rank=2", DDP], "from 0 to 1"),
        (["--nnodes=2", "--node-rank=1", "--rdzv-conf=timeout=soon", DDP], "number of seconds"),
        (["--nnodes=2", "--node-rank=1", "--on=slurm", DDP], "leave out --on"),
        (["--nnodes=3", "--node-rank=1", "--replicas=2", DDP], "a multiple of --replicas"),
        (["--nnodes=2", "--rdzv-endpoint=localhost:0", DDP], "from 1 to 65535"),
        (["--nnodes=2", "--rdzv-endpoint=localhost", "--rdzv-backend=etcd", DDP], "--rdzv-backend c10d"),
        (["--nproc-per-node", "many", DDP], "gpu, cpu or auto"),
        (["--nproc-per-node", "gpu", DDP], "shows no GPU"),
        (["--replicas", "2", "--min-replicas", "3", DDP], "Lower min_replicas"),
        (["missing.py"], "Check the path"),
        ([], "needs a script"),
    ],
)
def test_a_wrong_call_is_status_2_with_the_cure(capsys, monkeypatch, words, cure):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert main(["launch", *map(str, words)]) == 2 and cure in capsys.readouterr().err


@pytest.mark.parametrize("name", ["PET_MAX_RESTARTS", "PET_STANDALONE", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
def test_a_wrong_variable_is_named(capsys, monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    assert main(["launch", str(DDP)]) == 2 and f"{name} is 'yes'" in capsys.readouterr().err

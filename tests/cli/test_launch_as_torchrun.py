"""The same lines under the real torchrun and under `otptorch launch`, and what each gives the script."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from otptorch.cli import make_parser
from otptorch.cli.launch.command import script_words
from otptorch.cli.launch.flags import read_variables
from tests.support import OTPTORCH, PATIENCE, needs_namespaces, wait_for

WITNESS = Path(__file__).with_name("scripts") / "witness.py"
LAUNCHERS = {"torchrun": [sys.executable, "-m", "torch.distributed.run"], "ours": [OTPTORCH, "launch"]}
# torchrun's store listens on every interface, so each launcher gets a network of its own.
ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-c"]
ISOLATED += ['PATH=$PATH:/sbin ip link set lo up && hostname localhost && exec "$@"', "sh"]
# These name a free port, a loopback address or the launcher's own folder.
DIFFERING = {"MASTER_ADDR", "MASTER_PORT", "PWD", "_"}
# Our choice of the network, the agent's socket, and what the warm parent's import of torch._dynamo sets.
OURS_ALONE = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OTPTORCH_TUNNELS", "TORCHINDUCTOR_CACHE_DIR"}


def torchruns_parser():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


def torchruns_flags():
    return [
        action for action in torchruns_parser()._actions if action.option_strings and action.dest != "help"
    ]


def a_value_for(action):
    return action.choices[-1] if action.choices else "7"


def our_options(*words):
    options = make_parser().parse_args(["launch", *words])
    read_variables(options)
    return options


def test_every_flag_and_abbreviation_that_torchrun_takes_has_the_same_value_here(capsys):
    theirs, ours = torchruns_parser(), make_parser()
    compared = 0
    for action in torchruns_flags():
        for flag in {name[:end] for name in action.option_strings for end in range(2, len(name) + 1)} - {
            "--"
        }:
            words = [flag, *([] if action.nargs == 0 else [a_value_for(action)]), "train.py"]
            try:
                expected = getattr(theirs.parse_args(words), action.dest)
            except SystemExit:  # It is the start of several flags.
                continue
            assert getattr(ours.parse_args(["launch", *words]), action.dest) == expected, words
            compared += 1
    assert compared > 150


def test_every_variable_stands_for_its_flag_as_under_torchrun_and_a_flag_outranks_it(monkeypatch):
    for action in torchruns_flags():
        monkeypatch.setenv(f"PET_{action.dest.upper()}", a_value_for(action))
    words = ["--max-restarts", "0", "--nnodes=1", "train.py"]
    expected, options = torchruns_parser().parse_args(words), our_options(*words)
    for action in torchruns_flags():
        assert getattr(options, action.dest) == getattr(expected, action.dest), action.dest
    assert (options.max_restarts, options.nnodes, options.node_rank) == (0, "1", 7)


@pytest.mark.parametrize(
    "words",
    [
        "s.py -- --n 3",
        "s.py -- -- x",
        "-- s.py -- x",
        "s.py --epochs 3 -- x",
        "-t3 -m s --tee 1 --nnodes 2 -m",
        "--duplicate-stdout-filters a,,b,c s.py --help",
    ],
)
def test_the_scripts_words_are_those_that_torchrun_finds(words):
    expected, options = torchruns_parser().parse_args(words.split()), our_options(*words.split())
    assert script_words(options) == [expected.training_script, *expected.training_script_args]
    assert (options.tee, options.duplicate_stdout_filters or []) == (
        expected.tee,
        expected.duplicate_stdout_filters,
    )


class Launched:
    """One launcher at work on the witness, in a folder of its own."""

    def __init__(self, folder, argv, env):
        self.folder = folder / "work"
        self.folder.mkdir(parents=True)
        (self.folder / "witness.py").write_bytes(WITNESS.read_bytes())
        env = os.environ | {"TMPDIR": str(folder), "SEEN": "seen"} | env
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(argv, cwd=self.folder, env=env, stdout=stdout, stderr=stderr)

    def has_seen(self, pattern):
        assert self.process.poll() is None, (self.folder.parent / "stderr").read_text()
        return len(list(self.folder.glob(f"seen/{pattern}.json")))

    def is_at_rest(self):
        """torchrun loses a signal that comes while it starts its ranks, or its copying of their logs."""
        is_copying = all(file.stat().st_size for file in self.folder.glob("logs/*/*/filtered_*.log"))
        return is_copying and psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING

    def outcome(self, has_run_id, has_log_dir):
        """All that the two launchers must agree on."""
        seen = {file.name: json.loads(file.read_text()) for file in self.folder.glob("seen/*.json")}
        for each in seen.values():
            assert {"MASTER_ADDR", "MASTER_PORT"} < each["env"].keys()
            env = {name: self._placeless(value) for name, value in each["env"].items()}
            if not has_run_id:
                assert env.pop("TORCHELASTIC_RUN_ID")
            if not has_log_dir:  # torchrun then makes a temporary folder. Our run folder has all that.
                del env["TORCHELASTIC_ERROR_FILE"]
            each["env"] = {name: env[name] for name in env.keys() - DIFFERING - OURS_ALONE}
        logs = {
            self._placeless(str(path)): path.is_file() and sorted(path.read_text().splitlines())
            for path in self.folder.glob("logs/**/*")
        }
        console = {
            name: sorted(
                re.findall(r"^.*witness \d.*", (self.folder.parent / name).read_text(), re.MULTILINE)
            )
            for name in ("stdout", "stderr")
        }
        return {"seen": seen, "logs": logs, "console": console}

    def _placeless(self, text):
        """Without this launcher's own folder, and the random part of its logs' folder."""
        text = text.replace(f"{self.folder}/", "").replace(str(self.folder.parent), "")
        return re.sub(r"logs/(.*?)_\w{8}(/|$)", r"logs/\1\2", text)


def case(name, line, env="", signum=None, ranks=2):
    variables = dict(word.split("=") for word in env.split())
    return pytest.param(line.split(), variables, signum, ranks, id=name)


C10D = "--rdzv_backend c10d --rdzv_endpoint=localhost:0"
TITANS_FLAGS = f"--nproc_per_node=2 {C10D} --local-ranks-filter 0 --role rank --tee 3"


@pytest.mark.parametrize(
    ("words", "env", "signum", "ranks"),
    [
        case(
            "most flags",
            f"{C10D} --rdzv-id job7 --max-r 1 --log-dir logs -r 1:1,2:2 --tee 0:3,2:1,3:2 "
            "--local-ranks-filter 0,1,2 --duplicate-stdout-filters apple,,,plum "
            "--duplicate_stderr_filters pear "
            "--monitor-i 0.05 "
            "--signals-to-handle SIGTERM,SIGUSR2 witness.py -- --gpu ${local_rank} $$ $other",
            "PET_NPROC_PER_NODE=4 PET_ROLE=trainer PET_MAX_RESTARTS=0 "
            "CUDA_VISIBLE_DEVICES=3,4,5,6,7 FAIL_ONCE=1",
            signal.SIGUSR2,
            ranks=4,
        ),
        case(
            "TorchTitan's",
            f"{TITANS_FLAGS} -m witness --module llama3 --config llama3_debugmodel",
            "PYTORCH_ALLOC_CONF=expandable_segments:True TORCHFT_LIGHTHOUSE=http://localhost:29510",
            signal.SIGINT,
        ),
        case(
            "virtual local ranks",
            "--standalone --nproc-per-node 2 --virtual-local-rank -t 1 witness.py ${local_rank}",
            "CUDA_VISIBLE_DEVICES=5,3 TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE=${rank}/${role_name}|",
            signal.SIGHUP,
        ),
        case(
            "a program",
            f"{C10D} --nnodes 1:1 --nproc-per-node 2 --no-python {sys.executable} witness.py $local_rank",
            "OMP_NUM_THREADS=2 TORCH_NCCL_ASYNC_ERROR_HANDLING=3",
            signal.SIGQUIT,
        ),
        case(
            "another Python",
            f"{C10D} --signals-to-handle SIGALRM --nproc-per-node 2 -m witness",
            f"PYTHON_EXEC={Path(sys.executable).resolve()}",
            signal.SIGALRM,
        ),
        case("by path", f"{C10D} --run-path --no-python --start-method fork {WITNESS} a", ranks=1),
    ],
)
@pytest.mark.sampled
@pytest.mark.long
@pytest.mark.usefixtures("no_leftovers")
def test_the_script_cannot_tell_the_launchers_apart(tmp_path, words, env, signum, ranks):
    needs_namespaces()
    if signum:
        env = env | {"AWAIT_SIGNAL": "1"}
    last_attempt = int("FAIL_ONCE" in env)
    runs = {
        name: Launched(tmp_path / name, [*ISOLATED, *argv, *words], env) for name, argv in LAUNCHERS.items()
    }
    for run in runs.values():
        if signum:
            wait_for(lambda run=run: run.has_seen(f"{last_attempt}.*") == ranks)
            wait_for(run.is_at_rest)
            run.process.send_signal(signum)
    statuses = {name: run.process.wait(PATIENCE) for name, run in runs.items()}
    assert statuses == ({"torchrun": 1, "ours": 128 + signum} if signum else {"torchrun": 0, "ours": 0})
    theirs, ours = (run.outcome("--rdzv-id" in words, "--log-dir" in words) for run in runs.values())
    for part in theirs:
        assert ours[part] == theirs[part], part
    assert len(ours["seen"]) == ranks * (last_attempt + 1) and ours["console"]["stdout"]
    assert ours["seen"][f"{last_attempt}.0.json"]["signal"] == (signum and signum.name)


TITAN_ON_CPUS = """
from pathlib import Path
from otptorch.training.compat import titan_cpu
from otptorch.training.demo import corpus, model
from otptorch.training.titan.trainer import release

def small():
    titan_cpu.use_cpu()
    config = model.small_llama_config(corpus.prepare(Path.cwd(), None), Path("outputs"), steps=2, seed=0)
    config = release.adapt_config(config)
    release.adapt_config_to_cpu(config)
    return config
"""


@pytest.mark.thorough
def test_torchtitan_trains_by_its_own_launch_line(otptorch):
    pytest.importorskip("torchtitan.train")
    (otptorch.folder / "on_cpus.py").write_text(TITAN_ON_CPUS)
    flags = TITANS_FLAGS.replace("=2", "=1").split()
    console = otptorch(
        "launch", *flags, "-m", "torchtitan.train", "--module", "on_cpus", "--config", "small"
    ).wait()
    assert re.search(r"^\[rank0\]:.*Training completed", console, re.MULTILINE)


PLUG_IN = """
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

class Flat(DefaultLogsSpecs):
    def reify(self, envs):
        destinations = super().reify(envs)
        for rank in envs:
            destinations.stdouts[rank] = destinations.tee_stdouts[rank] = f"{self.root_log_dir}/out{rank}"
        return destinations
"""


@pytest.mark.thorough
def test_a_plug_in_chooses_the_log_files(otptorch):
    (otptorch.folder / "flat.py").write_text(PLUG_IN)
    (otptorch.folder / "flat-1.dist-info").mkdir()
    (otptorch.folder / "flat-1.dist-info/METADATA").write_text("Name: flat\nVersion: 1\n")
    (otptorch.folder / "flat-1.dist-info/entry_points.txt").write_text(
        "[torchrun.logs_specs]\nflat = flat:Flat\n"
    )
    words = ["--logs-specs", "flat", "--log-dir", "logs", "-r", 2, WITNESS]
    console = otptorch("launch", *words, env={"PYTHONPATH": str(otptorch.folder)}).wait()
    assert "[default0]:witness 0 has an apple, and <stdout>" in console and "<stderr>" not in console
    assert "<stdout>" in (otptorch.folder / "logs/out0").read_text()
    assert "<stderr>" in next(otptorch.folder.glob("logs/*/attempt_0/0/stderr.log")).read_text()

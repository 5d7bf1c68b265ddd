"""How `launch` tells a script that uses an integration, its flags, and a script that never joins."""

import pytest

from otptorch import SpecError
from otptorch.cli import make_parser, replica_options
from otptorch.training import Checkpoints, DiLoCo, EveryStep, LocalSGD, Script, TrainingJob
from otptorch.training.script.integrated import IntegratedScript
from tests.integrations.support import assert_refused


def job_of(folder, source, **settings):
    (folder / "train.py").write_text(source)
    return TrainingJob("job", Script(folder / "train.py"), **settings)


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ("from otptorch.integrations.transformers import Trainer", "transformers"),
        ("def main():\n    import otptorch.integrations.lightning as ours", "lightning"),
        ("from otptorch.integrations import accelerate", "accelerate"),
        ("import beside", "accelerate"),
    ],
)
def test_an_import_of_an_integration_makes_a_script_one_of_replicas(tmp_path, source, framework):
    (tmp_path / "beside.py").write_text("from otptorch.integrations.accelerate import Accelerator")
    job = job_of(tmp_path, source, replicas=2, sync=DiLoCo(), checkpoints=Checkpoints("saves"))
    assert isinstance(job.workload, IntegratedScript)
    assert [each for each in job.program.preload if "integrations" in each] == [
        f"otptorch.integrations.{framework}"
    ]


def test_without_replicas_or_the_import_a_script_is_left_as_it_is(tmp_path):
    assert isinstance(
        job_of(tmp_path, "import otptorch.integrations.lightning", replicas=None).workload, Script
    )
    with pytest.raises(SpecError, match=r"imports one of otptorch\.integrations"):
        job_of(tmp_path, "# import otptorch.integrations.lightning", replicas=2, sync=DiLoCo())


def test_a_script_that_sets_its_frameworks_variables_imports_it_itself(tmp_path):
    source = "import os\nos.environ['HF_HOME'] = 'cache'\nimport otptorch.integrations.transformers"
    program = job_of(tmp_path, source).program
    assert not program.cold and not [each for each in program.preload if "integrations" in each]


def arguments_of(flags):
    return replica_options.job_arguments(make_parser().parse_args(["launch", *flags.split(), "train.py"]))


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("", "sync", EveryStep()),
        ("", "checkpoints", None),
        ("--sync exact", "sync", EveryStep(exact=True)),
        ("--sync local-sgd", "sync", LocalSGD()),
        ("--sync diloco --sync-every 7", "sync", DiLoCo(7)),
        ("--checkpoints /saves", "checkpoints", Checkpoints("/saves")),
        (
            "--checkpoints /saves --checkpoint-every 9 --keep-checkpoints 1",
            "checkpoints",
            Checkpoints("/saves", every=9, keep=1),
        ),
    ],
)
def test_the_flags_choose_the_sync_mode_and_the_checkpoints(flags, name, expected):
    assert arguments_of(f"--replicas 2 {flags}")[name] == expected


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--replicas 2 --sync-every 5", "Add --sync local-sgd"),
        ("--replicas 2 --sync diloco --sync-every 0", "every"),
        ("--replicas 2 --checkpoint-every 5", "--checkpoints FOLDER"),
        ("--sync diloco", "Add --replicas"),
        ("--checkpoints saves", "Add --replicas"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, cure):
    with pytest.raises(SpecError, match=cure):
        arguments_of(flags)


TRAINS_ALONE = """
import torch
{}
optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
for _ in range(5):
    optimizer.step()
open("trained", "w").close()
"""


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize("line", ["", "import torchft", "import otptorch.integrations.accelerate"])
def test_replicas_of_a_script_that_trains_without_joining_fail(otptorch, line):
    (otptorch.folder / "train.py").write_text(TRAINS_ALONE.format(line))
    assert_refused(otptorch("launch", "--replicas", 2, "train.py"), "--replicas would train separate models")
    # One that imports a way to join might yet have done so.
    assert (otptorch.folder / "trained").exists() == bool(line)

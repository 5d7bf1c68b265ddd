"""What cannot work on replicas ends the job at the first try, and is named."""

import json

import pytest

from tests.integrations import support
from tests.integrations.support import ENV, assert_refused

pytestmark = pytest.mark.thorough

TRAINER = """
import torch, transformers
from otptorch.integrations.transformers import Trainer
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(8, (32, 4))]
fsdp1 = {'version': 1, 'sync_module_states': False}
def arguments(**options):
    return transformers.TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none", **options)
def trainer(given=None, **options):
    return Trainer(model, given or arguments(), train_dataset=samples, **options)
"""
ACCELERATE = """
import accelerate, torch
from otptorch.integrations.accelerate import Accelerator
def prepared(batches=8, **options):
    global accelerator, model, optimizer, loader
    accelerator, model = Accelerator(cpu=True, **options), torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.ones(batches, 2), drop_last=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    return loader
"""
LIGHTNING = """
import lightning, torch
from otptorch.integrations.lightning import Strategy
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
def fit(**options):
    trainer = lightning.Trainer(**dict(strategy=Strategy(), accelerator="cpu", max_steps=4) | options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(16, 2)))
"""
FSDP1 = f"import sys; sys.path.append({str(support.SCRIPTS)!r}); __import__('stand_ins').fsdp_as_on_gpus()\n"

# These are found before the job has a state, so one script can try them all. Each has what it is told.
BEFORE_TRAINING = {
    TRAINER: {
        "given = arguments(); given.deepspeed = 'config.json'; trainer(given)": "DeepSpeed averages",
        "trainer(arguments(auto_find_batch_size=True))": "auto_find_batch_size could",
        "trainer(arguments(accelerator_config={'split_batches': True}))": "split_batches keeps",
        "trainer().hyperparameter_search()": "hyperparameter_search trains many",
        "trainer(optimizers=(torch.optim.LBFGS(model.parameters()), None)).train()": "LBFGS computes",
        FSDP1 + "trainer(arguments(fsdp=True, fsdp_config=fsdp1))": "FSDP1 hides",
    },
    ACCELERATE: {
        "Accelerator(deepspeed_plugin='any')": "DeepSpeed averages",
        "Accelerator(megatron_lm_plugin='any')": "Megatron-LM averages",
        "prepared(dataloader_config=accelerate.DataLoaderConfiguration(split_batches=True))": (
            "split_batches keeps"
        ),
        "prepared(dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=True))": (
            "with use_stateful_dataloader"
        ),
        "plugin = accelerate.utils.GradientAccumulationPlugin(2, sync_with_dataloader=False)\n"
        "prepared(gradient_accumulation_plugin=plugin)": "Leave sync_with_dataloader on",
        "iter(prepared(batches=1))": "no batch for each of 2 replicas",
        "prepared(); accelerator.backward(model(torch.ones(2)).sum())": "it trains outside a loop",
        "prepared(); optimizer.step(lambda: 0)": "take no closure",
        FSDP1
        + "prepared(fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=1))": "FSDP1 hides",
    },
    LIGHTNING: {
        "fit(devices=2)": "make 2 ranks, and a replica has 1",
        "fit(val_check_interval='00:00:01:00')": "a val_check_interval in time",
        "Module.configure_optimizers = lambda self: torch.optim.LBFGS(self.parameters()); fit()": "LBFGS",
        "Module.training_step = lambda self, dataloader_iter: None; fit()": "takes a dataloader_iter",
    },
}
TRIES_ALL = """
import json, os
from otptorch.training.protocol.sync import UnfitLoop
said = []
for code in {!r}:
    try:
        exec(code)
        said.append("nothing")
    except UnfitLoop as error:
        said.append(str(error))
        last = error
with open(f"said-{{os.environ['REPLICA_GROUP_ID']}}.tmp", "w") as file:
    json.dump(said, file)
os.replace(file.name, "said.json")
raise last
"""


def launch(otptorch, source, *flags):
    (otptorch.folder / "train.py").write_text(source)
    return otptorch("launch", "--replicas", 2, *flags, "train.py", env=ENV)


@pytest.mark.parametrize("start", BEFORE_TRAINING, ids=["trainer", "accelerate", "lightning"])
def test_settings_that_cannot_work(otptorch, start):
    cases = BEFORE_TRAINING[start]
    assert_refused(launch(otptorch, start + TRIES_ALL.format(list(cases))), [*cases.values()][-1])
    said = json.loads((otptorch.folder / "said.json").read_text())
    assert [each for each, words in zip(said, cases.values(), strict=True) if words not in each] == []


ONE_OF_EACH = "needs one accelerator.backward(loss)"
IN_THE_FIRST_STEP = {
    "own accumulation": (
        ACCELERATE + "for x in prepared(): accelerator.backward(model(x).sum())",
        ONE_OF_EACH,
    ),
    "reading ahead": (ACCELERATE + "list(prepared())", "accelerator.weigh(loss, count)"),
    "no accumulate": (
        ACCELERATE + "for x in prepared(gradient_accumulation_steps=2): accelerator.backward(model(x).sum())",
        "needs `with accelerator.accumulate(model)`",
    ),
    "an epoch that is ended": (
        LIGHTNING + "Module.on_train_batch_start = lambda *_: -1; fit()",
        "on_train_batch_start has ended an epoch",
    ),
}


@pytest.mark.parametrize("case", IN_THE_FIRST_STEP)
def test_loops_that_cannot_work(otptorch, case):
    source, words = IN_THE_FIRST_STEP[case]
    assert_refused(launch(otptorch, source), words)


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ((), {"clips_by_hand": True}, "Use self.clip_gradients"),
        ((), {"accumulates": True}, "has stepped no optimizer"),
        (("--sync", "diloco"), {}, "Use --sync every-step"),
    ],
    ids=["clipping by hand", "accumulation", "rounds"],
)
def test_manual_optimization_that_cannot_work(otptorch, flags, options, words):
    assert_refused(support.launch(otptorch, "with_manual_lightning.py", *flags, **options), words)


def test_manual_optimization_with_a_spare_goes_on_and_with_too_few_is_saved_and_ended(otptorch):
    run = support.launch(otptorch, "with_manual_lightning.py", arguments={"max_steps": 10**6})
    run.wait_for("step_committed", step=2)
    assert run.command("scale", 3).returncode == 0
    run.wait_for("step_committed", replica=2)
    assert run.command("scale", 1).returncode == 0
    assert "one has left for good" in " ".join(run.wait(1).split())
    assert run.events("checkpoint_saved")[-1].step == run.events("step_committed")[-1].step


@pytest.mark.parametrize(
    "source",
    [TRAINER + "trainer().train(); trainer().train()", LIGHTNING + "fit(); fit()"],
    ids=["trainer", "fit"],
)
def test_a_second_training(otptorch, source):
    assert "a job trains once" in " ".join(launch(otptorch, source).wait(1).split())

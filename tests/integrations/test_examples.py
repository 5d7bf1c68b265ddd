"""The integrations' examples, each through a kill of replica 0."""

import json
import pydoc_data.topics
import re
import subprocess
import sys

import pytest

from tests.integrations.support import ENV, assert_healed
from tests.support import PATIENCE, ROOT

pytestmark = pytest.mark.thorough


def through_a_kill(otptorch, example, *words):
    run = otptorch("launch", "--replicas", 2, ROOT / "examples" / example, *words, env=ENV)
    run.wait_for("step_committed", step=3)
    run.inject("kill", replica=0)
    run.wait()
    assert_healed(run, 0)
    return run


def save_tiny_gpt2(folder):
    import transformers

    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(pydoc_data.topics.topics.values(), 300)
    tokenizer.save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=64, n_embd=32, n_layer=1, n_head=2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


LOADS_WITHOUT_US = """
import sys
sys.modules["otptorch"] = None
import transformers
transformers.AutoModelForCausalLM.from_pretrained("lora/merged")
"""


def test_lora_gives_a_model_that_loads_without_otptorch(otptorch):
    save_tiny_gpt2(otptorch.folder / "tiny")
    run = through_a_kill(otptorch, "transformers_lora.py", "--model", "tiny", "--steps", 200)
    logs = json.loads((run.folder / "lora/checkpoint-200/trainer_state.json").read_text())["log_history"]
    before, _, after = (each["eval_loss"] for each in logs if "eval_loss" in each)
    assert after < before
    subprocess.run([sys.executable, "-c", LOADS_WITHOUT_US], cwd=run.folder, check=True, timeout=PATIENCE)


def test_lightnings_leaves_one_run_and_its_best_checkpoint(otptorch):
    run = through_a_kill(otptorch, "lightning_text.py", "--epochs", 2, "--width", 16)
    (version,) = (run.folder / "lightning_logs").iterdir()
    assert [each.name.partition("-")[0] for each in (version / "checkpoints").iterdir()] == ["epoch=1"]


def test_accelerates_prints_each_epoch_once_and_saves_its_model(otptorch):
    run = through_a_kill(otptorch, "accelerate_words.py", "--epochs", 3)
    losses = [float(each) for each in re.findall(r"held-out loss (\S+)", run.console)]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert (run.folder / "words/model.safetensors").exists()

"""Fine-tunes distilgpt2 with LoRA on the language reference that comes with Python. It needs `peft`.

    otptorch launch --replicas 2 --run-dir run examples/transformers_lora.py
    otptorch inject run kill --replica 0    # from another terminal, once it trains

The result is an ordinary model, for `AutoModelForCausalLM.from_pretrained("lora/merged")`.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import peft
import transformers

from otptorch.integrations.transformers import Trainer  # In place of transformers.Trainer.

HELD_OUT_SAMPLES = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on the Hub, or its folder")
parser.add_argument("--output", type=Path, default=Path("lora"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
options = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))

tokens = tokenizer("\n".join(pydoc_data.topics.topics.values()), verbose=False).input_ids
pieces = [tokens[at : at + options.length] for at in range(0, len(tokens) - options.length, options.length)]
samples = [{"input_ids": piece, "labels": piece} for piece in pieces]

arguments = transformers.TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch_size,
    learning_rate=2e-3,
    logging_steps=0.1,
    eval_strategy="steps",
    eval_steps=0.5,
    eval_on_start=True,
    save_steps=0.5,
)
trainer = Trainer(
    model,
    arguments,
    data_collator=transformers.default_data_collator,
    train_dataset=samples[HELD_OUT_SAMPLES:],
    eval_dataset=samples[:HELD_OUT_SAMPLES],
)
trainer.train()

if trainer.is_world_process_zero():
    model.merge_and_unload().save_pretrained(options.output / "merged")
    tokenizer.save_pretrained(options.output / "merged")

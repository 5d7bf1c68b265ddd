"""A tiny language model whose samples have very different numbers of tokens, or else a classifier."""

import common
import stand_ins
import torch
import transformers
from common import OPTIONS

from otptorch.integrations.transformers import Trainer


class Script(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            self.log_name = "logs"

    def on_log(self, args, state, control, logs, **kwargs):
        if state.is_world_process_zero:
            common.note(self.log_name, step=state.global_step, **logs)

    def on_step_begin(self, args, state, control, **kwargs):
        self.step = state.global_step + 1


class Dying(Trainer):
    def compute_loss(self, model, *args, **kwargs):
        if model.training:
            common.in_step(script.step)
        return super().compute_loss(model, *args, **kwargs)

    def _save_rng_state(self, folder):
        if folder.endswith(f"-{OPTIONS.get('dies_saving')}"):
            common.die_once("saving")
        super()._save_rng_state(folder)


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(count):
        tokens = torch.randint(32, (12,), generator=generator)
        labels = tokens.clone()
        labels[int(torch.randint(2, 13, (), generator=generator)) :] = -100
        made.append({"input_ids": tokens, "labels": tokens[0] % 2 if OPTIONS.get("classifies") else labels})
    return made


def make_model():
    if OPTIONS.get("classifies"):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=32, **sizes, **dropouts)
        )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    if OPTIONS.get("lora"):
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    return model


def accuracy(evaluation):
    return {"accuracy": float((evaluation.predictions.argmax(-1) == evaluation.label_ids).mean())}


transformers.set_seed(0)
usual = {
    "output_dir": "out",
    "use_cpu": common.DEVICE == "cpu",
    "per_device_train_batch_size": OPTIONS["batch"],
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 6,
    "optim": "sgd",
    "learning_rate": 0.5,
    "warmup_steps": 3,
    "max_grad_norm": 0.3,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "save_steps": 5,
    "include_num_input_tokens_seen": "all",
    "disable_tqdm": False,
    "report_to": "none",
}
if "fsdp" in OPTIONS.get("arguments", {}):
    stand_ins.fsdp_as_on_gpus()
script = Script()
stoppers = [transformers.EarlyStoppingCallback(*OPTIONS["stops"])] if "stops" in OPTIONS else []
data = samples(OPTIONS.get("samples", 53), 1)
held_out = samples(OPTIONS.get("held_out", 19), 2)
for sample in [] if OPTIONS.get("classifies") else held_out[:8]:  # The loss of this batch is 0 / 0.
    sample["labels"][:] = -100
trainer = Dying(
    make_model(),
    transformers.TrainingArguments(**usual | OPTIONS.get("arguments", {})),
    train_dataset=common.Stream(data) if OPTIONS.get("streams") else data,
    eval_dataset=held_out,
    compute_metrics=accuracy if OPTIONS.get("classifies") else None,
    callbacks=[script, *stoppers],
)
if OPTIONS.get("fp16"):
    stand_ins.fp16_as_on_a_gpu(trainer.accelerator)
trainer.train(resume_from_checkpoint=OPTIONS.get("resumes"))
if OPTIONS.get("dies_after"):
    common.die_once("after training", replica=0)
trainer.save_model("final")
trainer.save_state()
common.save_weights(trainer.model)

"""Does training through faults end where training without them does?

Runs `otptorch demo` without faults, and then with a fault of a random kind at a fixed interval: once with
EveryStep(exact=True), and once with DiLoCo. Each final model is scored on files that it has never seen. The
exit status is 1 unless each run with faults met enough of them, never restarted as a whole, and ends at its
clean twin's loss: exactly for EveryStep, and within 3% for DiLoCo.

Then come the settings that change the arithmetic, each without faults and beside its mode's clean run.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from tokenizers import Tokenizer

from otptorch.journal import read_events
from otptorch.training.state.checkpoint.folder import complete

# Each mode's `--sync-every`, and how far its held-out loss may be from the clean run's.
MODES = {"EveryStep": (1, 0.0), "DiLoCo": (20, 0.03)}
VARIANTS = {
    "EveryStep": {"bfloat16": {"wire-dtype": "bfloat16"}},
    "DiLoCo": {"bfloat16": {"wire-dtype": "bfloat16"}, "streaming": {"fragments": 4, "delay": 1}},
}
LEAST_FAULTS = 15
HELD_OUT_EVERY, HELD_OUT_WINDOWS = 20, 1024


@dataclass
class Run:
    name: str
    events: list
    held_out: float

    def named(self, name):
        return [event for event in self.events if event.event == name]

    def seconds(self, event):
        first, then = (datetime.fromisoformat(each.timestamp) for each in (self.events[0], event))
        return (then - first).total_seconds()

    def curve(self):
        losses = {}
        for event in self.named("step_committed"):
            if event.loss is not None:
                losses.setdefault(event.step, []).append(event.loss)
        return {step: sum(each) / len(each) for step, each in sorted(losses.items())}


def split_corpus(path):
    """Writes Python's own modules there as the training text, and returns those that it holds out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [file.read_text(encoding="utf-8") for file in files]
    kept = [text for number, text in enumerate(texts) if number % HELD_OUT_EVERY]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in kept))
    return texts[::HELD_OUT_EVERY]


def held_out_loss(run_dir, texts):
    """Of the last checkpoint, on windows spread evenly over the texts."""
    from otptorch.training.demo.model import small_llama_config
    from otptorch.training.titan import trainer as titan

    (corpus,) = run_dir.glob("corpus-*")
    config = titan.configure(small_llama_config(corpus, run_dir, 1, 0), "cpu")
    config.model_spec.model.update_from_config(config=config)
    model = config.model_spec.model.build()
    model.init_weights()
    contents = {"model": model.state_dict()}
    dcp.load(contents, checkpoint_id=[*complete(run_dir / "checkpoints").values()][-1], no_dist=True)
    model.load_state_dict(contents["model"])
    tokens = torch.tensor(Tokenizer.from_file(str(corpus / "tokenizer.json")).encode("\n".join(texts)).ids)
    windows = tokens.unfold(0, config.training.seq_len + 1, config.training.seq_len)
    windows = windows[torch.linspace(0, len(windows) - 1, HELD_OUT_WINDOWS).long().unique()]
    with torch.no_grad():
        logits = torch.cat([model(batch[:, :-1]) for batch in windows.split(64)])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def plot(pairs, path):
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(2, len(pairs), height_ratios=[2.2, 1], squeeze=False)
    for (mode, (clean, faulty)), (loss, headcount) in zip(pairs.items(), panels.T, strict=True):
        loss.set_title(mode, loc="left")
        plot_pair(clean, faulty, loss, headcount)
    figure.savefig(path, dpi=100)


def plot_pair(clean, faulty, loss, headcount):
    for run, colour, width in ((clean, "#1f3b57", 2.0), (faulty, "#d6453d", 0.8)):
        curve = run.curve()
        label = f"{run.name}: held-out loss {run.held_out:.4f}"
        loss.plot([*curve], [*curve.values()], color=colour, lw=width, label=label)
    loss.set(xlabel="step", ylabel="training loss at each sync")
    loss.legend(frameon=False)
    changes = [*faulty.named("quorum_changed"), faulty.events[-1]]
    counts = [len(event.participants) for event in changes[:-1]]
    headcount.stairs(counts, [*map(faulty.seconds, changes)], fill=True, fc="#dfe8f1", ec="#1f3b57")
    faults = [*map(faulty.seconds, faulty.named("fault_injected"))]
    headcount.vlines(faults, max(counts) + 0.3, max(counts) + 0.8, color="#d6453d", lw=0.8)
    headcount.set(xlabel=f"seconds; a red mark for each of {len(faults)} faults", ylabel="participants")
    headcount.set_yticks(range(max(counts) + 1))
    for axes in (loss, headcount):
        axes.spines[["top", "right"]].set_visible(False)


def verdicts(clean, faulty, tolerance):
    kinds = Counter(event.kind for event in faulty.named("fault_injected"))
    gap = faulty.held_out / clean.held_out - 1
    emptied = [event for event in faulty.named("quorum_changed") if not event.participants]
    restarts = len(faulty.named("checkpoint_restored")) + len(emptied)
    return {
        f"Held-out loss is {gap:+.4%} from the clean run's.": abs(gap) <= tolerance,
        f"{kinds.total()} faults: {dict(kinds.most_common())}.": (
            kinds.total() >= LEAST_FAULTS and "abort" in kinds
        ),
        f"{restarts} restarts of the whole job.": not restarts,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--fault-every", type=float, default=3, metavar="SECONDS")
    parser.add_argument("--no-faults", action="store_true", help="compare only those settings")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(f"build/convergence/{datetime.now():%Y%m%d-%H%M%S}"))
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    held_out = split_corpus(data := options.out / "train.jsonl")

    def train(mode, fault_every, variant=None):
        run_dir = options.out / f"{mode}-{variant or ('faults' if fault_every else 'clean')}"
        flags = {"replicas": 4, "sync-every": MODES[mode][0], "steps": options.steps, "seed": options.seed}
        flags |= {"checkpoint-every": options.steps, "fault-every": fault_every, "faults": "all"}
        flags |= {"hang-timeout": 3, "data": data, "run-dir": run_dir} | VARIANTS[mode].get(variant, {})
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run([sys.executable, "-m", "otptorch", "demo", *words], check=True, stdout=sys.stderr)
        name = "with faults" if fault_every else "no faults"
        return Run(name, list(read_events(run_dir)), held_out_loss(run_dir, held_out))

    def compare_variants(mode, clean):
        for variant in VARIANTS[mode]:
            loss = train(mode, 0, variant).held_out
            gap = f"{loss / clean.held_out - 1:+.2%} from the clean run's {clean.held_out:.6f}"
            print(f"{mode}, {variant}: held-out loss {loss:.6f}, {gap}", flush=True)

    if options.no_faults:
        for mode in MODES:
            compare_variants(mode, train(mode, 0))
        return 0
    pairs = {mode: (train(mode, 0), train(mode, options.fault_every)) for mode in MODES}
    plot(pairs, options.out / "convergence.png")
    has_missed = False
    for mode, runs in pairs.items():
        for run in runs:
            discarded = sum(event.steps_discarded for event in run.named("incident"))
            took = f"{run.seconds(run.events[-1]):.0f} s, {discarded} steps discarded"
            print(f"{mode}, {run.name}: held-out loss {run.held_out:.6f}, {took}")
        for line, holds in verdicts(*runs, MODES[mode][1]).items():
            print("ok    " if holds else "MISSED", line)
            has_missed |= not holds
        compare_variants(mode, runs[0])
    print(f"The plot is {options.out / 'convergence.png'}")
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())

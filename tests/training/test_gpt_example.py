"""examples/gpt.py, run as a user runs it."""

import re
import sys

import pytest
import torch

from examples import gpt
from tests.support import ROOT, Controller

TINY = ["--width", 32, "--layers", 1, "--context", 16]


@pytest.mark.thorough
def test_it_trains_through_a_kill_and_exports_what_it_evaluated(tmp_path, no_leftovers):
    # With --min-replicas, the survivor cannot finish before the replacement has healed.
    words = [*TINY, "--steps", 120, "--kill-after", 5, "--min-replicas", 2, "--run-dir", "run"]
    run = Controller([sys.executable, ROOT / "examples" / "gpt.py", *words], tmp_path)
    console = run.wait()

    [incident] = run.events("incident")
    assert run.events("heal_finished", replica=incident.culprit.replica)
    first = re.findall(r"step 0 on \w+: held-out loss (\S+)", console)
    last = re.findall(r"step 120 on \w+: held-out loss (\S+)", console)
    assert len(last) == 2 and last[0] == last[1]
    assert float(last[0]) < float(first[0]) - 1

    exported = torch.load(tmp_path / "outputs" / "gpt.pt")
    model = gpt.GPT(**exported["shape"])
    model.load_state_dict(exported["weights"])
    _, held_out = gpt.split_samples(gpt.read_text(None), 16)
    assert gpt.loss_of(model, held_out, torch.device("cpu")).item() == pytest.approx(float(last[0]), abs=0.02)


def test_no_byte_of_the_held_out_text_is_trained_on():
    training, held_out = gpt.split_samples(bytes(range(200)), context=8)
    assert training.tensors[0].max() == 179 and held_out.min() == 180


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--width", "50"], "a multiple of 32"),
        (["--text", "missing.txt"], "cannot read --text"),
        (["--context", "1000000"], "a shorter --context"),
        (["--steps", "0"], "Use 1 or more"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(words, complaint, capsys):
    with pytest.raises(SystemExit):
        gpt.parse_options(words)
    assert complaint in capsys.readouterr().err

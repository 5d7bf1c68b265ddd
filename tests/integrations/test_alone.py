"""A lone replica of each integration, which has only its snapshots to come back from."""

import pytest
import torch

from tests.integrations import support


@pytest.mark.thorough
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py", "with_accelerate.py"])
def test_it_ends_bit_equal_to_a_run_without_crashes(otptorch, script):
    support.launch(otptorch, script, "--sync", "exact", replicas=1).wait()
    clean = support.weights(otptorch.folder)
    (otptorch.folder / "weights-0.pt").unlink()
    run = support.launch(otptorch, script, "--sync", "exact", replicas=1, lone_kills=[2, 7, 10])
    run.wait()
    lost = [event.steps_discarded for event in run.events("snapshot_restored")]
    assert len(lost) == 3 and max(lost) <= 2 and not run.events("checkpoint_restored")
    torch.testing.assert_close(support.weights(run.folder), clean, rtol=0, atol=0)

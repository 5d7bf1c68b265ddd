"""A lone replica of each integration, which has only its snapshots to come back from."""

import pytest
import torch

from tests.integrations import support
from tests.support import controllers


@pytest.mark.thorough
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py", "with_accelerate.py"])
def test_it_ends_bit_equal_to_a_run_without_crashes(otptorch, script, tmp_path_factory):
    with controllers(tmp_path_factory.mktemp("clean")) as start:
        support.launch(start, script, "--sync", "exact", replicas=1).wait()
    clean = support.weights(start.folder)
    run = support.launch(otptorch, script, "--sync", "exact", replicas=1, lone_kills=[2, 6, 11])
    run.wait()
    lost = [event.steps_discarded for event in run.events("snapshot_restored")]
    assert len(lost) == 3 and max(lost) <= 2 and not run.events("checkpoint_restored")
    torch.testing.assert_close(support.weights(run.folder), clean, rtol=0, atol=0)

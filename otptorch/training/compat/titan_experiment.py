"""torchtitan 0.3.0 and 0.4.0: the trainer in `experiments.torchft` cannot run under a Replica.

It makes a TorchFT Manager of its own. In 0.3.0 it also cannot be healed safely: it registers no state unless
checkpoints are on, sends a stale copy of the optimizer's, exports during FSDP's forward pass, runs a
collective to export fused QKV, counts steps that were not committed, and keeps the data position on disk.
So its configs are converted, section by section, and run by the ordinary trainer.
"""

import dataclasses
from typing import Any


def convert(config: Any, kind: Any, **changes: Any) -> Any:
    """A config of class `kind`, with the values that `config` has for its fields, and then `changes`."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(kind)}
    return kind(**(values | changes))

"""Accelerate turns FSDP and float16 on only where it finds GPUs. These stand-ins do that on the CPU.

All that follows from those switches is the real code of Accelerate, the Trainer and torch.
"""

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState


def fsdp_as_on_gpus():
    """Call it before the Accelerator is made."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def fp16_as_on_a_gpu(accelerator):
    """Call it before `prepare`. The scale is so high that the first steps overflow."""
    accelerator.state._mixed_precision = "fp16"
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=2.0**22)

"""torchtitan 0.4.0: neither of its kinds of attention, flex and varlen, can train on a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention

# The window that reaches back without limit, and not forward at all.
_CAUSAL = (-1, 0)


class DocumentAttention(VarlenInnerAttention):  # type: ignore[misc]
    """Causal attention within each of the packed documents, computed one document after another."""

    # TorchTitan finds the class that a config builds through a nested class of exactly this name.
    @dataclass(kw_only=True, slots=True)
    class Config(VarlenInnerAttention.Config):  # type: ignore[misc]
        pass

    # Each is [tokens, heads, width]. TorchTitan's sharding rules find the arguments by these names.
    def forward(
        self,
        q_THK: torch.Tensor,
        k_THK: torch.Tensor,
        v_THV: torch.Tensor,
        *,
        attention_metadata: Any,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        lengths = [length for length in attention_metadata.cu_seq_q.diff().tolist() if length]
        queries, keys, values = (each.transpose(0, 1).split(lengths, dim=1) for each in (q_THK, k_THK, v_THV))
        outputs = [
            scaled_dot_product_attention(*document, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            for document in zip(queries, keys, values, strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(0, 1)


def adapt_config(model: Any) -> None:
    """Replace plain causal attention. Other kinds, such as a sliding window, are left to fail on a CPU."""
    for kind in (FlexInnerAttention.Config, VarlenInnerAttention.Config):
        for _, attention, parent, field in list(model.traverse(kind)):
            if type(attention) is kind and getattr(attention, "window_size", _CAUSAL) == _CAUSAL:
                setattr(parent, field, DocumentAttention.Config(sharding_config=attention.sharding_config))

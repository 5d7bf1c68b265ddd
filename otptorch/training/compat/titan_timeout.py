"""torchtitan 0.3.0 on torch 2.13: it calls `torch.distributed.set_timeout`, which is public from 2.14."""

import torch.distributed as dist


def apply() -> None:
    if not hasattr(dist, "set_timeout"):
        vars(dist)["set_timeout"] = dist.distributed_c10d._set_pg_timeout

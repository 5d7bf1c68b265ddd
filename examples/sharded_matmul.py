"""A matrix product on a 2 x 2 mesh. No actor holds more than a quarter of A, or half of B."""

import torch
import trio

import otptorch as otp


async def main() -> None:
    a, b = torch.randn(256, 512), torch.randn(512, 128)
    grid = otp.Mesh("grid", otp.Actor, shape={"rows": 2, "inner": 2}, distributed="cpu")
    async with otp.open_tree(otp.Supervisor("root", [grid])) as tree:
        left = await otp.shard(tree["root/grid"], a, rows=0, inner=1)
        right = await otp.shard(tree["root/grid"], b, inner=0)
        partial = await left.apply(torch.matmul, right)
        product = await partial.reduce("inner")
        print("before the reduction:", partial.placements)
        print("after it:", product.placements)
        print("one shard:", tuple((await product.fetch(rows=1, inner=0)).shape))
        print("equals a @ b:", torch.allclose(await product.fetch(), a @ b, atol=1e-3))


if __name__ == "__main__":
    trio.run(main)

"""torch 2.13: Gloo makes three round trips to the store for the address of each of its peers.

So the work of forming a quorum grows with the square of its size, and all of it passes through one gate.
Gloo's own cure, GLOO_ENABLE_STORE_V2_API, would also change the timeouts of the user's groups.
"""

from typing import Any

import torch.distributed as dist


class BatchingStore(dist.Store):
    """Wraps `store`, and reads the keys `PREFIX/0` to `PREFIX/{size - 1}` together at first need.

    Keep a reference for as long as the group that it is given to, which holds only its C++ half.
    """

    def __init__(self, store: Any, size: int) -> None:
        super().__init__()
        self.store = store
        self._size = size
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes:
        """Waits for the key, within the store's timeout."""
        if key not in self._values:
            prefix = key.rpartition("/")[0]
            keys = [f"{prefix}/{rank}" for rank in range(self._size)]
            if key not in keys:
                return bytes(self.store.get(key))
            self._values.update(zip(keys, self.store.multi_get(keys), strict=True))
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def set(self, key: str, value: Any) -> None:
        self.store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return int(self.store.add(key, value))

    def check(self, keys: list[str]) -> bool:
        return bool(self.store.check(keys))

    def clone(self) -> "BatchingStore":
        return self

"""The store's keys for vLLM's.

Every key is mixed with a salt. The shared one is the engine's fingerprint, so one cache holds the
blocks of old and new weights under one limit. The private one is random.
"""

import contextlib
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.kv_offload.base import make_offload_key

from kvferry.plugins._weights import digest

_HASH_BYTES = 32


@dataclass(slots=True)
class CacheGroup:
    index: int  # among those that are offloaded
    suffix: bytes  # of vLLM's keys
    block_tokens: int
    last: int | None  # as in kvferry.Group
    shards: list[int]  # the store's groups
    stored_bytes: float = 0  # of a block, over all shards


def suffix_of(key: bytes) -> bytes:
    return key[-4:]


def suffix_for(group_id: int) -> bytes:
    return suffix_of(make_offload_key(b"", group_id))


@functools.lru_cache
def _mask(salt: Hashable, block_tokens: int) -> Any:
    return np.frombuffer(digest((salt, block_tokens)), np.uint8)


def salted(keys: Sequence[bytes], salt: Hashable, group: CacheGroup) -> list[bytes]:
    """vLLM's keys start with a hash, so XOR keeps them apart as well as hashing again would.

    Groups of one block size get the same keys, by which the store evicts their blocks together.
    """
    mask = _mask(salt, group.block_tokens)
    if keys and len(keys[0]) < _HASH_BYTES + len(group.suffix):
        keys = [key[: -len(group.suffix)] for key in keys]
    hashes = np.array(keys, f"S{_HASH_BYTES}").view(np.uint8).reshape(-1, _HASH_BYTES)
    found: list[bytes] = (hashes ^ mask).view(f"V{_HASH_BYTES}").ravel().tolist()
    return found


def by_group(keys: Collection[bytes], groups: list[CacheGroup]) -> dict[int, list[bytes]]:
    """Each group's keys stay in their order."""
    if keys and len(groups) == 1:
        return {0: list(keys)}
    found: dict[bytes, list[bytes]] = {group.suffix: [] for group in groups}
    for key in keys:
        found[suffix_of(key)].append(key)
    return {group.index: found[group.suffix] for group in groups if found[group.suffix]}


class Chain(NamedTuple):
    """A request's full blocks in one group, as vLLM and as the store know them."""

    keys: list[bytes]
    salted: list[bytes]

    def find(self, keys: list[bytes]) -> list[bytes] | None:
        """The store's keys for consecutive ones of the chain."""
        with contextlib.suppress(ValueError):
            first = self.keys.index(keys[0])
            if self.keys[first : first + len(keys)] == keys:
                return self.salted[first : first + len(keys)]
        return None


def chain_of(hashes: list[bytes], hash_tokens: int, salt: Hashable, group: CacheGroup) -> Chain:
    """A hybrid model has several hashes for a block, and its key is of the last."""
    stride, suffix = group.block_tokens // hash_tokens, group.suffix
    keys = [each + suffix for each in hashes[stride - 1 :: stride]]
    return Chain(keys, salted(keys, salt, group))

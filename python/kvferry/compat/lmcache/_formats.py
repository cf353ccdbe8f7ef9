"""LMCache's engine KV formats. A format's name spells its shape, so the name is its layout data."""

import enum
import functools
import math
from typing import Any, NamedTuple

from kvferry._errors import InvalidError


class TransferDirection(enum.IntEnum):
    H2D = 0  # from the object to the engine's cache, wherever the object is
    D2H = 1


class EngineKVFormat(enum.IntEnum):
    """`_X_` ends a level of lists. NL: layers. TWO: K and V. NP: planes of unequal width. NB:
    blocks. BS: tokens of a block. NH: heads. HS, CS: a head. BSV, BSS: values, then scales."""

    NB_NL_TWO_BS_NH_HS = 0
    NL_X_TWO_NB_BS_NH_HS = 1
    NL_X_NB_TWO_BS_NH_HS = 2
    NL_X_NB_BS_HS = 3
    TWO_X_NL_X_NBBS_NH_HS = 4
    NL_X_NBBS_ONE_HS = 5
    NL_X_TWO_NB_NH_BS_HS = 6
    NL_X_NB_TWO_NH_BS_HS = 7
    NB_NL_TWO_NH_BS_HS = 8
    TWO_X_NL_X_NB_BS_NH_HS = 9
    NL_X_NB_NH_BS_TWO_HS = 10
    NL_X_NB_BS_NH_TWO_HS = 11
    NL_X_NB_NH_BS_CS = 12
    NL_X_NB_BS_NH_CS = 13
    NL_X_NB_BSV_BSS = 14
    NL_X_TWO_NB_NH_ONE_BS_HS = 15
    NL_X_TWO_X_NB_BS_NH_HS = 16
    NL_X_NP_X_NB_BS_ONE_HS = 17
    NL_X_NB_BS_NH_HS = 18
    NL_X_NB_TWO_NH_ONE_BS_HS = 19


class PageBufferShapeDesc:
    """Set the fields after construction. `hs` and `block_stride_elems` count elements."""

    kv_size = nl = nb = bs = nh = hs = element_size = block_stride_elems = 0


SCALE_BYTES = 4


class Format(NamedTuple):
    name: str
    lists: tuple[str, ...]  # the axes of the table of addresses
    outer: tuple[str, ...]  # the axes of a tensor that step over whole blocks
    inner: tuple[str, ...]  # those within a block
    splits_heads: bool = False  # each head is K and then V, and an object keeps them apart

    @property
    def kv_size(self) -> int:
        return 2 if "TWO" in self.lists + self.outer or self.splits_heads else 1

    @property
    def is_fused(self) -> bool:
        return "CS" in self.inner or "TWO" in self.inner

    @property
    def heads_first(self) -> bool:
        return self.inner[0] == "NH"

    @property
    def has_scales(self) -> bool:
        return self.inner[0] == "BSV"


@functools.cache
def format_of(value: int) -> Format:
    try:
        name = EngineKVFormat(value).name
    except ValueError:
        raise InvalidError(
            f"engine_kv_format is {value}; the formats are 0 to {len(EngineKVFormat) - 1}"
        ) from None
    *lists, tensor = name.replace("NBBS", "NB_BS").split("_X_")
    axes = tensor.split("_")
    start = next(i for i, axis in enumerate(axes) if axis in ("BS", "BSV", "NH"))
    return Format(name, tuple(lists), tuple(axes[:start]), tuple(axes[start:]))


def goes_to_engine(direction: Any) -> bool:
    value = int(direction)
    if value not in (0, 1):
        raise InvalidError(f"direction is {value}; it must be 0 (H2D) or 1 (D2H)")
    return value == 0


class Geometry(NamedTuple):
    format: Format
    layers: int
    blocks: int
    block_size: int
    heads: int
    head_bytes: int
    block_stride: int  # in bytes; 0: no padding

    @property
    def row_bytes(self) -> int:
        """Of a token in the cache."""
        return self.heads * self.head_bytes

    @property
    def block_step(self) -> int:
        return self.block_stride or self.block_size * self.row_bytes

    def count(self, axes: tuple[str, ...], parts: int = 1) -> int:
        sizes = {"NL": self.layers, "TWO": 2, "NB": self.blocks, "NP": parts}
        return math.prod(sizes[axis] for axis in axes)

    def steps(self, axes: tuple[str, ...], parts: int = 1) -> dict[str, int]:
        """The row-major stride of each of `axes`, and 0 for the others."""
        strides = {axis: self.count(axes[i + 1 :], parts) for i, axis in enumerate(axes)}
        return dict.fromkeys(("NL", "TWO", "NB", "NP"), 0) | strides

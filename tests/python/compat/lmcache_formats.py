"""Each engine KV format as plain tensor operations on [kv, layer, block, token, head, element]."""

import math

import torch

from kvferry.compat import lmcache
from tensor_rig import assert_equal, noise, on_device, table

LAYERS, BLOCKS, BLOCK_SIZE, HEADS, HEAD_SIZE = 3, 11, 4, 3, 10


def _values_then_scales(x):
    return torch.cat([x[..., :-2].flatten(1), x[..., -2:].flatten(1)], 1).view(x.shape)


def _layers(x, order):
    return [x[:, layer].permute(order) for layer in range(LAYERS)]


def _fused(x, order):
    return [layer[0].permute(order) for layer in x.unbind(1)]


NHD, HND = (0, 1, 2, 3), (0, 2, 1, 3)

# name: (kv_size, heads, the engine's tensors)
FORMATS = {
    "NB_NL_TWO_BS_NH_HS": (2, HEADS, lambda x: [x.permute(2, 1, 0, 3, 4, 5)]),
    "NL_X_TWO_NB_BS_NH_HS": (2, HEADS, lambda x: _layers(x, (0, 1, 2, 3, 4))),
    "NL_X_NB_TWO_BS_NH_HS": (2, HEADS, lambda x: _layers(x, (1, 0, 2, 3, 4))),
    "NL_X_NB_BS_HS": (1, 1, lambda x: list(x[0, :, :, :, 0])),
    "TWO_X_NL_X_NBBS_NH_HS": (2, HEADS, lambda x: list(x.flatten(2, 3).flatten(0, 1))),
    "NL_X_NBBS_ONE_HS": (1, 1, lambda x: list(x[0].flatten(1, 2))),
    "NL_X_TWO_NB_NH_BS_HS": (2, HEADS, lambda x: _layers(x, (0, 1, 3, 2, 4))),
    "NL_X_NB_TWO_NH_BS_HS": (2, HEADS, lambda x: _layers(x, (1, 0, 3, 2, 4))),
    "NB_NL_TWO_NH_BS_HS": (2, HEADS, lambda x: [x.permute(2, 1, 0, 4, 3, 5)]),
    "TWO_X_NL_X_NB_BS_NH_HS": (2, HEADS, lambda x: list(x.flatten(0, 1))),
    "NL_X_NB_NH_BS_TWO_HS": (1, HEADS, lambda x: [t.unflatten(3, (2, -1)) for t in _fused(x, HND)]),
    "NL_X_NB_BS_NH_TWO_HS": (1, HEADS, lambda x: [t.unflatten(3, (2, -1)) for t in _fused(x, NHD)]),
    "NL_X_NB_NH_BS_CS": (1, HEADS, lambda x: _fused(x, HND)),
    "NL_X_NB_BS_NH_CS": (1, HEADS, lambda x: _fused(x, NHD)),
    "NL_X_NB_BSV_BSS": (1, 1, lambda x: [_values_then_scales(t) for t in x[0, :, :, :, 0]]),
    "NL_X_TWO_NB_NH_ONE_BS_HS": (2, HEADS, lambda x: _layers(x[:, :, None], (0, 2, 4, 1, 3, 5))),
    "NL_X_TWO_X_NB_BS_NH_HS": (2, HEADS, lambda x: list(x.transpose(0, 1).flatten(0, 1))),
    "NL_X_NP_X_NB_BS_ONE_HS": (1, 1, lambda x: [p for t in x[0] for p in t.split([5, 2, 3], -1)]),
    "NL_X_NB_BS_NH_HS": (1, HEADS, lambda x: _fused(x, NHD)),
    "NL_X_NB_TWO_NH_ONE_BS_HS": (2, HEADS, lambda x: _layers(x[:, :, None], (2, 0, 4, 1, 3, 5))),
}
UNEQUAL_PLANES = "NL_X_NP_X_NB_BS_ONE_HS"
PADDED = ["NL_X_NB_BS_HS", "NL_X_NB_BSV_BSS", "NL_X_NB_NH_BS_CS", "NL_X_NB_BS_NH_CS"]
FUSED = [name for name in FORMATS if name.endswith(("_CS", "TWO_HS"))]


def split_heads(values):
    """An object of whole heads, as one that keeps K and V apart."""
    return values[0].unflatten(-1, (HEADS, 2, -1)).permute(3, 0, 1, 2, 4).flatten(3).contiguous()


class Engine:
    """A cache in one format. `model` is what it should hold, as [kv, layer, slot, hidden]."""

    def __init__(self, name, padding=0):
        self.format = lmcache.EngineKVFormat[name]
        self.kv_size, self.heads, self._lay_out = FORMATS[name]
        self.hidden, self.padding = self.heads * HEAD_SIZE, padding
        self.model = noise(self.kv_size, LAYERS, BLOCKS * BLOCK_SIZE, self.hidden)
        self.memory = [on_device(tensor) for tensor in self._expected()]
        self.tensors = [
            whole[:, : whole.shape[1] - padding].unflatten(1, tensor.shape[1:])
            for whole, tensor in zip(self.memory, self._tensors(), strict=True)
        ]
        self.pointers = self.tensors if name == UNEQUAL_PLANES else table(self.tensors)
        self.desc = desc = lmcache.PageBufferShapeDesc()
        desc.kv_size, desc.nl, desc.nb, desc.bs = self.kv_size, LAYERS, BLOCKS, BLOCK_SIZE
        desc.nh, desc.hs, desc.element_size = self.heads, HEAD_SIZE, 2
        desc.block_stride_elems = self.tensors[0].stride(0) if padding else 0

    def _tensors(self):
        shape = self.kv_size, LAYERS, BLOCKS, BLOCK_SIZE, self.heads, HEAD_SIZE
        return self._lay_out(self.model.view(shape))

    def _expected(self):
        rows = [t.reshape(len(t), math.prod(t.shape[1:])).contiguous() for t in self._tensors()]
        return [torch.nn.functional.pad(tensor, (0, self.padding), value=-7) for tensor in rows]

    def new_object(self, tokens):
        return noise(self.kv_size, LAYERS, tokens, self.hidden)

    def apply(self, direction, values, positions, slots, layers=slice(None)):
        """What a transfer should do to the model, or to an object's values."""
        if direction == lmcache.TransferDirection.H2D:
            self.model[:, layers, slots] = values[:, layers, positions]
        else:
            values[:, layers, positions] = self.model[:, layers, slots]

    def apply_blocks(self, direction, objects, block_ids, skip=0):
        per_object = len(block_ids) // len(objects)
        for position in range(skip, len(block_ids)):
            start, slot = position % per_object * BLOCK_SIZE, block_ids[position] * BLOCK_SIZE
            positions, slots = slice(start, start + BLOCK_SIZE), slice(slot, slot + BLOCK_SIZE)
            self.apply(direction, objects[position // per_object], positions, slots)

    def check(self):
        for memory, expected in zip(self.memory, self._expected(), strict=True):
            assert_equal(memory, expected)

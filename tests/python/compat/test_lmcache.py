"""LMCache's token and block transfers, in every format and each direction alone."""

import pytest
import torch

import kvferry
from kvferry import compat
from kvferry.compat import lmcache
from lmcache_formats import (
    BLOCK_SIZE,
    BLOCKS,
    FORMATS,
    FUSED,
    HEAD_SIZE,
    LAYERS,
    PADDED,
    UNEQUAL_PLANES,
    Engine,
    split_heads,
)
from tensor_rig import assert_equal, kind, noise, on_device, pinned, table

H2D, D2H = lmcache.TransferDirection
FLASH, HEADS_FIRST, MLA = "NL_X_TWO_NB_BS_NH_HS", "NL_X_TWO_NB_NH_BS_HS", "NL_X_NB_BS_HS"
SLOTS = [9, 10, -1, 43, 0, 21, 20, -1, 11]
BLOCK_IDS, CHUNK = [7, 8, 0, 10, 3, 2], 2 * BLOCK_SIZE

directions = pytest.mark.parametrize("direction", [H2D, D2H], ids=["h2d", "d2h"])
places = pytest.mark.parametrize("place", [pinned, on_device])
formats = pytest.mark.parametrize(
    ("name", "padding"), [(name, 0) for name in FORMATS] + [(name, 6) for name in PADDED]
)


def ids(values):
    return on_device(torch.tensor(values, dtype=torch.int64))


def apply_slots(engine, direction, values, skip=0, layers=slice(None)):
    positions = [i for i, slot in enumerate(SLOTS) if slot >= 0 and i >= skip]
    engine.apply(direction, values, positions, [SLOTS[i] for i in positions], layers)


def move_tokens(engine, key_value, direction, **changes):
    arguments = {
        "key_value": key_value,
        "key_value_ptrs": engine.pointers,
        "slot_mapping": ids(SLOTS),
        "paged_memory_device": engine.tensors[0].device,
        "page_buffer_size": BLOCKS * BLOCK_SIZE,
        "direction": direction,
        "engine_kv_format": engine.format,
        "block_size": BLOCK_SIZE,
        "head_size": HEAD_SIZE * engine.kv_size // 2,
        "block_stride_elems": engine.desc.block_stride_elems,
    }
    assert lmcache.multi_layer_kv_transfer(**arguments | changes) is None


def move_blocks(engine, objects, direction, **changes):
    arguments = {
        "paged_buffer_ptrs_tensor": engine.pointers,
        "lmcache_objects_ptrs": [one.data_ptr() for one in objects],
        "block_ids": ids(BLOCK_IDS),
        "device": engine.tensors[0].device,
        "direction": direction,
        "shape_desc": engine.desc,
        "lmcache_chunk_size": CHUNK,
        "engine_kv_format": engine.format,
        "skip_prefix_n_blocks": 0,
    }
    assert lmcache.multi_layer_block_kv_transfer(**arguments | changes) is None


def test_the_numbers_of_the_formats():
    assert [(form.value, form.name) for form in lmcache.GPUKVFormat] == list(enumerate(FORMATS))


@formats
@directions
@places
def test_tokens(name, padding, direction, place):
    engine = Engine(name, padding)
    values = engine.new_object(len(SLOTS))
    key_value = place(values)
    move_tokens(engine, key_value, direction)
    apply_slots(engine, direction, values)
    engine.check()
    assert_equal(key_value, values)


@directions
@places
@pytest.mark.parametrize(("name", "padding"), [*((n, 0) for n in FUSED), ("NL_X_NB_BS_NH_CS", 6)])
def test_an_object_of_k_and_v_with_a_cache_that_fuses_them(name, padding, direction, place):
    engine = Engine(name, padding)
    values = engine.new_object(len(SLOTS))
    key_value = place(split_heads(values))
    move_tokens(engine, key_value, direction, head_size=HEAD_SIZE)
    apply_slots(engine, direction, values)
    engine.check()
    assert_equal(key_value, split_heads(values))
    with pytest.raises(RuntimeError, match="head_size is 12, which does not divide the 30"):
        move_tokens(engine, key_value, direction, head_size=12)


@directions
@pytest.mark.parametrize("name", FUSED)
def test_one_layer_of_k_and_v_with_a_cache_that_fuses_them(name, direction):
    engine = Engine(name)
    values = engine.new_object(len(SLOTS))
    layer = pinned(split_heads(values)[:, 1].transpose(0, 1).contiguous())
    arguments = layer, engine.tensors[1], ids(SLOTS), direction, engine.format
    lmcache.single_layer_kv_transfer(*arguments, token_major=True)
    apply_slots(engine, direction, values, layers=1)
    engine.check()
    assert_equal(layer, split_heads(values)[:, 1].transpose(0, 1))


@directions
def test_a_head_size_that_can_only_be_of_the_whole_head(direction):
    engine = Engine("NL_X_NB_NH_BS_CS")
    values = engine.new_object(len(SLOTS))
    key_value = pinned(values)
    move_tokens(engine, key_value, direction, head_size=HEAD_SIZE)
    apply_slots(engine, direction, values)
    engine.check()
    assert_equal(key_value, values)


@directions
@pytest.mark.parametrize("skip", [1, 4, len(SLOTS)])
def test_a_skipped_prefix_shifts_nothing(direction, skip):
    engine = Engine(FLASH)
    values = engine.new_object(len(SLOTS))
    key_value = pinned(values)
    move_tokens(engine, key_value, direction, skip_prefix_n_tokens=skip)
    apply_slots(engine, direction, values, skip)
    engine.check()
    assert_equal(key_value, values)


@directions
@pytest.mark.parametrize("place", [pinned, on_device, torch.clone])
def test_an_object_that_is_a_view_keeps_its_surroundings(direction, place):
    engine = Engine(HEADS_FIRST)
    values = noise(LAYERS, len(SLOTS) + 3, 2, engine.hidden + 2)
    whole = place(values)

    def view(tensor):
        return tensor[:, 1:-2, :, 2:].permute(2, 0, 1, 3)

    move_tokens(engine, view(whole), direction)
    apply_slots(engine, direction, view(values))
    engine.check()
    assert_equal(whole, values)


@directions
@pytest.mark.parametrize("form", ["host table", "tensors", "cross-layer number", "no block size"])
def test_other_forms_of_the_token_call(direction, form):
    engine = Engine(FLASH)
    changes = {
        "host table": {
            "key_value_ptrs": pinned(torch.tensor([t.data_ptr() for t in engine.tensors])),
            "slot_mapping": pinned(torch.tensor(SLOTS)),
        },
        "tensors": {"key_value_ptrs": engine.tensors},
        "cross-layer number": {"engine_kv_format": 0},
        "no block size": {"block_size": 0, "head_size": 0},
    }[form]
    values = engine.new_object(len(SLOTS))
    key_value = pinned(values)
    move_tokens(engine, key_value, int(direction), **changes)
    apply_slots(engine, direction, values)
    engine.check()
    assert_equal(key_value, values)


@directions
def test_a_table_is_read_anew_by_each_call(direction):
    first, second = Engine(FLASH), Engine(FLASH)
    values = first.new_object(len(SLOTS))
    key_value = on_device(values)
    for engine in first, second:
        first.pointers.copy_(table(engine.tensors))
        move_tokens(first, key_value, direction)
        apply_slots(engine, direction, values)
        first.check()
        second.check()
        assert_equal(key_value, values)


@directions
@places
@pytest.mark.parametrize("name", ["TWO_X_NL_X_NBBS_NH_HS", "NL_X_NBBS_ONE_HS"])
def test_unilateral(name, direction, place):
    engine = Engine(name)
    values = engine.new_object(len(SLOTS))
    key_value, device = place(values), engine.tensors[0].device
    lmcache.multi_layer_kv_transfer_unilateral(
        key_value,
        engine.pointers,
        ids(SLOTS),
        device,
        BLOCKS * BLOCK_SIZE,
        direction,
        engine.format,
    )
    apply_slots(engine, direction, values)
    engine.check()
    assert_equal(key_value, values)


ONE_TENSOR_A_LAYER = [n for n in FORMATS if n.count("_X_") == 1 and "BSV" not in n]


@directions
@places
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("name", [*ONE_TENSOR_A_LAYER, "sgl"])
def test_one_layer(name, token_major, direction, place):
    engine = Engine("TWO_X_NL_X_NB_BS_NH_HS" if name == "sgl" else name, 6 * (name in PADDED))
    values = engine.new_object(len(SLOTS))

    def layer_object():
        layer = values[:, 1]
        return (layer[0] if len(layer) == 1 else layer.transpose(0, int(token_major))).contiguous()

    lmc = place(layer_object())
    if name == "sgl":
        key, value = engine.tensors[1], engine.tensors[LAYERS + 1]
        lmcache.single_layer_kv_transfer_sgl(lmc, key, value, ids(SLOTS), direction, token_major)
    else:
        lmcache.single_layer_kv_transfer(
            lmc, engine.tensors[1], ids(SLOTS), direction, engine.format, token_major=token_major
        )
    apply_slots(engine, direction, values, layers=1)
    engine.check()
    assert_equal(lmc, layer_object())


@formats
@directions
@places
def test_blocks(name, padding, direction, place):
    engine = Engine(name, padding)
    values = [engine.new_object(CHUNK) for _ in range(3)]
    objects = [place(one) for one in values]
    move_blocks(engine, objects, direction, skip_prefix_n_blocks=1)
    engine.apply_blocks(direction, values, BLOCK_IDS, skip=1)
    engine.check()
    for one, expected in zip(objects, values, strict=True):
        assert_equal(one, expected)


@directions
@places
@pytest.mark.parametrize("name", [FLASH, "NB_NL_TWO_NH_BS_HS"])
@pytest.mark.parametrize(("order", "skip"), [([0, 1, 2], 0), ([0, 2, 4], 3), ([3, 1, 2], 6)])
def test_objects_in_one_buffer(name, order, skip, direction, place):
    engine = Engine(name)
    values = torch.stack([engine.new_object(CHUNK) for _ in range(5)])
    buffer = place(values)
    before = compat.context().counters()
    move_blocks(engine, [buffer[i] for i in order], direction, skip_prefix_n_blocks=skip)
    engine.apply_blocks(direction, [values[i] for i in order], BLOCK_IDS, skip)
    engine.check()
    assert_equal(buffer, values)
    if skip == 0:
        after = compat.context().counters()
        assert after["copies"] - before["copies"] == 1
        assert after["kernel_launches"] - before["kernel_launches"] == (kind() != "cpu")


@directions
@pytest.mark.parametrize("name", ["TWO_X_NL_X_NB_BS_NH_HS", "NL_X_NB_NH_BS_CS"])
def test_blocks_by_tensors_and_lists(name, direction):
    engine = Engine(name, 6 * (name in PADDED))
    values = [engine.new_object(CHUNK) for _ in range(3)]
    objects = [one.clone() for one in values]
    nested = [engine.tensors[:LAYERS], engine.tensors[LAYERS:]]
    changes = {"lmcache_objects_ptrs": objects, "block_ids": BLOCK_IDS}
    move_blocks(engine, objects, direction, paged_buffer_ptrs_tensor=nested, **changes)
    engine.apply_blocks(direction, values, BLOCK_IDS)
    engine.check()
    for one, expected in zip(objects, values, strict=True):
        assert_equal(one, expected)


@pytest.mark.parametrize("host_ids", [list, torch.tensor])
def test_the_null_block_may_be_loaded_many_times(host_ids):
    engine, block_ids = Engine(FLASH), [0, 0, 0, 0, 3, 2]
    values = torch.stack([engine.new_object(CHUNK) for _ in range(3)])
    objects = pinned(values)
    move_blocks(engine, objects, H2D, block_ids=host_ids(block_ids), skip_prefix_n_blocks=1)
    engine.apply_blocks(H2D, values, block_ids, skip=1)
    engine.check()

    slots, values = [0, -1, 0, 9, -1, 0, 5], engine.new_object(7)
    move_tokens(engine, pinned(values), H2D, slot_mapping=torch.tensor(slots))
    engine.apply(H2D, values, [3, 5, 6], [9, 0, 5])
    engine.check()


def test_no_tokens_are_no_work():
    engine, none = Engine(FLASH), ids([])
    move_tokens(engine, on_device(engine.new_object(0)), H2D, slot_mapping=none)
    layer = engine.new_object(0)[:, 0]
    lmcache.single_layer_kv_transfer(layer, engine.tensors[0], none, H2D, engine.format)
    engine.check()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda e: {"direction": 2}, "direction is 2"),
        (lambda e: {"engine_kv_format": 20}, "engine_kv_format is 20"),
        (lambda e: {"engine_kv_format": 3}, r"shape\[0\] is 2"),
        (lambda e: {"slot_mapping": ids(SLOTS[1:])}, "has 8 slots"),
        (lambda e: {"slot_mapping": torch.tensor([44, *SLOTS[1:]])}, "44"),
        (lambda e: {"slot_mapping": ids(SLOTS).float()}, "int32 or int64"),
        (lambda e: {"skip_prefix_n_tokens": 10}, "skip_prefix_n_tokens is 10"),
        (lambda e: {"skip_prefix_n_tokens": -1}, "skip_prefix_n_tokens is -1"),
        (lambda e: {"block_size": 0}, "block_size is 0"),
        (lambda e: {"block_size": 3}, "divides page_buffer_size"),
        (lambda e: {"head_size": 0}, "head_size is 0"),
        (lambda e: {"head_size": 7}, "does not divide"),
        (lambda e: {"page_buffer_size": 0}, "must be positive"),
        (lambda e: {"block_stride_elems": 8}, "less than a block"),
        (lambda e: {"key_value_ptrs": e.pointers[:2]}, "takes 3 addresses"),
        (lambda e: {"key_value_ptrs": ids([1, 2, 3]).int()}, "contiguous int64"),
        (lambda e: {"key_value_ptrs": [t[:, :5] for t in e.tensors]}, "is not 22 blocks"),
        (lambda e: {"key_value": noise(2, LAYERS, len(SLOTS), 60)[..., ::2]}, "have gaps"),
        (lambda e: {"key_value": noise(2, LAYERS, len(SLOTS))}, "key_value must be"),
    ],
)
def test_bad_token_calls_move_nothing(change, words):
    engine = Engine(HEADS_FIRST)
    changes = {"key_value": pinned(engine.new_object(len(SLOTS))), "direction": H2D}
    with pytest.raises(RuntimeError, match=words):
        move_tokens(engine, **changes | change(engine))
    engine.check()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"block_ids": BLOCK_IDS[:5]}, "5 blocks of 4 tokens do not fill 3 objects"),
        ({"lmcache_objects_ptrs": []}, "do not fill 0 objects"),
        ({"lmcache_objects_ptrs": [0, 0, 0]}, "no address"),
        ({"lmcache_objects_ptrs": [noise(8)] * 3}, "must be 2880 contiguous bytes"),
        ({"lmcache_chunk_size": 12}, "objects of 12 tokens"),
        ({"block_ids": [*BLOCK_IDS[:5], BLOCKS]}, "11"),
        ({"block_ids": [*BLOCK_IDS[:5], -1]}, "-1"),
        ({"skip_prefix_n_blocks": -1}, "skip_prefix_n_blocks is -1"),
        ({"engine_kv_format": 3}, "kv_size is 2"),
    ],
)
def test_bad_block_calls_move_nothing(change, words):
    engine = Engine(FLASH)
    objects = [pinned(engine.new_object(CHUNK)) for _ in range(3)]
    with pytest.raises(RuntimeError, match=words):
        move_blocks(engine, objects, H2D, **change)
    engine.check()


def test_planes_of_unequal_width_need_their_tensors():
    engine = Engine(UNEQUAL_PLANES)
    with pytest.raises(RuntimeError, match="pass the tensors"):
        move_tokens(
            engine, engine.new_object(len(SLOTS)), H2D, key_value_ptrs=table(engine.tensors)
        )


@pytest.mark.parametrize(
    ("lmc_shape", "name", "words"),
    [
        ((2, 9, 31), FLASH, "62"),
        ((2, 8, 30), FLASH, "8"),
        ((9, 30), FLASH, r"must be \[2, tokens, hidden\]"),
        ((9, 30), MLA, "unlike NL_X_NB_BS_HS"),
        ((2, 9, 30), "NB_NL_TWO_BS_NH_HS", "not a format of one layer"),
    ],
)
def test_bad_single_layer_calls_move_nothing(lmc_shape, name, words):
    engine, form = Engine(FLASH), lmcache.EngineKVFormat[name]
    with pytest.raises(RuntimeError, match=words):
        lmcache.single_layer_kv_transfer(
            noise(*lmc_shape), engine.tensors[0], ids(SLOTS), H2D, form
        )
    engine.check()


def test_a_slot_past_the_cache_is_reported_wherever_the_slots_are():
    engine = Engine(FLASH)
    values = engine.new_object(2)

    def move_and_wait():
        move_tokens(engine, pinned(values), H2D, slot_mapping=ids([5, BLOCKS * BLOCK_SIZE]))
        compat.synchronize()

    with pytest.raises((RuntimeError, kvferry.RangeError), match="44"):
        move_and_wait()
    if kind() != "cpu":  # only the kernel sees these slots, and it moves the good one
        engine.apply(H2D, values, [0], [5])
    engine.check()

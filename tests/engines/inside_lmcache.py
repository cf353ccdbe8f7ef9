"""LMCache's own code over our operators, which its loader or install() has put in place."""

import importlib
import inspect
import os
from types import SimpleNamespace

import pytest
import torch

import torch_on_fake
from kvferry import compat
from kvferry.compat import lmcache as ours
from kvferry.compat.lmcache._install import OPERATORS
from lmcache_formats import BLOCK_SIZE, FORMATS, LAYERS, UNEQUAL_PLANES, Engine, split_heads
from tensor_rig import assert_equal, on_device, pinned, read

torch_on_fake.enter()
torch.cuda.is_available = lambda: True
lmcache = importlib.import_module("lmcache")
IS_OLD = not hasattr(lmcache, "device_ops")
operators = importlib.import_module("lmcache.c_ops") if IS_OLD else lmcache.device_ops
native = operators if IS_OLD else importlib.import_module("lmcache.lmcache_native")
if "LMCACHE_DEVICE_BACKEND" not in os.environ:
    ours.install()

memory = importlib.import_module("lmcache.v1.memory_management")
helpers = importlib.import_module("lmcache.v1.gpu_connector.gpu_ops")
CHUNK, BLOCK_IDS = 2 * BLOCK_SIZE, [7, 8, 0, 10, 3, 2]
H2D, D2H = native.TransferDirection.H2D, native.TransferDirection.D2H

directions = pytest.mark.parametrize("direction", [H2D, D2H], ids=["h2d", "d2h"])


@pytest.fixture
def copied_by_kvferry():
    before = compat.context().counters()["copies"]
    yield
    assert compat.context().counters()["copies"] > before


def metadata(values, address=0):
    form = memory.MemoryFormat.KV_2LTD
    return memory.MemoryObjMetadata(values.shape, values.dtype, address, values.nbytes, 1, fmt=form)


def memory_object(values):
    raw = pinned(values).view(-1).view(torch.uint8)
    return memory.TensorMemoryObj(raw, metadata(values), parent_allocator=None)


def their_desc(engine):
    desc = native.PageBufferShapeDesc()
    for field, value in vars(engine.desc).items():
        setattr(desc, field, value)
    return desc


def test_the_names_are_ours_and_the_rest_stays():
    assert all(getattr(operators, name) is value for name, value in OPERATORS.items())
    assert helpers.build_staging_copies is ours.build_staging_copies
    assert not operators.alloc_pinned_ptr.__module__.startswith("kvferry")


def test_the_formats_have_the_same_numbers():
    theirs = {name: int(value) for name, value in native.EngineKVFormat.__members__.items()}
    assert len(theirs) >= 12
    assert theirs.items() <= ours.EngineKVFormat.__members__.items()


@pytest.mark.usefixtures("copied_by_kvferry")
@directions
def test_the_connector_for_vllm(direction):
    package = "lmcache.v1" if IS_OLD else "lmcache.inprocess.v1"
    connectors = importlib.import_module(f"{package}.gpu_connector.gpu_connectors")
    engine, slots = Engine("NL_X_NB_TWO_BS_NH_HS"), [9, 10, 43, 0, 21]
    values = engine.new_object(len(slots))
    stored = memory_object(values)
    connector = connectors.VLLMPagedMemGPUConnectorV2(
        engine.hidden, LAYERS, layout_hints={"kv_layout": "NHD"}
    )
    move = connector.to_gpu if direction == H2D else connector.from_gpu
    move(stored, 1, 6, kvcaches=engine.tensors, slot_mapping=on_device(torch.tensor([-1, *slots])))
    engine.apply(int(direction), values, list(range(len(slots))), slots)
    engine.check()
    assert_equal(stored.tensor, values)


@pytest.mark.usefixtures("copied_by_kvferry")
@directions
@pytest.mark.parametrize(
    ("order", "name"), [("NHD", "NL_X_NB_BS_NH_CS"), ("HND", "NL_X_NB_NH_BS_CS")]
)
def test_the_default_connector_with_the_fused_cache_of_current_vllm(direction, order, name):
    package = "lmcache.v1" if IS_OLD else "lmcache.inprocess.v1"
    connectors = importlib.import_module(f"{package}.gpu_connector.gpu_connectors")
    engine, slots = Engine(name), [9, 10, 43, 0, 21]
    # vLLM shows every layer as [block, head, token, K and V], whatever its order in memory.
    caches = [layer.transpose(1, 2) if order == "NHD" else layer for layer in engine.tensors]
    values = engine.new_object(len(slots))
    stored = memory_object(split_heads(values))
    connector = connectors.VLLMPagedMemGPUConnectorV2(
        engine.hidden // 2, LAYERS, layout_hints={"kv_layout": order}
    )
    assert stored.tensor.shape == connector.get_shape(len(slots))
    move = connector.to_gpu if direction == H2D else connector.from_gpu
    move(stored, 0, 5, kvcaches=caches, slot_mapping=on_device(torch.tensor(slots)))
    engine.apply(int(direction), values, list(range(len(slots))), slots)
    engine.check()
    assert_equal(stored.tensor, split_heads(values))


@pytest.mark.usefixtures("copied_by_kvferry")
def test_the_slab(tmp_path):
    slabs = importlib.import_module("lmcache.v1.gpu_connector.gds_context")
    config = importlib.import_module("lmcache.v1.distributed.config").GdsL1Config(tmp_path, 1 << 16)
    values = Engine("NL_X_NB_BS_HS").new_object(CHUNK)
    stored, target = memory.GDSMemoryObject(metadata(values, 8192)), on_device(values * 0)
    if IS_OLD:
        close = slabs.initialize_gds_context(config).close
    else:
        slabs.initialize_l1_gds_context(7, config)
        slabs.register_gds_gpu_buffer(target)
        stored.set_l1_manager(7)
        close = slabs.get_l1_gds_context(7).close
    helpers.lmcache_memcpy_async_d2h(on_device(values), stored)
    helpers.lmcache_memcpy_async_h2d(stored, target)
    close()
    on_disk = (tmp_path / "lmcache_gds_slab.bin").read_bytes()
    assert on_disk[8192 : 8192 + values.nbytes] == values.numpy().tobytes()
    assert_equal(target, values)


def server_context(engine):
    """What the server's planner asks of a registered cache."""
    scratch = on_device(torch.stack([engine.new_object(CHUNK)] * 2))
    groups = SimpleNamespace(
        object_groups=[SimpleNamespace(kernel_group_indices=[0])],
        get_subchunk_sw_size_tokens=lambda group: CHUNK,
        get_attn_desc=lambda: SimpleNamespace(is_full_attention=lambda group: True),
    )
    return SimpleNamespace(
        device=scratch.device,
        lmcache_tokens_per_chunk=CHUNK,
        max_batch_size=2,
        kv_layer_groups_manager=groups,
        calculate_num_blocks=lambda tokens, group: tokens // BLOCK_SIZE,
        get_kernel_group_kv_pointers=lambda group: engine.pointers,
        get_kernel_group_kv_pointer_list=lambda group: read(engine.pointers).tolist(),
        get_kernel_group_offset_in_object=lambda *groups: 0,
        get_temp_kernel_group_buffer=lambda slot, group: scratch[slot],
        get_temp_object_group_buffer=lambda slot, group: scratch[slot],
        get_shape_desc=lambda group: their_desc(engine),
        get_slots_per_chunk_in_sw=lambda group: CHUNK,
        get_engine_kv_format=lambda group: native.EngineKVFormat(engine.format),
    )


if not IS_OLD:

    @pytest.mark.usefixtures("copied_by_kvferry")
    @directions
    @pytest.mark.parametrize("is_direct", [False, True])
    def test_the_planners_of_the_server(is_direct, direction):
        planner = importlib.import_module("lmcache.v1.multiprocess.object_group_transfer")
        engine, skip = Engine("NL_X_TWO_NB_BS_NH_HS"), int(direction == H2D)
        values = [engine.new_object(CHUNK) for _ in range(3)]
        objects, context = [memory_object(one) for one in values], server_context(engine)
        ids = on_device(torch.tensor(BLOCK_IDS))
        if is_direct:
            assert planner.direct_transfer_supported(context, 0, objects, [BLOCK_IDS])
            planner.run_direct_transfer(context, [BLOCK_IDS], objects, 0, skip * 4, direction)
        else:
            planner._run_object_group_transfer_plan(
                context, [ids], objects, 0, 2, skip * 4, direction, transfer_key="one"
            )
        engine.apply_blocks(int(direction), values, BLOCK_IDS, skip)
        engine.check()
        for stored, expected in zip(objects, values, strict=True):
            assert_equal(stored.tensor, expected)

    def test_it_passes_addresses_as_it_does_to_its_own_kernel():
        base = importlib.import_module("lmcache.v1.multiprocess.transfer_context.base")
        assert not base._detect_block_transfer_accepts_tensor(ours.multi_layer_block_kv_transfer)

    @pytest.mark.parametrize("name", [n for n in OPERATORS if n.endswith("kv_transfer")])
    def test_the_parameters_have_the_same_names(name):
        theirs = getattr(importlib.import_module("lmcache.v1.platform.torch_ops"), name)
        parameters = [list(inspect.signature(f).parameters) for f in (getattr(ours, name), theirs)]
        assert parameters[0] == parameters[1]

    @pytest.mark.parametrize("name", [name for name in FORMATS if "NH_ONE" not in name])
    def test_its_own_portable_block_transfer_reads_each_format_as_our_tests_do(name):
        engine = Engine(name)
        tensors = [read(tensor).contiguous() for tensor in engine.tensors]
        if name.startswith("TWO_X"):
            tensors = [tensors[:LAYERS], tensors[LAYERS:]]
        elif name.count("_X_") == 2:
            size = 3 if name == UNEQUAL_PLANES else 2
            tensors = [tuple(tensors[i : i + size]) for i in range(0, len(tensors), size)]
        expected = [engine.new_object(CHUNK) for _ in range(3)]
        objects = [one.clone().squeeze(0) for one in expected]
        form = getattr(native.EngineKVFormat, name)
        importlib.import_module("lmcache.v1.platform.torch_ops").multi_layer_block_kv_transfer(
            tensors if "_X_" in name else tensors[0],
            *(objects, BLOCK_IDS, "cpu", D2H, their_desc(engine), CHUNK, form, 0),
        )
        engine.apply_blocks(int(D2H), expected, BLOCK_IDS)
        for one, values in zip(objects, expected, strict=True):
            assert torch.equal(one.flatten(), values.flatten())

"""LMCache's plain copies, plans, memory-object helpers and slab."""

import contextlib
import errno
import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from kvferry import Plane, compat
from kvferry.compat import lmcache
from kvferry.compat.lmcache import BatchStep, LaunchVar, SlabDirection, StagingCopy
from lmcache_formats import BLOCK_SIZE, Engine
from tensor_rig import assert_equal, noise, on_device, pinned, read

H2D, D2H = lmcache.TransferDirection
PIN_CHUNK = 1 << 16
CHUNK, BLOCK_IDS = 2 * BLOCK_SIZE, [7, 8, 0, 10, 3, 2, 5, 1, 9, 4]

directions = pytest.mark.parametrize("direction", [H2D, D2H], ids=["h2d", "d2h"])


def noise_bytes(count):
    return noise(count, dtype=torch.uint8)


@pytest.fixture
def lazy_pool():
    """Two registrations side by side, and then memory that is not pinned yet."""
    memory = torch.frombuffer(mmap.mmap(-1, 3 * PIN_CHUNK), dtype=torch.uint8)
    planes = [
        Plane(base=memory.data_ptr() + i * PIN_CHUNK, segment_bytes=PIN_CHUNK) for i in range(2)
    ]
    pools = [compat.context().raw_pool([one], place="host", items=1, pin=True) for one in planes]
    yield memory.copy_(noise_bytes(len(memory)))
    compat.synchronize()
    for pool in pools:
        pool.close()


def memory_object(tensor, size=None, address=0):
    return SimpleNamespace(
        raw_tensor=tensor,
        get_size=lambda: size or tensor.nbytes,
        meta=SimpleNamespace(address=address),
    )


def slab_object(offset, size):
    return SimpleNamespace(slab_offset=offset, get_size=lambda: size)


def use_helper(direction, memory_obj, gpu_buffer):
    if direction == H2D:
        lmcache.lmcache_memcpy_async_h2d(memory_obj=memory_obj, gpu_buffer=gpu_buffer)
    else:
        lmcache.lmcache_memcpy_async_d2h(gpu_buffer=gpu_buffer, memory_obj=memory_obj)


@directions
@pytest.mark.parametrize("way", ["operator", "helper"])
@pytest.mark.parametrize(
    ("start", "size"), [(3, 1001), (PIN_CHUNK - 100, 4096), (100, 2 * PIN_CHUNK + 7)]
)
def test_copies_cross_the_seams_of_a_lazily_pinned_pool(lazy_pool, start, size, way, direction):
    on_host, in_buffer = lazy_pool.clone(), noise_bytes(size + 2)
    buffer = on_device(in_buffer)
    if way == "helper":
        use_helper(direction, memory_object(lazy_pool[start:], size, start), buffer[1:-1])
    else:
        sides = [buffer.data_ptr() + 1, lazy_pool.data_ptr() + start]
        dest, src = sides if direction == H2D else reversed(sides)
        lmcache.lmcache_memcpy_async(dest, src, size, direction, start, PIN_CHUNK)
    if direction == H2D:
        in_buffer[1:-1] = on_host[start : start + size]
    else:
        on_host[start : start + size] = in_buffer[1:-1]
    assert_equal(buffer, in_buffer)
    assert_equal(lazy_pool, on_host)


@directions
@pytest.mark.parametrize("place", [pinned, torch.clone, on_device])
def test_an_ordinary_object_may_be_anywhere(place, direction):
    in_object, in_buffer = noise_bytes(64), noise(3, 10)
    tensor, buffer = place(in_object), on_device(in_buffer)
    use_helper(direction, memory_object(tensor, 60), buffer)
    if direction == H2D:
        in_buffer.view(-1).view(torch.uint8)[:] = in_object[:60]
    else:
        in_object[:60] = in_buffer.view(-1).view(torch.uint8)
    assert_equal(buffer, in_buffer)
    assert_equal(tensor, in_object)


@pytest.mark.parametrize("alignment", [0, 3, -4])
def test_the_alignment_must_be_a_power_of_two(alignment):
    buffer, source = on_device(torch.zeros(8)), torch.ones(8)
    with pytest.raises(RuntimeError, match="power of two"):
        lmcache.lmcache_memcpy_async(buffer.data_ptr(), source.data_ptr(), 32, H2D, 0, alignment)
    assert not read(buffer).any()


@pytest.mark.parametrize(
    ("memory_obj", "view", "words"),
    [
        (memory_object(None, 16), slice(16), "raw_tensor is None"),
        (memory_object(noise_bytes(17)), slice(16), "Size mismatch"),
        (memory_object(noise_bytes(8), 16), slice(16), "Size mismatch"),
        (memory_object(noise_bytes(16)), slice(0, 32, 2), "contiguous"),
        (memory_object(noise_bytes(32)[::2]), slice(16), "contiguous"),
    ],
)
def test_the_helpers_refuse_what_is_not_the_same_plain_bytes(memory_obj, view, words):
    buffer = on_device(torch.zeros(32, dtype=torch.uint8))
    for direction in H2D, D2H:
        with pytest.raises(ValueError, match=words):
            use_helper(direction, memory_obj, buffer[view])
    with pytest.raises(ValueError, match=words):
        lmcache.build_staging_copies([memory_obj], [buffer[view]], True)
    assert not read(buffer).any()


def test_staging_copies_need_a_buffer_for_each_object():
    with pytest.raises(ValueError, match="1 objects and 0 buffers"):
        lmcache.build_staging_copies([memory_object(noise_bytes(4))], [], is_h2d=True)


class Plan:
    """Five objects that each hold two groups, through two scratch buffers."""

    def __init__(self, names):
        self.engines = [Engine(name) for name in names]
        sizes = [engine.new_object(CHUNK).numel() for engine in self.engines]
        self.starts = [0, sizes[0]]
        self.values = noise(5, sum(sizes))
        self.host, self.scratch = pinned(self.values), on_device(noise(2, sum(sizes)))
        self.ids = on_device(torch.tensor(BLOCK_IDS))
        self.groups = [
            lmcache.KernelGroupSpec(
                paged_buffer_ptrs=engine.pointers.data_ptr(),
                lmcache_objects_ptrs=[buffer[start:].data_ptr() for buffer in self.scratch],
                shape_desc=engine.desc,
                lmcache_chunk_size=CHUNK,
                engine_kv_format=engine.format,
                block_ids_base=self.ids.data_ptr(),
                block_ids_capacity=len(BLOCK_IDS),
            )
            for engine, start in zip(self.engines, self.starts, strict=True)
        ]

    def steps(self, direction, skip):
        steps = []
        for first, count in (0, 2), (2, 2), (4, 1):
            objects = [memory_object(row) for row in self.host[first : first + count]]
            staging = lmcache.build_staging_copies(objects, self.scratch[:count], direction == H2D)
            launches = [
                LaunchVar(g, 2 * first, 2 * count, count, skip * (not first)) for g in (0, 1)
            ]
            steps.append(BatchStep(staging=staging, launches=launches))
        return steps

    def check(self, direction=None, skip=0):
        for engine, start in zip(self.engines, self.starts, strict=True):
            like = engine.new_object(CHUNK)
            objects = [row[start : start + like.numel()].view(like.shape) for row in self.values]
            if direction is not None:
                engine.apply_blocks(direction, objects, BLOCK_IDS, skip)
            engine.check()
        assert_equal(self.host, self.values)


@pytest.mark.parametrize(("direction", "skip"), [(H2D, 0), (H2D, 3), (D2H, 0)])
def test_a_plan_reuses_its_scratch_in_order(direction, skip):
    plan = Plan(["NL_X_NB_TWO_NH_BS_HS", "NL_X_NB_BSV_BSS"])
    steps = plan.steps(direction, skip)
    assert (
        steps[0].staging[0][:2]
        == (plan.scratch.data_ptr(), plan.host.data_ptr())[:: 1 - 2 * direction]
    )
    lmcache.execute_object_group_transfer(
        direction, plan.scratch.device, PIN_CHUNK, plan.groups, steps, session_id="one"
    )
    plan.check(direction, skip)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (LaunchVar(2, 0, 2, 1, 0), "group_idx is 2"),
        (LaunchVar(-1, 0, 2, 1, 0), "group_idx is -1"),
        (LaunchVar(0, 0, 6, 3, 0), "num_objects is 3"),
        (LaunchVar(0, 9, 2, 1, 0), "block ids 9 to 11"),
        (LaunchVar(0, -2, 2, 1, 0), "block ids -2 to 0"),
        (LaunchVar(0, 0, 3, 1, 0), "do not fill"),
    ],
)
def test_a_plan_with_a_bad_last_step_moves_nothing(launch, words):
    plan = Plan(["NL_X_TWO_NB_BS_NH_HS", "NL_X_NB_BS_HS"])
    steps = [*plan.steps(H2D, 0), BatchStep([StagingCopy(0, 0, 0, 0)], [launch])]
    with pytest.raises(RuntimeError, match=words):
        lmcache.execute_object_group_transfer(H2D, None, PIN_CHUNK, plan.groups, steps)
    plan.check()


def direct_plan(plan, skip):
    groups = [
        lmcache.DirectCopyGroupSpec(
            [t.data_ptr() for t in e.tensors], e.desc, e.format, CHUNK, 2 * start, BLOCK_IDS
        )
        for e, start in zip(plan.engines, plan.starts, strict=True)
    ]
    objects = [
        lmcache.DirectCopyObject(row.data_ptr(), 0, row.nbytes, i, [skip * (not i)] * 2)
        for i, row in enumerate(plan.host)
    ]
    return groups, objects


@directions
@pytest.mark.parametrize("name", ["NB_NL_TWO_BS_NH_HS", "NL_X_NB_TWO_NH_BS_HS"])
def test_a_direct_plan(name, direction):
    plan = Plan([name, "NL_X_NB_BS_HS"])
    assert lmcache.direct_copy_format_supported(plan.engines[0].format) == ("BS_NH" in name)
    assert lmcache.execute_direct_copy_transfer(direction, None, 64, *direct_plan(plan, 1)) == 10
    plan.check(direction, skip=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"nbytes": 100}, "of an object of 100"),
        ({"chunk_idx": 5}, "chunk_idx is 5"),
        ({"chunk_idx": -1}, "chunk_idx is -1"),
        ({"skip_prefix_n_blocks": [0]}, "1 entries for 2 groups"),
    ],
)
def test_a_direct_plan_with_a_bad_last_object_moves_nothing(change, words):
    plan = Plan(["NL_X_TWO_NB_BS_NH_HS", "NL_X_NB_BS_HS"])
    groups, objects = direct_plan(plan, 0)
    objects[-1] = objects[-1]._replace(**change)
    with pytest.raises(RuntimeError, match=words):
        lmcache.execute_direct_copy_transfer(H2D, None, 64, groups, objects)
    plan.check()


def slab_config(folder, direct=True, **more):
    return SimpleNamespace(
        file_location=str(folder), size_in_bytes=70000, use_direct_io=direct, **more
    )


@pytest.fixture(params=[True, False], ids=["direct", "buffered"])
def slab(tmp_path, request):
    path = tmp_path / "lmcache_gds_slab.bin"
    path.write_bytes(b"of an earlier run")
    lmcache.get_gds_context().initialize(slab_config(tmp_path, request.param))
    yield path
    lmcache.get_gds_context().close()


def contents(path):
    compat.synchronize()
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)


@pytest.mark.parametrize(("offset", "size"), [(8192, 16384), (4096, 8448), (73727, 1)])
def test_the_slab_is_written_and_read(slab, offset, size):
    gds, expected = lmcache.get_gds_context(), torch.zeros(73728, dtype=torch.uint8)
    values = noise_bytes(size + 5)
    buffer = on_device(values)
    gds.register_gpu_buffer(buffer)
    lmcache.lmcache_memcpy_async_d2h(buffer, slab_object(offset, size))
    expected[offset : offset + size] = values[:size]
    assert_equal(contents(slab), expected)

    expected = noise_bytes(len(expected))
    with slab.open("r+b") as file:
        file.write(expected.numpy())
    gds.transfer_async(slab_object(offset, size), buffer, SlabDirection.READ)
    gds.deregister_gpu_buffer(buffer)
    assert_equal(buffer, torch.cat([expected[offset : offset + size], values[size:]]))


@pytest.mark.parametrize(
    ("offset", "size", "step", "words"),
    [
        (0, 65, 1, "Size mismatch"),
        (73700, 64, 1, "outside"),
        (-1, 8, 1, "outside"),
        (0, 8, 2, "contig"),
    ],
)
def test_bad_slab_transfers_are_refused(slab, offset, size, step, words):
    with pytest.raises(ValueError, match=words):
        use_helper(D2H, slab_object(offset, size), on_device(noise_bytes(64))[::step])
    assert not contents(slab).any()


def test_a_slab_that_was_cut_short_is_an_error(slab):
    def read_and_close():
        use_helper(H2D, slab_object(4096, 4096), on_device(noise_bytes(4096)))
        lmcache.get_gds_context().close()

    os.truncate(slab, 4096)
    with pytest.raises(RuntimeError, match="end"):
        read_and_close()


@pytest.mark.parametrize("call", ["open", "posix_fallocate"])
def test_a_slab_works_where_the_file_system_lacks_a_feature(tmp_path, monkeypatch, call):
    def refuse_once(*arguments):
        monkeypatch.undo()
        raise OSError(errno.EINVAL, "not here")

    values = noise_bytes(100)
    monkeypatch.setattr(os, call, refuse_once)
    with contextlib.closing(lmcache.GDSContext()) as gds:
        gds.initialize(slab_config(tmp_path))
        use_helper(D2H, slab_object(73628, 100), on_device(values))
    assert_equal(contents(tmp_path / "lmcache_gds_slab.bin")[73628:], values)


def test_one_slab_is_open_at_a_time(tmp_path):
    first, second = lmcache.GDSContext(), lmcache.GDSContext()
    with pytest.raises(RuntimeError, match="not open"):
        use_helper(H2D, slab_object(0, 8), noise_bytes(8))
    with pytest.raises(ValueError, match="ugds"):
        first.initialize(slab_config(tmp_path, backend="ugds"))
    first.initialize(slab_config(tmp_path / "new"))
    with pytest.raises(RuntimeError, match="already"):
        second.initialize(slab_config(tmp_path))
    assert (first.initialized, second.initialized) == (True, False)
    first.close()
    first.close()
    assert not first.initialized

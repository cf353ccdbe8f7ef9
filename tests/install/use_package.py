"""Uses an installed kvferry with no other package: each tier of this machine, and a store."""

import ctypes
import importlib.metadata
import random
import tempfile
from pathlib import Path

import kvferry
import kvferry.compat.lmcache
import kvferry.compat.sglang
import kvferry.compat.vllm

ITEM = 4096
DATA = random.Random(1).randbytes(2 * ITEM)

package = importlib.metadata.distribution("kvferry")
assert package.version == kvferry.__version__
assert {"LICENSE", "NOTICE", "py.typed"} <= {file.name for file in package.files}
assert not Path(kvferry.__file__).is_relative_to(Path(__file__).resolve().parents[2])


def pool_of(ctx, memory):
    plane = kvferry.Plane(base=ctypes.addressof(memory), item_stride=ITEM, segment_bytes=ITEM)
    return ctx.raw_pool([plane], place="host", items=2, keep=memory)


with tempfile.TemporaryDirectory() as folder, kvferry.Context() as ctx:
    src = pool_of(ctx, ctypes.create_string_buffer(DATA))
    tiers = [ctx.host_pool(src, 2, packed="bf16"), ctx.file_pool(f"{folder}/pool", src, 2)]
    tiers += [ctx.device_pool(src, 2)] if ctx.info().device_count else []
    for tier in tiers:
        memory = ctypes.create_string_buffer(len(DATA))
        ctx.copy(tier, [1, 0], src, [0, 1]).wait()
        ctx.copy(pool_of(ctx, memory), [0, 1], tier, [1, 0]).wait()
        assert memory.raw == DATA, tier

    memory = ctypes.create_string_buffer(len(DATA))
    with kvferry.Store(ctx, src, namespace="installed", host_bytes=1 << 20) as store:
        store.put(["a", "b"], src, [0, 1]).wait()
        store.get(["a", "b"], pool_of(ctx, memory), [0, 1]).wait()
    assert memory.raw == DATA
    print(f"copied through {', '.join(tier.place for tier in tiers)} and a store")

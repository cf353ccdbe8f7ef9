"""SGLang's loader installs the hooks, and its own host pools then make the calls."""

import importlib
from types import SimpleNamespace

import pytest
import sglang.srt.utils
import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.plugins import load_plugins

import sgl_kernel_shell  # noqa: F401
import torch_on_fake
from kvferry import compat
from kvferry.plugins.sglang import _replacements
from signatures import assert_takes_the_same
from tensor_rig import assert_equal, noise, on_device, read, table

LAYERS, PAGE, TOKENS, HEADS, HEAD = 3, 4, 24, 2, 24
HOST_IDS = torch.tensor([36, 37, 38, 39, 8, 9, 10, 11])
DEVICE_IDS = torch.tensor([4, 5, 6, 7, 16, 17, 18, 19])
AXES = {
    "layer_first": "lpte",
    "page_first": "ptle",
    "page_first_direct": "plte",
    "page_head": "phtle",
}


@pytest.fixture(scope="module")
def pools():
    """The modules are imported before the hooks are applied, as they are in a server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sglang.srt.utils, "is_cuda", lambda: True)
        modules = {
            name: importlib.import_module(f"sglang.srt.mem_cache.pool_host.{name}")
            for name in ("mha", "mla", "common")
        }
    modules["common"]._resolve_device_accessible_ptr_fn = lambda: None
    platform = SimpleNamespace(capabilities=SimpleNamespace(hicache_device_kernels=True))
    modules["mha"].current_platform = modules["mla"].current_platform = platform
    load_plugins()
    torch_on_fake.enter()
    return modules


def test_every_call_is_hooked_with_its_own_signature(pools):
    for module_name, calls in _replacements().items():
        module = importlib.import_module(module_name)
        for name, ours in calls.items():
            assert_takes_the_same(ours, getattr(module, name).__wrapped__)
    kvcacheio = importlib.import_module("sgl_kernel.kvcacheio")
    transfers = {name for name in vars(kvcacheio) if name.startswith("transfer_")}
    assert transfers == set(_replacements()["sgl_kernel.kvcacheio"])


def make_host_pool(pools, device, layout, backend):
    sizes = {"page_size": PAGE, "dtype": torch.int16, "device": device[0][0].device}
    settings = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}
    settings |= {"host_token_capacity": 2 * TOKENS, "io_backend": backend}
    if len(device) == 2:
        k, v = map(tuple, device)
        buffers = info.KVBuffers(
            k=k, v=v, k_data_ptrs=table(k), v_data_ptrs=table(v), layout=info.KVBufferLayout.NHD
        )
        cache = info.MHABufferInfo(
            buffers=buffers, head_num=HEADS, head_dim=HEAD, v_head_dim=HEAD, **sizes
        )
        return pools["mha"].MHATokenToKVPoolHost(cache, 2.0, 0, PAGE, layout, **settings)
    cache = info.MLABufferInfo(
        buffers=tuple(device[0]),
        data_ptrs=table(device[0]),
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        kv_lora_rank=HEAD - 8,
        qk_rope_head_dim=8,
        kv_cache_dim=HEAD,
        **sizes,
    )
    settings["target_layer_num"] = LAYERS
    return pools["mla"].MLATokenToKVPoolHost(cache, 2.0, 0, PAGE, layout, **settings)


@pytest.mark.parametrize("loads", [True, False], ids=["load", "store"])
@pytest.mark.parametrize(
    ("parts", "layout", "backend", "jit"),
    [
        *[
            (parts, layout, "kernel", jit)
            for parts in (1, 2)
            for layout in ("layer_first", "page_first")
            for jit in (True, False)
        ],
        (2, "page_head", "kernel", False),
        *[
            (parts, layout, "direct", False)
            for parts in (1, 2)
            for layout in ("layer_first", "page_first_direct")
        ],
    ],
)
def test_a_host_pool_moves_its_pages(pools, parts, layout, backend, jit, loads, request):
    heads = HEADS if parts == 2 else 1
    expected_device = noise(parts, LAYERS, TOKENS, heads, HEAD)
    device = [[on_device(layer) for layer in part] for part in expected_device]
    pool = make_host_pool(pools, device, layout, backend)
    request.addfinalizer(pool.destroy)
    if jit:
        assert pool.can_use_jit
        assert pool.can_use_write_back_jit == (layout == "page_first")
    else:
        pool.can_use_jit = pool.can_use_write_back_jit = False
    expected_host = noise(*pool.kv_buffer.shape)
    pool.kv_buffer.copy_(expected_host)

    axes = AXES[layout] if "h" in AXES[layout] else AXES[layout].replace("e", "he")
    sizes = {"l": LAYERS, "p": 2 * TOKENS // PAGE, "t": PAGE, "h": heads, "e": HEAD}
    plain = expected_host.view(parts, *[sizes[axis] for axis in axes])
    plain = plain.permute(0, *[1 + axes.index(axis) for axis in "lpthe"])
    host_ids, device_ids = HOST_IDS, DEVICE_IDS
    if backend == "kernel":
        device_ids = on_device(device_ids)
        host_ids = host_ids if pool.can_use_write_back_jit and not loads else on_device(host_ids)
    if loads:
        for layer in range(LAYERS):
            pool.load_to_device_per_layer(None, host_ids, device_ids, layer, backend)
        expected_device[:, :, DEVICE_IDS] = plain[:, :, HOST_IDS // PAGE, HOST_IDS % PAGE]
    else:
        pool.backup_from_device_all_layer(None, host_ids, device_ids, backend)
        plain[:, :, HOST_IDS // PAGE, HOST_IDS % PAGE] = expected_device[:, :, DEVICE_IDS]
    compat.synchronize()
    assert_equal(pool.kv_buffer, expected_host)
    for part, expected in zip(device, expected_device, strict=True):
        assert_equal(torch.stack([read(layer) for layer in part]), expected)

"""SGLang's copies between device and host: sgl_kernel.kvcacheio, and the JIT hicache calls."""

from collections.abc import Callable

from kvferry.compat._engines import require_version
from kvferry.compat._sglang_hicache import (
    can_use_hicache_jit_kernel,
    can_use_write_back_jit_kernel,
    transfer_hicache_all_layer,
    transfer_hicache_all_layer_mla,
    transfer_hicache_all_layer_mla_staged_lf_pf,
    transfer_hicache_all_layer_staged_lf_pf,
    transfer_hicache_one_layer,
    transfer_hicache_one_layer_mla,
)
from kvferry.compat._sglang_kvcacheio import (
    transfer_embedding_ranges_direct,
    transfer_kv_all_layer,
    transfer_kv_all_layer_direct_lf_pf,
    transfer_kv_all_layer_lf_pf,
    transfer_kv_all_layer_lf_ph,
    transfer_kv_all_layer_mla,
    transfer_kv_all_layer_mla_lf_pf,
    transfer_kv_direct,
    transfer_kv_per_layer,
    transfer_kv_per_layer_direct_pf_lf,
    transfer_kv_per_layer_mla,
    transfer_kv_per_layer_mla_pf_lf,
    transfer_kv_per_layer_pf_lf,
    transfer_kv_per_layer_ph_lf,
)

__all__ = [
    "can_use_hicache_jit_kernel",
    "can_use_write_back_jit_kernel",
    "transfer_embedding_ranges_direct",
    "transfer_hicache_all_layer",
    "transfer_hicache_all_layer_mla",
    "transfer_hicache_all_layer_mla_staged_lf_pf",
    "transfer_hicache_all_layer_staged_lf_pf",
    "transfer_hicache_one_layer",
    "transfer_hicache_one_layer_mla",
    "transfer_kv_all_layer",
    "transfer_kv_all_layer_direct_lf_pf",
    "transfer_kv_all_layer_lf_pf",
    "transfer_kv_all_layer_lf_ph",
    "transfer_kv_all_layer_mla",
    "transfer_kv_all_layer_mla_lf_pf",
    "transfer_kv_direct",
    "transfer_kv_per_layer",
    "transfer_kv_per_layer_direct_pf_lf",
    "transfer_kv_per_layer_mla",
    "transfer_kv_per_layer_mla_pf_lf",
    "transfer_kv_per_layer_pf_lf",
    "transfer_kv_per_layer_ph_lf",
]


def replacements() -> dict[str, dict[str, Callable[..., object]]]:
    """Our calls by SGLang's module and name. Raises RuntimeError if its version is another."""
    require_version("sglang", "1.0")
    require_version("sglang-kernel", "0.4")
    return {
        "sgl_kernel.kvcacheio": {n: globals()[n] for n in __all__ if not _is_jit(n)},
        "sglang.kernels.ops.kvcache.hicache": {n: globals()[n] for n in __all__ if _is_jit(n)},
    }


def _is_jit(name: str) -> bool:
    return name.startswith(("can_use_", "transfer_hicache_"))

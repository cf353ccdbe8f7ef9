"""SGLang's plug-in, selected by SGLANG_PLUGINS=kvferry."""

from collections.abc import Callable

from kvferry.plugins._selection import is_selected

__all__ = ["register"]


def _replacements() -> dict[str, dict[str, Callable[..., object]]]:
    """Our calls by SGLang's module and name."""
    from kvferry.compat import sglang as ours

    calls = {name: getattr(ours, name) for name in ours.__all__}
    jit = [name for name in calls if name.startswith(("can_use_", "transfer_hicache_"))]
    return {
        "sgl_kernel.kvcacheio": {name: calls[name] for name in calls if name not in jit},
        "sglang.kernels.ops.kvcache.hicache": {name: calls[name] for name in jit},
    }


def _hook(ours: Callable[..., object]) -> Callable[..., object]:
    """Plug-ins load before a process has its GPU, so the choice waits for the first call."""
    from kvferry.compat._kernels import kernels_load

    def around(theirs: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
        return (ours if kernels_load() else theirs)(*arguments, **keywords)

    return around


def register() -> None:
    if not is_selected("kvferry", "SGLANG_PLUGINS"):
        return
    from kvferry.compat._engines import require_version

    require_version("sglang", "1.0")
    require_version("sglang-kernel", "0.4")
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for module, calls in _replacements().items():
        for name, call in calls.items():
            HookRegistry.register(f"{module}.{name}", _hook(call), HookType.AROUND)

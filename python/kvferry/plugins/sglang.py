"""SGLang's plug-in, selected by SGLANG_PLUGINS=kvferry."""

from kvferry.plugins import is_selected


def register() -> None:
    if not is_selected("kvferry", "SGLANG_PLUGINS"):
        return
    from kvferry.compat.sglang import replacements

    modules = replacements()
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for module, calls in modules.items():
        for name, call in calls.items():
            HookRegistry.register(f"{module}.{name}", call, HookType.REPLACE)

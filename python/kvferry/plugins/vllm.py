"""The general plug-ins of vLLM, selected by their names in VLLM_PLUGINS."""

from kvferry.plugins._selection import is_selected

__all__ = ["register", "register_ascend"]


def register() -> None:
    if is_selected("kvferry", "VLLM_PLUGINS"):
        from kvferry.compat import vllm

        vllm.install()


def register_ascend() -> None:
    if is_selected("kvferry_ascend", "VLLM_PLUGINS"):
        from kvferry.compat import vllm_ascend

        vllm_ascend.install()

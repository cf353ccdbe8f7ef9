"""The general plug-ins of vLLM. A drop-in must be selected by its name in VLLM_PLUGINS."""

import contextlib

from kvferry.plugins._selection import is_selected

__all__ = ["register", "register_ascend"]


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # This imports nothing until the connector is named, so it is harmless in any vLLM.
    with contextlib.suppress(ValueError):  # it is registered already
        KVConnectorFactory.register_connector(
            "KvferryConnector", "kvferry.plugins.vllm_connector", "KvferryConnector"
        )
    if is_selected("kvferry", "VLLM_PLUGINS"):
        from kvferry.compat import vllm

        vllm.install()


def register_ascend() -> None:
    if is_selected("kvferry_ascend", "VLLM_PLUGINS"):
        from kvferry.compat import vllm_ascend

        vllm_ascend.install()

"""vLLM's KV connector whose tier is a kvferry.Store."""

from kvferry.plugins._vllm.connector import KvferryConnector, KvferrySpec

__all__ = ["KvferryConnector", "KvferrySpec"]

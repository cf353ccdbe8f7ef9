"""Drop-ins for the KV copy calls of serving engines: one module an engine, with its names."""

from kvferry.compat._runtime import context, synchronize

__all__ = ["context", "synchronize"]

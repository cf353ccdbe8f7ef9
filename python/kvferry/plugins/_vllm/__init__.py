"""What is behind the connector and the specs for vLLM."""

from kvferry.compat._engines import require_vllm

# Before any import from vLLM, which fails less clearly in a version that has moved the name.
require_vllm()

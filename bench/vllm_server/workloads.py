"""What the benchmark times. Only one server has work at any moment."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from prompts import random_tokens
from server import Answer, BenchmarkError, Server, request_body

Samples = dict[str, dict[str, list[float]]]
"""Milliseconds, by case and by server."""

_COMPUTED_SHARE = 5  # one in so many rounds computes a new prompt, since that is slow
_SETTLE_SECONDS = 0.02


async def _first_token(server: Server, body: bytes, cached: int) -> float:
    await asyncio.sleep(_SETTLE_SECONDS)
    answer = await server.ask(body)
    if answer.cached_tokens != cached:
        raise BenchmarkError(f"'{server.name}' had {answer.cached_tokens} tokens, not {cached}")
    return answer.times_ms[0]


async def first_tokens(servers: Sequence[Server], length: int, rounds: int) -> Samples:
    """The servers take turns, so that a drift of the machine falls on all alike."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    body = b""
    for turn in range(rounds):
        is_new = turn % _COMPUTED_SHARE == 0
        if is_new:
            body = request_body(random_tokens(servers[0].model, length + 1, "first", length, turn))
        first = turn % len(servers)
        for server in [*servers[first:], *servers[:first]]:
            if is_new:
                samples["computed"][server.name].append(await _first_token(server, body, 0))
            # Straight after another server's turn, the GPU and the processors are cold.
            await _first_token(server, body, length)
            samples["hit on the GPU"][server.name].append(await _first_token(server, body, length))
            if server.name != "none":
                await asyncio.sleep(_SETTLE_SECONDS)
                await server.forget()
                samples["restored"][server.name].append(await _first_token(server, body, length))
    return samples


def _median_and_p99(name: str, values: list[float]) -> dict[str, float]:
    percentiles = statistics.quantiles(values, n=100, method="inclusive")
    return {f"{name}_median_ms": percentiles[49], f"{name}_p99_ms": percentiles[98]}


async def replay(
    server: Server, prompts: list[list[int]], new_tokens: int, clients: int
) -> dict[str, float]:
    """From empty caches, each client sends the next prompt as soon as its last is answered."""
    bodies = iter([request_body(prompt, new_tokens) for prompt in prompts])
    answers: list[Answer] = []

    async def client() -> None:
        for body in bodies:
            answers.append(await server.ask(body))

    await server.forget(offloaded_too=True)
    stored = await server.metric("kv_offload_store_bytes_total")
    start = time.perf_counter()
    await asyncio.gather(*[client() for _ in range(clients)])
    seconds = time.perf_counter() - start
    return {
        "hit_percent": 100 * sum(a.cached_tokens for a in answers) / sum(map(len, prompts)),
        "requests_per_s": len(answers) / seconds,
        "stored_bytes": await server.metric("kv_offload_store_bytes_total") - stored,
        **_median_and_p99("first_token", [a.times_ms[0] for a in answers]),
        **_median_and_p99("between_tokens", [gap for a in answers for gap in a.gaps_ms]),
    }

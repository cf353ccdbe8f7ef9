"""How long an engine takes to compute a prompt, learnt from its own steps."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

LEAST_TOKENS = 128
"""A smaller step takes its time in launching kernels and reading weights."""

_SAMPLES_OF_A_SIZE = 5
# A step has a fixed cost, one for each token, and one for each pair of tokens in attention. The
# steps so far may not tell them apart, so a term is added only if it explains much.
_MODELS = ([1], [1, 2], [0, 1], [0, 1, 2])
_CLEARLY_BETTER, _NOISE = 0.5, 1e-3


class _Sample(NamedTuple):
    steps: int
    tokens: int
    pairs: float
    seconds: float


def _pairs(start: Any, end: Any) -> Any:
    return (end - start) * (start + end) / 2


class PrefillTime:
    def __init__(self, step_tokens: float = math.inf) -> None:
        self.step_tokens = step_tokens  # the most that the engine computes in one step
        # By size, so that many short prompts do not displace what a long one has shown.
        self._samples: dict[tuple[int, int], deque[_Sample]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES_OF_A_SIZE)
        )
        self._costs: Any = None

    @property
    def is_known(self) -> bool:
        return bool(self._samples)

    def record(self, spans: Iterable[tuple[int, int]], seconds: float, steps: int = 1) -> None:
        """Consecutive steps, which computed those ranges of positions."""
        spans = list(spans)
        tokens = sum(end - start for start, end in spans)
        pairs = sum(_pairs(start, end) for start, end in spans)
        if tokens >= LEAST_TOKENS and seconds > 0:
            size = (tokens.bit_length(), int(pairs).bit_length())
            self._samples[size].append(_Sample(steps, tokens, pairs, seconds))
            self._costs = None

    def _fit(self) -> Any:
        """The lower median of each size leaves out steps that compiled a kernel."""
        typical = [
            sorted(own, key=lambda each: each.seconds / each.tokens)[(len(own) - 1) // 2]
            for own in self._samples.values()
        ]
        terms = np.array([np.divide(sample[:3], sample.seconds) for sample in typical])
        scale, ones = terms.max(0), np.ones(len(terms))
        best, least_error = np.zeros(3), np.inf
        for model in _MODELS:
            costs = np.zeros(3)
            costs[model] = np.linalg.lstsq((terms / scale)[:, model], ones, rcond=None)[0]
            error = np.mean((terms @ (costs / scale) - 1) ** 2) + _NOISE
            if costs.min() >= 0 and error < _CLEARLY_BETTER * least_error:
                best, least_error = costs / scale, error
        return best

    def seconds(self, start: int, end: Any) -> Any:
        """For the positions from `start` to `end`, or to each of an array, with the fixed cost of
        the steps that they fill."""
        if self._costs is None:
            self._costs = self._fit()
        step, token, pair = self._costs
        count = end - start
        return step * (count // self.step_tokens) + token * count + pair * _pairs(start, end)

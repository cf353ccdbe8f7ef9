"""A worker's side of a load that runs beside the forward pass of its own request."""

from collections.abc import Sequence
from typing import Any

import torch

from kvferry._errors import Error
from kvferry._native import Ticket
from kvferry.plugins._vllm.layout import logger


class Layers:
    """Which planes belong to each layer, if the model asks for every layer before it reads it."""

    def __init__(self, names: Sequence[str], refs: Sequence[Any]) -> None:
        tensors = len({ref.tensor_idx for ref in refs})
        is_regular = bool(names) and tensors == len(refs) and tensors % len(names) == 0
        self.silent = set(names)  # so far; some never ask, such as a sparse attention's indexer
        self.plane_count = tensors
        self.planes_each = tensors // len(names) if is_regular else tensors
        self.last_planes = (
            {name: (at + 1) * self.planes_each - 1 for at, name in enumerate(names)}
            if is_regular
            else {}
        )


class LayerLoad:
    def __init__(
        self, job_id: int, tickets: list[Ticket], blocks: set[int], layers: Layers
    ) -> None:
        self.job_id, self.blocks = job_id, blocks
        self.has_failed = False
        self._tickets, self._layers = tickets, layers
        self._unasked = dict(layers.last_planes)

    def _wait(self, plane: int) -> None:
        stream = torch.cuda.current_stream()
        try:
            for ticket in self._tickets if not self.has_failed else ():
                ticket.wait_planes(plane, stream)
        except Error:
            self.has_failed = True  # the job's result logs the cause

    def wait_for_layer(self, name: str) -> None:
        self._wait(self._unasked.pop(name, self._layers.plane_count - 1))

    def wait_for_all(self) -> None:
        self._unasked.clear()
        self._wait(self._layers.plane_count - 1)

    def end_forward(self) -> None:
        """A layer that has not asked may have read its cache too early."""
        if self._unasked:
            logger.warning(
                "kvferry will load all layers before each forward pass, since %s did not wait for "
                "its own; one request is computed again",
                next(iter(self._unasked)),
            )
            self.has_failed, self._layers.last_planes = True, {}

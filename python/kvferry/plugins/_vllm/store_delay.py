"""Takes the planning of a request's first stores out of its time to first token.

vLLM goes through every block of a new request, its hit on the GPU included, before it launches
the step. That takes milliseconds for a long prompt, and one step later it runs beside the GPU.
"""

import copy
from collections.abc import Callable
from typing import Any

from vllm.v1.request import RequestStatus


def is_possible(config: Any, groups: Any) -> bool:
    """The next step must be scheduled while this one runs, and a request must keep its blocks."""
    keeps_blocks = not any(group.sliding_window_size_in_chunks for group in groups)
    return bool(config.scheduler_config.async_scheduling) and keeps_blocks


class StoreDelay:
    def __init__(self, request_of: Callable[[str], Any]) -> None:
        self._request_of = request_of
        self._delayed: list[Any] = []

    def apply(self, output: Any, may_delay: bool) -> Any:
        """A copy of the scheduler's output, in which a new request is scheduled one step late."""
        due = [each.request_id for each in self._delayed if each.status == RequestStatus.RUNNING]
        new = [each.req_id for each in output.scheduled_new_reqs] if may_delay else []
        self._delayed = list(map(self._request_of, new))
        if not due and not new:
            return output
        output = copy.copy(output)
        output.num_scheduled_tokens = dict.fromkeys(due, 0) | output.num_scheduled_tokens
        for req_id in new:
            del output.num_scheduled_tokens[req_id]
        return output

"""The time that Python spends in one submit of one layer, beside a trivial PyTorch kernel launch.

The layer is K and V of Llama-3.1-8B. With no GPU, the ids and both pools are on the host.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch

import kvferry

LAYERS, SLOTS, TOKENS, TOKEN_SHAPE = 4, 1024, 16, (8, 128)
CALLS = 256  # few enough that no queue fills, so that only the submit is timed
BASELINE = "torch: add_ on one element"


def time_round(call: Callable[[], object], drain: Callable[[], None]) -> float:
    drain()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def measure(ctx: kvferry.Context, device: str, rounds: int) -> dict[str, float]:
    """The median microseconds of a call, for each case."""
    shape = (SLOTS, *TOKEN_SHAPE)
    tensors = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(2 * LAYERS)]
    cache = ctx.pool(tensors)
    host = ctx.host_pool(like=cache, items=SLOTS)
    stored = [torch.from_dlpack(host.view(i)).random_(0, 256) for i in range(2 * LAYERS)]
    dst, src = (torch.randperm(SLOTS, device=device)[:TOKENS] for _ in range(2))
    dst_list, src_list, layer = dst.tolist(), src.tolist(), range(2, 4)
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else kvferry.NO_STREAM
    one = torch.zeros(1, device=device)

    def drain() -> None:
        ctx.synchronize()
        one.item()

    cases: dict[str, Callable[[], object]] = {
        BASELINE: lambda: one.add_(one),
        f"copy: {device} ids": lambda: ctx.copy(cache, dst, host, src, planes=layer),
        f"copy: {device} ids, stream given": lambda: ctx.copy(
            cache, dst, host, src, planes=layer, stream=stream
        ),
        "copy: lists of ids": lambda: ctx.copy(cache, dst_list, host, src_list, planes=layer),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, call in cases.items():
            for plane in layer:
                tensors[plane].zero_()
            times[name].append(time_round(call, drain))
            drain()
            for plane in () if name == BASELINE else layer:
                loaded = tensors[plane][dst].flatten(1).view(torch.uint8).cpu()
                if not torch.equal(loaded, stored[plane][src_list]):
                    raise SystemExit(f"{name}: wrong bytes in plane {plane}")
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help=f"of {CALLS} calls each")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with kvferry.Context() as ctx:
        medians = measure(ctx, device, options.rounds)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    if options.json:
        print(json.dumps({"hardware": hardware, "microseconds": medians}))
        return
    print(f"{hardware}, torch {torch.__version__}")
    for name, microseconds in medians.items():
        print(f"{name:36}{microseconds:8.2f} us{microseconds / medians[BASELINE]:8.2f} x")


if __name__ == "__main__":
    main()

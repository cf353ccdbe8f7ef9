"""Time the same calls in two builds of the package, in turns, to see what a change costs."""

import argparse
import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PLANES, PAGE_TOKENS, PIECE_VALUES = 64, 16, 16384  # Llama-3.1-8B
SMALL_CALLS, SMALL_ROUNDS_FACTOR = 200, 8
SERVING = Path(__file__).resolve().parent / "serving"


class Case(NamedTuple):
    call: Callable[[], object]
    repeats: int = 1
    model: Any = None  # a ModelLoop that runs beside it


def make_cases(folder: Path) -> tuple[dict[str, Case], Callable[[], None]]:
    """The cases, and the wait for their stream. Every round trip has been checked."""
    import numpy as np
    import torch
    from beside_model import make_loops

    import kvferry
    from kvferry.compat.vllm import swap_blocks_batch

    on_gpu = torch.cuda.is_available()
    items, device = (128, "cuda") if on_gpu else (4, "cpu")
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
    values = torch.randn(PLANES, 2 * items, PIECE_VALUES, device=device).bfloat16()
    context = kvferry.Context()
    cache = context.pool(list(values))
    ids, slots = np.array(random.Random(0).sample(range(2 * items), items)), np.arange(items)
    # With gaps between its items, as neighbours would merge into one long run for each layer.
    layers = torch.empty(values.shape, dtype=values.dtype)[:, ::2]
    pools = {
        "raw": context.host_pool(cache, items),
        "packed": context.host_pool(cache, items, packed="bf16"),
        "layer-first": context.pool(list(layers), pin=on_gpu),
        "file": context.file_pool(folder / "pool", cache, items),
    }

    def copy(*sides: Any, **options: Any) -> None:
        context.copy(*sides, **options).wait()

    sides = {name: ((pool, slots), (cache, ids)) for name, pool in pools.items()}
    by_token = context.pool(list(values.view(PLANES, 2 * items * PAGE_TOKENS, -1)))
    tokens = (ids[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
    apart = (context.host_pool(by_token, by_token.items), 2 * np.arange(len(tokens)))
    sides["128 KiB"] = (apart, (by_token, tokens))

    cases, expected = {}, values.clone()
    for name, (slow, fast) in sides.items():
        store = cases[f"{name} store"] = Case(functools.partial(copy, *slow, *fast))
        load = cases[f"{name} load"] = Case(functools.partial(copy, *fast, *slow))
        store.call()
        values[:, ids] = 0
        load.call()
        if not torch.equal(values, expected):
            sys.exit(f"the {name} pool gave wrong bytes")
    for work, model in make_loops().items() if on_gpu else ():
        for name in ("raw store", "raw load", "packed load"):
            cases[f"{name} beside a {work}"] = Case(cases[name].call, model=model)
    small = (cache, ids[:1], pools["raw"], slots[:1])
    pinned = torch.empty(PIECE_VALUES, dtype=values.dtype, pin_memory=on_gpu)
    batch = [torch.tensor([word]) for word in (values.data_ptr(), pinned.data_ptr(), pinned.nbytes)]
    cases["small submit"] = Case(lambda: context.copy(*small, planes=0), SMALL_CALLS)
    cases["small copy"] = Case(lambda: copy(*small, planes=0), SMALL_CALLS)
    cases["small drop-in"] = Case(lambda: (pinned, swap_blocks_batch(*batch)), SMALL_CALLS)
    return cases, torch.cuda.current_stream().synchronize if on_gpu else context.synchronize


def serve() -> None:
    """Prints the names of the cases, and then the microseconds of each one that it is sent."""
    with tempfile.TemporaryDirectory() as folder:
        cases, synchronize = make_cases(Path(folder))
        cores = os.sched_getaffinity(0)
        print(*cases, sep=",", flush=True)
        for name in sys.stdin:
            call, repeats, model = cases[name.strip()]
            # A small call's time depends on its core by more than any change of the code.
            os.sched_setaffinity(0, {max(cores)} if repeats > 1 else cores)
            for _ in range(2):  # the first warms up after another process's turn
                start = time.perf_counter()
                for _ in range(repeats):
                    call()
                synchronize()
            seconds = (time.perf_counter() - start) / repeats
            print((model.run(call)[1] if model else seconds) * 1e6, flush=True)


def answer(child: Any, question: str | None = None) -> str:
    if question:
        print(question, file=child.stdin, flush=True)
    return str(child.stdout.readline().strip()) or sys.exit("a build failed")


def compare(old: Path, new: Path, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", "import compare_builds; compare_builds.serve()"],
                    cwd=Path(__file__).parent,
                    env=os.environ | {"PYTHONPATH": f"{site.resolve()}:{SERVING}"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for site in (old, old, new, new)
        ]
        names = [answer(child) for child in children]
        print(f"{'microseconds':34}{'old':>10}{'old':>10}{'new':>10}{'new':>10}{'new / old':>11}")
        for name in names[0].split(","):
            times: list[list[float]] = [[] for _ in children]
            for turn in range(rounds * (SMALL_ROUNDS_FACTOR if name.startswith("small") else 1)):
                for index in random.Random(turn).sample(range(len(children)), len(children)):
                    times[index].append(float(answer(children[index], name)))
            medians = [statistics.median(own) for own in times]
            columns = "".join(f"{median:10.2f}" for median in medians)
            print(f"{name:34}{columns}{sum(medians[2:]) / sum(medians[:2]):11.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "new"):
        parser.add_argument(name, type=Path, help="a folder that contains the package")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    for site in (arguments.old, arguments.new):
        if not (site / "kvferry" / "__init__.py").exists():
            parser.error(f"{site} does not contain the package kvferry")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    compare(arguments.old, arguments.new, arguments.rounds)


if __name__ == "__main__":
    main()

"""Time each drop-in beside the call that it replaces, on verified bytes, and print Markdown.

An engine's cases are `cases(large_bytes)` in ENGINE_cases.py. They use the engine's own call where
its package can be imported, and else a labelled baseline.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from frame import DEVICE, NATIVE, OURS, Record, measure, measure_link

ENGINES = sorted(p.name.removesuffix("_cases.py") for p in Path(__file__).parent.glob("*_cases.py"))
COLUMNS = ("call", "request", "drop-in", "of native", "replaces", "its time", "gain", "submit µs")


def run_here(engine: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    if DEVICE == "cuda":  # engines copy on a stream of their own, which batch calls require
        torch.cuda.set_stream(torch.cuda.Stream())
    with options.rows.open("w") as rows:
        for case in importlib.import_module(f"{engine}_cases").cases(options.mib << 20):
            print(json.dumps(measure(case, options.rounds)), file=rows, flush=True)


def run_apart(engine: str, options: argparse.Namespace) -> Record:
    """In a process of its own, so that a crash or a hang costs only the rest of one engine."""
    with tempfile.NamedTemporaryFile("r") as rows:
        flags = [f"--mib={options.mib}", f"--rounds={options.rounds}", f"--rows={rows.name}"]
        command = [sys.executable, __file__, engine, *flags]
        try:
            subprocess.run(command, stdout=sys.stderr, timeout=options.timeout, check=True)
            error = None
        except subprocess.SubprocessError as failure:
            error = str(failure)
        return {"rows": [json.loads(line) for line in rows], "error": error}


def speed(way: Record) -> str:
    return f"{way['total_us']:,.1f} µs, {way['gbps']:.1f} GB/s"


def table(rows: list[Record]) -> Iterator[str]:
    yield f"| {' | '.join(COLUMNS)} |"
    yield "|---" * len(COLUMNS) + "|"
    for row in rows:
        ways = {name: way for name, way in row["ways"].items() if "error" not in way}
        ours, native = ways.pop(OURS, None), ways.pop(NATIVE, None)
        if ours is None:
            continue
        share = f"{native['total_us'] / ours['total_us']:.2f}" if native else ""
        peers = [
            (
                name,
                speed(peer),
                f"{peer['total_us'] / ours['total_us']:.2f}x",
                f"{ours['submit_us']:,.1f} against {peer['submit_us']:,.1f}",
            )
            for name, peer in ways.items()
        ]
        for peer in peers or [("", "", "", f"{ours['submit_us']:,.1f}")]:
            cells = (f"`{row['call']}`", row["request"], speed(ours), share, *peer)
            yield f"| {' | '.join(cells)} |"


def failures(result: Record) -> Iterator[tuple[str, str]]:
    """The way that failed, and how."""
    for row in result["rows"]:
        for name, way in row["ways"].items():
            if "error" in way:
                yield name, f"{row['call']}, {row['request']}, {name}: {way['error']}"
    if result["error"]:
        yield OURS, result["error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", help=f"of {', '.join(ENGINES)}; default: all")
    parser.add_argument("--mib", type=int, default=256, help="the size of a large request")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one engine")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"no cases for {', '.join(sorted(unknown))}")
    if min(options.mib, options.rounds, options.timeout) < 1:
        parser.error("--mib, --rounds and --timeout must be at least 1")
    if options.rows:
        return run_here(options.engines[0], options)

    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU: host to host"
    link = measure_link(options.mib << 20, options.rounds)
    report = {"hardware": hardware, "torch": torch.__version__, "link_gbps": link, "engines": {}}
    print(f"{hardware}, torch {torch.__version__}. One plain copy of {options.mib} MiB:", end=" ")
    print(f"{link['to_device']:.1f} GB/s to the device, {link['to_host']:.1f} to the host.")
    failed = False
    for engine in options.engines or ENGINES:
        result = report["engines"][engine] = run_apart(engine, options)
        print(f"\n## {engine}\n", *table(result["rows"]), sep="\n", flush=True)
        for name, message in failures(result):
            print(f"\nFailed: {message}")
            failed |= name in (OURS, NATIVE)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    sys.exit(failed)


if __name__ == "__main__":
    main()

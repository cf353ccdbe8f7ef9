"""Plot speed by piece size, from `kvferry bench pieces packed-pieces --json`."""

import argparse
import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from report import Record, load, size

MODEL_PLANES = 64
DIRECTIONS = {"h2d": "Load: host to GPU", "d2h": "Store: GPU to host"}
BASELINES = {
    "block": ("block a piece, whole GPU", "#a6761d", "^"),
    "warp16": ("warp a piece, 16 blocks", "#7570b3", "s"),
    "warp2": ("warp a piece, 2 blocks", "#e7298a", "v"),
    "batch": ("cuMemcpyBatchAsync", "#666666", "D"),
    "loop": ("memcpy loop", "#b0b0b0", "x"),
}


def points(rows: list[Record], baseline: str | None = None) -> tuple[list[float], list[float]]:
    """As a share of each case's own link, whose speed drifts."""
    shares = {}
    for row in rows:
        result = row if baseline is None else row["baselines"].get(baseline, {})
        if result.get("gbps") is not None:
            shares[row["piece_bytes"]] = result["gbps"] / row["link_gbps"]
    return sorted(shares), [shares[piece] for piece in sorted(shares)]


def draw(axes: Axes, rows: list[Record]) -> None:
    raw = [row for row in rows if row["suite"] == "pieces" and row["planes"] == MODEL_PLANES]
    packed = [row for row in rows if row["suite"] == "packed-pieces"]
    if not raw:
        raise ValueError("it has no rows of the pieces suite")
    ours: Record = {"linewidth": 2.5, "marker": "o", "zorder": 3}
    axes.plot(*points(packed), label="kvferry, packed pool, real KV", color="#1b9e77", **ours)
    axes.plot(*points(raw), label="kvferry, raw", color="#1f5fbf", **ours)
    axes.axhline(1, label="the link: one large memcpy", color="black", linestyle="--", lw=1)
    for name, (label, color, marker) in BASELINES.items():
        axes.plot(
            *points(raw, name),
            label=f"baseline: {label}",
            color=color,
            marker=marker,
            lw=1,
            markersize=4,
        )
    axes.set_xscale("log", base=2)
    ticks = [1 << shift for shift in range(7, 22, 2)]
    axes.set_xticks(ticks, [size(tick) for tick in ticks], fontsize=8)
    axes.set_xlabel("piece: one page of one plane")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plot(runs: list[Record], output: Path) -> None:
    rows = [row for run in runs for row in run["rows"]]
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4.8), sharey=True, layout="constrained")
    for axes, (direction, title) in zip(panels, DIRECTIONS.items(), strict=True):
        draw(axes, [row for row in rows if row.get("direction") == direction])
        axes.set_title(title)
    panels[0].set_ylabel("speed, as a share of the link")
    gpu = runs[0]["hardware"]["devices"][runs[0]["device"]]["name"]
    figure.suptitle(f"Random pages of {MODEL_PLANES} planes on an {gpu}")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        fontsize=9,
        frameon=False,
    )
    figure.savefig(output, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--output", type=Path, default=Path("speed.png"))
    arguments = parser.parse_args()
    try:
        plot([load(path) for path in arguments.runs], arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot plot this run: {error}")


if __name__ == "__main__":
    main()

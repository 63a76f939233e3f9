"""Draw each workload's speed against a peer, from saved output of the benchmarks."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

_RATIO = re.compile(r"^  (.+?) +\S+ s +speedup (\S+)x(?:, target >= (\S+))?", re.MULTILINE)


class Bar(NamedTuple):
    ratio: float
    label: str
    target: float


def parse_bars(output: str) -> list[Bar]:
    """For each warm workload, the fastest of the peers against which it has a target."""
    bars = []
    for section in output.split("\n\n"):
        name = section.partition(":")[0].strip()
        candidates = [
            Bar(float(ratio), f"{name}, against {peer}", float(target))
            for peer, ratio, target in _RATIO.findall(section)
            if target
        ]
        if candidates and not name.startswith("scripts/"):
            bars.append(min(candidates))
    return sorted(bars)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("output", type=Path, help="the output of `python -m benchmarks`")
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    bars = parse_bars(args.output.read_text())
    ratios, labels, targets = zip(*bars, strict=True)

    figure, axes = plt.subplots(figsize=(9, 1 + 0.27 * len(bars)), layout="constrained")
    colours = ["tab:blue" if bar.ratio >= bar.target else "tab:orange" for bar in bars]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.plot(targets, labels, "k|", markersize=12, label="target (orange bars miss it)")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set(xscale="log", xlabel="speedup over the named peer")
    axes.set_xticks(ticks, map(str, ticks))
    axes.legend(loc="lower right")
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()

"""The comparison as a picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from paired import Ratio


def draw(results: Mapping[str, Mapping[str, Ratio]], path: Path) -> None:
    rows = [len(ratios) for ratios in results.values()]
    figure = Figure(figsize=(8.5, 0.24 * sum(rows) + 0.55 * len(rows) + 0.5), layout="constrained")
    panels = figure.subplots(len(rows), sharex=True, height_ratios=rows, squeeze=False)[:, 0]
    for panel, (title, ratios) in zip(panels, results.items(), strict=True):
        names = sorted(ratios, key=ratios.__getitem__, reverse=True)
        medians, lows, highs = zip(*(ratios[name] for name in names), strict=True)
        colours = ["#1f6fb2" if name.startswith("hookfit") else "#b4bac1" for name in names]
        panel.barh(names, medians, color=colours, height=0.7)
        panel.hlines(names, lows, highs, color="#333333", linewidth=1)
        for name, median, high in zip(names, medians, highs, strict=True):
            panel.text(max(high, 1.0) + 0.04, name, f"{median:.2f}", va="center", fontsize=9)
        panel.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
        panel.set_title(title, loc="left", fontsize=10)
        panel.tick_params(labelsize=9, left=False)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(
        "Time over the hand-written loop's: median and quartiles. Less is faster."
    )
    figure.savefig(path, dpi=110)

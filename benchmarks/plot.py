"""A picture of saved figures: `python -m benchmarks.plot figures.json docs/images/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures, picture):
    suites = json.loads(Path(figures).read_text())
    shown = [name for name in ("standard", "awkward") if name in suites]
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(shown), figsize=(5.5 * len(shown), 5.5), layout="constrained", squeeze=False)
    for panel, name in zip(panels[0], shown):
        results = suites[name]
        for contender in next(iter(results.values()))["ratios"]:
            ratios = [result["ratios"].get(contender, float("nan")) for result in results.values()]
            style = {"color": "black", "marker": "D", "zorder": 3} if contender == "restride" else {"alpha": 0.75}
            panel.scatter(ratios, list(results), label=contender, s=28, **style)
        panel.axvline(1, color="grey", linewidth=1)
        panel.set(xscale="log", title=f"{name} jobs", xlabel="time, as a multiple of memcpy's (lower is better)")
        panel.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
        panel.invert_yaxis()
        panel.grid(axis="y", alpha=0.25)
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])

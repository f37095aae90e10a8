"""The headline results as a picture."""

import math
import re

import matplotlib.pyplot as plot

HEADLINES = (
    r"whole host, .*",
    r"a round trip's CPU on one core, .*",
    r"mlx5, 16 channels, steady state(, tune = .rate.)?",
    r"socket provider, 64 bytes",
)


def draw(results, machine, path):
    """Each bar is how many times as fast as its peer."""
    shown = [each for each in results if any(re.fullmatch(name, each.name) for name in HEADLINES)]
    shown = (shown or results)[::-1]

    def speed(result, ratio):
        return ratio if result.bound == "at least" else 1 / ratio

    plot.switch_backend("svg")
    plot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tiled", "font.size": 9}
    figure, axes = plot.subplots(figsize=(9, 0.9 + 0.42 * len(shown)), layout="constrained")
    labels = [f"{each.name}\nbeside {each.peer}" for each in shown]
    speeds = [speed(each, each.ratio) for each in shown]
    bars = axes.barh(
        labels, speeds, 0.6, color=["#2b7bba" if each.met else "#d08a2e" for each in shown]
    )
    for bar, value in zip(bars, speeds, strict=True):
        axes.text(0.04, bar.get_center()[1], f"{value:.2f}", color="white", va="center")
    targets = [speed(each, each.target or math.nan) for each in shown]
    axes.scatter(targets, labels, marker="|", s=330, color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.7, linestyle=":")
    legend = "times as fast as the peer; orange misses its target; mlx5 is on the virtual NIC"
    figure.supxlabel(f"{legend}\n{machine}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})

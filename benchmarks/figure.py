"""The scaling figure: a panel for each structure, and a row of panels for each run."""

from pathlib import Path

from .harness import Row

STYLES = {  # The colours are Okabe and Ito's, which colour-blind readers can tell apart.
    "gaussx": {"color": "#0072B2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "JAX autodiff": {"color": "#E69F00", "marker": "s"},
    "JAX by hand": {"color": "#E69F00", "marker": "s"},
    "GPyTorch": {"color": "#009E73", "marker": "^"},
    "linear_operator": {"color": "#009E73", "marker": "^"},
    "NumPyro": {"color": "#CC79A7", "marker": "D"},
}
OTHER = {"color": "#555555", "marker": "v"}


def draw(runs: dict[str, list[Row]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter

    panels = list(dict.fromkeys(row["panel"] for rows in runs.values() for row in rows))
    figure = Figure(figsize=(3.1 * len(panels), 0.3 + 3 * len(runs)), layout="constrained")
    figure.suptitle("Time for a log-density and its gradient, in float64. Lower is better.")
    grid = figure.subplots(len(runs), len(panels), squeeze=False, sharex="col", sharey="col")
    for line, (label, rows) in zip(grid, runs.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, panel in zip(line, panels, strict=True):
            points = [row for row in rows if row["panel"] == panel]
            if not points:
                continue
            for name in points[0]["contenders"]:
                seconds = [row["contenders"][name]["median_s"] for row in points]
                style = {"linewidth": 1.3, "markersize": 4.5} | STYLES.get(name, OTHER)
                axes.loglog([row["n"] for row in points], seconds, label=name, **style)
            axes.set(title=panel, xlabel="n")
            axes.yaxis.set_major_formatter(EngFormatter(unit="s"))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, fontsize=9, loc="best")
    figure.savefig(path, dpi=130)

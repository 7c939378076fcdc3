"""Figures from records, in one theme. A method has the same colour and marker everywhere."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from moecl_nb.runs import metrics
from moecl_nb.runs.record import Record
from moecl_nb.settings import METHODS
from moecl_nb.study import diagnostics, tables

Runs = Sequence[Record]
sns.set_theme("paper", "whitegrid", "colorblind")
mpl.rcParams.update({"text.parse_math": False, "grid.color": "0.92", "axes.edgecolor": "0.6", "legend.frameon": False})
BLUE, ORANGE, GREEN, RED, *_ = sns.color_palette("colorblind")

_MAIN = {"moe-released": BLUE, "moe": ORANGE, "moe-plus": "#A50F15", "zero-shot": "black"}
_OWN = ["#029E73", "#CC78BC", "#56B4E9", "#CA9161", "#5D3A9B"]
_RIVALS = [method for method in METHODS if method not in _MAIN]
_MUTED = [
    "#117733",
    "#CC6677",
    "#882255",
    "#AA4499",
    "#999933",
    "#332288",
    "#44AA99",
    "#88CCEE",
    "#DDCC77",
    "#777777",
    "#661100",
    "#6699CC",
]


def style(method: str, joined: bool = True) -> dict[str, Any]:
    if not joined:
        return style(method) | {"linestyle": "", "markersize": 7, "alpha": 0.85}
    if method in _MAIN:
        return {"color": _MAIN[method], "linewidth": 2, "zorder": 3, "marker": "o", "markersize": 3}
    if method not in _RIVALS:  # a user's own
        return style("moe") | {"color": _OWN[zlib.crc32(method.encode()) % len(_OWN)], "marker": "D"}
    i = _RIVALS.index(method)
    return {
        "color": _MUTED[i % len(_MUTED)],
        "linewidth": 1,
        "linestyle": "--",
        "marker": "s^vDP<>Xp*hd"[i % len(_MUTED)],
        "markersize": 3.5,
    }


def grid(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.9), **shared: Any
) -> tuple[Figure, list[Axes]]:
    columns = max(1, min(count, columns))
    rows = max(1, -(-count // columns))
    figure = Figure(figsize=(max(6.0, size[0] * columns), size[1] * rows + 0.5), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for unused in axes[count:]:
        unused.remove()
    return figure, list(axes[:count])


def _legend(figure: Figure) -> Figure:
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=int(figure.get_figwidth() / 1.35))
    return figure


def _log_axis(axes: Axes, label: str) -> None:
    """Plain tick labels, since the theme does not parse mathematics."""
    axes.set(xscale="log", xlabel=label)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def band(axes: Axes, x: Any, rows: Any, label: str, **look: Any) -> None:
    """The mean over seeds, inside a band from the lowest seed to the highest."""
    (line,) = axes.plot(x, np.mean(rows, axis=0), label=label, markevery=max(1, len(x) // 10), **look)
    axes.fill_between(x, np.min(rows, axis=0), np.max(rows, axis=0), color=line.get_color(), alpha=0.2, linewidth=0)


def curves(compared: Mapping[str, Mapping[str, Runs]], parts: Sequence[str] = ("pooled",)) -> Figure:
    """Accuracy after each step: "pooled" over all images so far, or over "seen" or "unseen" tasks."""
    panels = [(stream, part) for stream in compared for part in parts]
    figure, axes = grid(len(panels), 3 if len(parts) == 1 else len(parts), (3.8, 3.1))
    for panel, (stream, part) in zip(axes, panels, strict=True):
        for method, records in compared[stream].items():
            rows = [metrics.curves(record.matrix, record.sizes)[part] for record in records]
            first = 0 if records[0].stream.kind == "subpopulation" else 1
            band(panel, np.arange(len(rows[0])) + first, rows, method, **style(method))
        what = "tasks so far" if part == "pooled" else f"{part} tasks"
        panel.set(title=_title(stream), xlabel="Step", ylabel=f"Accuracy on {what} (%)")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(figure)


def _title(stream: str) -> str:
    name, _, steps = stream.rpartition(" ")
    return f"{name}, {steps} steps" if steps.isdigit() else stream


def dots(compared: Mapping[str, Mapping[str, Runs]], names: Sequence[str]) -> Figure:
    """A panel for each stream and metric, a row for each method, and a dot for each seed."""
    panels = [(stream, name) for stream in compared for name in names]
    figure, axes = grid(len(panels))
    for panel, (stream, name) in zip(axes, panels, strict=True):
        for method, records in compared[stream].items():
            panel.plot(
                [record.metrics[name] for record in records], [method] * len(records), **style(method, joined=False)
            )
        panel.set(title=_title(stream), xlabel=f"{name.title()} accuracy (%)")
        panel.invert_yaxis()
    return figure


def accuracy_against_cost(methods: Mapping[str, Runs]) -> Figure:
    """A cost under 0.01 is drawn at 0.01."""
    costs = {
        "train s": "Training, without the trunk (s)",
        "predict s": "Scoring the test set (s)",
        "MB stored": "Stored (MB)",
    }
    figure, axes = grid(3, sharey=True)
    for method, records in methods.items():
        last, spent = np.mean([record.metrics["last"] for record in records]), tables.costs(records)
        for panel, cost in zip(axes, costs, strict=True):
            panel.plot(max(spent[cost], 0.01), last, label=method, **style(method, joined=False))
    for panel, label in zip(axes, costs.values(), strict=True):
        _log_axis(panel, label)
    axes[0].set_ylabel("Last accuracy (%)")
    return _legend(figure)


def sweeps(factors: Mapping[str, Mapping[str, Runs]]) -> Figure:
    """Last accuracy against each factor's values, on one scale."""
    figure, axes = grid(len(factors), sharey=True)
    for panel, (factor, runs) in zip(axes, factors.items(), strict=True):
        rows = np.array([[record.metrics["last"] for record in records] for records in runs.values()]).T
        values = [", ".join(part.split("=")[-1] for part in name.split(", ")) for name in runs]
        band(panel, values, rows, factor, **style("moe-released"))
        panel.set_xlabel(factor)
    axes[0].set_ylabel("Last accuracy (%)")
    return figure


def effects(gains: Mapping[str, Any], label: str) -> Figure:
    """Effects with their intervals."""
    figure, (axes,) = grid(1, size=(6, 0.35 * len(gains) + 0.6))
    for name, (value, low, high) in gains.items():
        axes.plot([low, high], [name, name], color=BLUE)
        axes.plot(value, name, "o", color=BLUE)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=label, ylim=(len(gains) - 0.5, -0.5))
    return figure


def heatmap(axes: Axes, confusion: np.ndarray, title: str, annotate: bool = True) -> Any:
    count = len(confusion)
    image = axes.imshow(confusion, vmin=0, vmax=100, cmap="mako_r", extent=(0.5, count + 0.5, count + 0.5, 0.5))
    for (row, column), value in np.ndenumerate(confusion if annotate and count <= 11 else np.empty((0, 0))):
        axes.text(
            column + 1,
            row + 1,
            f"{value:.0f}",
            ha="center",
            va="center",
            fontsize=6.5,
            color="white" if value > 45 else "0.2",
        )
    ticks = range(1, count + 1, max(1, count // 10))
    axes.set(title=title, xlabel="Chosen task", ylabel="True task", xticks=ticks, yticks=ticks)
    axes.grid(False)
    return image


def task_heatmaps(record: Record, choices: Mapping[str, np.ndarray]) -> Figure:
    figure, axes = grid(len(choices), size=(3.5, 3.2))
    for panel, (name, chosen) in zip(axes, choices.items(), strict=True):
        confusion = np.mean([diagnostics.task_confusion(record, row) for row in chosen], axis=0)
        image = heatmap(panel, confusion, f"{name}: {100 * np.mean(chosen == record.stream.test_tasks):.1f}% right")
    figure.colorbar(image, ax=axes, shrink=0.6, label="Share of the true task's images (%)")
    return figure


def task_id_curves(streams: Mapping[str, Mapping[str, Runs]]) -> Figure:
    """How often the predicted class is from the right task, after each step."""
    figure, axes = grid(len(streams))
    for panel, (stream, variants) in zip(axes, streams.items(), strict=True):
        for (name, records), colour in zip(variants.items(), ["black", GREEN, BLUE], strict=False):
            right = [r.by_task(diagnostics.class_tasks(r)[r.predicted] == r.stream.test_tasks) for r in records]
            rows = [metrics.curves(matrix, records[0].sizes)["pooled"] for matrix in right]
            band(panel, np.arange(len(rows[0])) + 1, rows, name, color=colour, marker="o", markersize=3)
        panel.set(title=_title(stream), xlabel="Step", ylabel="Task-ID accuracy (%)")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(figure)


def reliability(runs: Mapping[str, Runs]) -> Figure:
    """Accuracy against stated confidence, all seeds pooled. Bins with under 1% of the images are left out."""
    figure, (axes,) = grid(1, size=(6, 3.8))
    axes.plot([0, 100], [0, 100], color="0.6", linewidth=0.8)
    for name, records in runs.items():
        pooled = np.concatenate([r.confidence for r in records]), np.concatenate([r.correct[-1] for r in records])
        confidence, accuracy, share = 100 * metrics.reliability(*pooled).T
        look = style(name) if name in METHODS else {"marker": "o", "markersize": 3}
        axes.plot(
            confidence[share >= 1],
            accuracy[share >= 1],
            label=f"{name} (ECE {metrics.calibration_error(*pooled):.1f}%)",
            **look,
        )
    axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)")
    axes.legend()
    return figure


def variances(table: pd.DataFrame) -> Figure:
    """The distribution of predictive variance under each condition, for unflagged and flagged images."""
    figure, axes = grid(2, size=(4.2, 3.1), sharex=True, sharey=True)
    edges = np.geomspace(table.variance.quantile(0.001), table.variance.quantile(0.999), 40)
    for panel, flagged in zip(axes, (False, True), strict=True):
        groups = table[table.flagged == flagged].groupby("condition", sort=False).variance
        for (name, values), colour, line in zip(groups, ["black", BLUE, ORANGE], ["-", "-", ":"], strict=False):
            shares = 100 * np.histogram(values, edges)[0] / len(values)
            panel.stairs(shares, edges, label=name, color=colour, linestyle=line, linewidth=1.6)
        panel.set_title("Flagged images" if flagged else "Unflagged images")
        _log_axis(panel, "Variance of the top class's log-odds")
    axes[0].set_ylabel("Share of images (%)")
    return _legend(figure)

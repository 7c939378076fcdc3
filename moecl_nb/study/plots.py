"""The theme, and the figures that several notebooks draw. A method has the same colour and marker everywhere."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from moecl_nb.runs import metrics
from moecl_nb.runs.record import Record
from moecl_nb.settings import METHODS
from moecl_nb.study import text

Runs = Sequence[Record]
sns.set_theme(
    "paper", "whitegrid", "colorblind", rc={"grid.color": "0.92", "axes.edgecolor": "0.6", "legend.frameon": False}
)
BLUE, ORANGE, GREEN, RED, *_ = sns.color_palette("colorblind")
NAMED_RIVALS, GREYED = 4, {"color": "0.75", "linewidth": 0.8, "zorder": 1}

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
        pick = zlib.crc32(method.encode())
        return style("moe") | {"color": _OWN[pick % len(_OWN)], "marker": "DXP*"[pick % 4], "markersize": 5}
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


def literal(words: str) -> str:
    """A user's words, such as a class name, in which matplotlib must not take a dollar sign for mathematics."""
    return words.replace("$", r"\$")


def title(stream: str) -> str:
    return literal(text.spelt_out(stream))


def legend(figure: Figure) -> Figure:
    """One legend for all of the panels."""
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=int(figure.get_figwidth() / 1.35))
    return figure


def band(axes: Axes, x: Any, rows: Any, label: str, **look: Any) -> None:
    """The mean over seeds, inside a band from the lowest seed to the highest."""
    look = {"markevery": max(1, len(x) // 10), "markeredgecolor": "auto", "err_kws": {"linewidth": 0}} | look
    x, y = np.tile(x, len(rows)), np.ravel(rows)
    sns.lineplot(x=x, y=y, errorbar=("pi", 100), sort=False, label=label, legend=False, ax=axes, **look)


def _worth_naming(compared: Mapping[str, Mapping[str, Runs]]) -> set[str]:
    """All but the weaker rivals, by their accuracy on the first stream that has them."""
    last = {
        method: runs[0].correct[-1].mean() for own in reversed(list(compared.values())) for method, runs in own.items()
    }
    rivals = sorted((method for method in last if method in _RIVALS), key=last.__getitem__)
    return set(last) - set(rivals[:-NAMED_RIVALS])


def curves(compared: Mapping[str, Mapping[str, Runs]], parts: Sequence[str] = ("pooled",)) -> Figure:
    """Accuracy after each step: "pooled" over all images so far, or over "seen" or "unseen" tasks."""
    panels, named = [(stream, part) for stream in compared for part in parts], _worth_naming(compared)
    figure, axes = grid(len(panels), 3 if len(parts) == 1 else len(parts), (3.8, 3.1))
    for panel, (stream, part) in zip(axes, panels, strict=True):
        for method, records in compared[stream].items():
            rows = [metrics.curves(record.matrix, record.sizes)[part] for record in records]
            first = 0 if records[0].stream.kind == "subpopulation" else 1
            label, look = (method, style(method)) if method in named else ("other rivals", GREYED)
            band(panel, np.arange(len(rows[0])) + first, rows, label, **look)
        what = "tasks so far" if part == "pooled" else f"{part} tasks"
        panel.set(title=title(stream), xlabel="Step", ylabel=f"Accuracy on {what} (%)")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return legend(figure)


def dots(compared: Mapping[str, Mapping[str, Runs]], names: Sequence[str]) -> Figure:
    """A panel for each stream and metric, a row for each method, and a dot for each seed."""
    panels = [(stream, name) for stream in compared for name in names]
    figure, axes = grid(len(panels))
    for panel, (stream, name) in zip(axes, panels, strict=True):
        for method, records in compared[stream].items():
            panel.plot(
                [record.metrics[name] for record in records], [method] * len(records), **style(method, joined=False)
            )
        panel.set(title=title(stream), xlabel=f"{name.title()} accuracy (%)")
        panel.invert_yaxis()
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

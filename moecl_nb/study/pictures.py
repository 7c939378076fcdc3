"""Figures that show images, and the diagram of the method."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps
from scipy.special import softmax

from moecl_nb.data.images import Source, open_image
from moecl_nb.runs.record import Record
from moecl_nb.study import diagnostics
from moecl_nb.study.plots import BLUE, GREEN, ORANGE, RED

Captioned = tuple[Source, str, bool | None]  # an image, its caption, and whether the answer on it is right


def thumbnail(image: Source, size: int = 96) -> np.ndarray:
    return np.asarray(ImageOps.fit(open_image(image, size), (size, size)))


def sheet(rows: Mapping[str, Sequence[Captioned]]) -> Figure:
    """A titled row of captioned images for each entry."""
    columns = max(4, *map(len, rows.values()))
    figure = Figure(figsize=(1.45 * columns, 2.0 * len(rows)), layout="constrained")
    for strip, (title, row) in zip(figure.subfigures(len(rows), squeeze=False).ravel(), rows.items(), strict=True):
        strip.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=9)
        panels = strip.subplots(1, columns)
        for panel in panels:
            panel.set_axis_off()
        for panel, (image, caption, right) in zip(panels, row, strict=False):
            panel.imshow(thumbnail(image))
            lines = [textwrap.shorten(line, 30, placeholder="…") for line in caption.splitlines()]
            mark, colour = {None: ("", "0.2"), True: ("✓ ", BLUE), False: ("✗ ", RED)}[right]
            panel.set_title(mark + "\n".join(lines), fontsize=7, color=colour, family="DejaVu Sans")
    return figure


def answers(record: Record, images: Sequence[int]) -> list[Captioned]:
    """Each test image with its true class and the two best answers, and the experts that gave them."""
    names, experts = [label.name for label in record.stream.classes], diagnostics.class_tasks(record) + 1
    test, row = record.stream.test, list[Captioned]()
    for i, p in zip(images, softmax(record.scores()[list(images)], axis=1), strict=True):
        best = np.argsort(-p)[:2]
        lines = [f"true: {names[test.targets[i]]}", *(f"E{experts[c]} {names[c]} {p[c]:.2f}" for c in best)]
        row.append((test.images[i], "\n".join(lines), bool(best[0] == test.targets[i])))
    return row


def flagged(record: Record, task: int, count: int = 8) -> list[Captioned]:
    """The flagged training images that some earlier expert was surest of."""
    step, source = record.steps[task], record.stream.tasks[task]
    row: list[Captioned] = []
    for i in np.argsort(-(step["earlier_confidence"] * step["flags"]).max(axis=0, initial=0))[:count]:
        if len(who := np.flatnonzero(step["flags"][:, i]) + 1):
            row.append(
                (
                    source.images[i],
                    f"{source.classes[source.targets[i]].name}\nflagged by {', '.join(map(str, who))}",
                    None,
                )
            )
    return row


def diagram() -> Figure:
    """Figure 2: how a task is learned, and how an image is classified."""
    figure = Figure(figsize=(11, 3.9))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 11), ylim=(0, 3.9))
    axes.set_axis_off()
    grey = (0.4, 0.4, 0.4)
    lanes = {
        "Learning task t": [
            ("Images and prompts\nof task t", grey),
            ("Frozen trunk,\nrun once and cached", grey),
            ("Experts 1 … t−1 flag what\nthey are surest of (Eq. 3)", BLUE),
            ("Expert t trains, with\nτ < 1 on those (Eq. 4)", ORANGE),
            ("A Gaussian is fitted to\nits embeddings (Eq. 7)", GREEN),
        ],
        "Predicting, with the task unknown": [
            ("One image, and the\nprompts of all classes", grey),
            ("Frozen trunk,\nshared by all experts", grey),
            ("Each expert keeps its own\ncolumns of a full softmax", BLUE),
            ("Near Gaussians weigh more:\nsoftmax of 1/(ζ MD) (Eq. 8)", GREEN),
            ("The largest weighted\nscore wins", grey),
        ],
    }
    for y, (title, boxes) in zip((2.75, 1.1), lanes.items(), strict=True):
        axes.text(0.1, y + 0.68, title, fontweight="bold", fontsize=11)
        for i, (text, colour) in enumerate(boxes):
            x = 0.1 + 2.2 * i
            axes.bar(x, 0.9, 1.95, y - 0.45, align="edge", color=(*colour, 0.13), edgecolor=colour, linewidth=1.3)
            axes.text(x + 0.975, y, text, ha="center", va="center", fontsize=9)
            if i:
                axes.annotate(
                    "",
                    (x, y),
                    (x - 0.25, y),
                    arrowprops={"arrowstyle": "-|>", "color": "0.2", "shrinkA": 0, "shrinkB": 0},
                )
    axes.text(
        0.1,
        0.25,
        "An expert is a small adapter in the top blocks of both towers. Only the orange box changes any weight.",
        fontsize=9,
        color="0.3",
    )
    return figure

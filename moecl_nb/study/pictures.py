"""Sheets of captioned images. Captions hold class names, so they are never read as mathematics."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps

from moecl_nb.data.images import Source, open_image
from moecl_nb.runs.record import Record
from moecl_nb.study.plots import BLUE, RED

Captioned = tuple[Source, str, bool | None]  # an image, its caption, and whether the answer on it is right


def thumbnail(image: Source, size: int = 96) -> np.ndarray:
    return np.asarray(ImageOps.fit(open_image(image, size), (size, size)))


def sheet(rows: Mapping[str, Sequence[Captioned]]) -> Figure:
    """A titled row of captioned images for each entry."""
    columns = max(4, *map(len, rows.values()))
    figure = Figure(figsize=(1.45 * columns, 2.0 * len(rows)), layout="constrained")
    for strip, (title, row) in zip(figure.subfigures(len(rows), squeeze=False).ravel(), rows.items(), strict=True):
        strip.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=9, parse_math=False)
        panels = strip.subplots(1, columns)
        for panel in panels:
            panel.set_axis_off()
        for panel, (image, caption, right) in zip(panels, row, strict=False):
            panel.imshow(thumbnail(image))
            lines = [textwrap.shorten(line, 30, placeholder="…") for line in caption.splitlines()]
            mark, colour = {None: ("", "0.2"), True: ("✓ ", BLUE), False: ("✗ ", RED)}[right]
            panel.set_title(mark + "\n".join(lines), fontsize=7, color=colour, family="DejaVu Sans", parse_math=False)
    return figure


def flagged(record: Record, task: int, count: int = 8) -> list[Captioned]:
    """The flagged training images that some earlier expert was surest of."""
    step, source = record.steps[task], record.stream.tasks[task]
    row: list[Captioned] = []
    for i in np.argsort(-(step["earlier_confidence"] * step["flags"]).max(axis=0, initial=0))[:count]:
        if len(who := np.flatnonzero(step["flags"][:, i]) + 1):
            name = source.classes[source.targets[i]].name
            row.append((source.images[i], f"{name}\nflagged by {', '.join(map(str, who))}", None))
    return row

"""scikit-learn's bundled digits, so that the demo downloads no dataset."""

from collections.abc import Callable
from functools import cache

import numpy as np

from moecl_nb.data.catalogue import Dataset
from moecl_nb.data.sources import Rows

TEMPLATE = "a photo of the number {}."
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def _painted(ink: tuple[int, int, int], paper: tuple[int, int, int]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda digit: np.rint(digit[..., None] * ink + (1 - digit[..., None]) * paper).astype(np.uint8)


STYLES = {
    "chalk": _painted((255, 255, 255), (0, 0, 0)),
    "ink": _painted((20, 30, 140), (250, 245, 225)),
    "neon": _painted((255, 240, 0), (110, 0, 130)),
    **{name: _painted((255, 255, 255), colour) for name, colour in COLOURS.items()},
}


@cache
def load(style: str = "chalk") -> Dataset:
    """Every third digit is a test image. A margin helps CLIP to see the 8 x 8 pixels as a digit."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    parts: tuple[Rows, Rows] = [], []
    for i, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        parts[i % 3 == 2].append((STYLES[style](np.pad(pixels / 16, 3)), str(digit)))
    return Dataset(*parts, "scikit-learn's digits")

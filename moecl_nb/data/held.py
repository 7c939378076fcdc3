"""Images as people hold them in Python."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from moecl_nb.data.images import Source
from moecl_nb.errors import InputError, MissingError


def as_sources(images: Iterable[Any]) -> list[Source]:
    """Check what a caller gave: paths, PIL images or arrays."""
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        raise InputError("Give a list of images, even for one image: [image].")
    sources = [Path(image) if isinstance(image, str | os.PathLike) else image for image in images]
    for source in sources:
        if not isinstance(source, Source):
            raise InputError(f"An image must be a path, a PIL image or an array, not {type(source).__name__}.")
        if isinstance(source, Path) and not source.is_file():
            raise MissingError(f"There is no image file at {source}.")
    return sources


def own_labels(images: Any) -> list[Any]:
    """The labels that a dataset holds: class names if it has them, and otherwise integers."""
    raise InputError("Give the images' labels too.")

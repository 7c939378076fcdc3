"""ZSCL's reference data: images and captions from outside the benchmark."""

from pathlib import Path

import numpy as np

from moecl_nb.data import catalogue
from moecl_nb.data.folders import find_images
from moecl_nb.data.images import Source
from moecl_nb.data.names import protocol
from moecl_nb.data.tasks import Label, Stream, Task
from moecl_nb.errors import MissingError
from moecl_nb.files import read_text
from moecl_nb.settings import FULL_DATA, Settings

PHOTO_CAPTIONS = ["a pagoda", "a wooded hill", "a lake", "a pale sky", "an orange flower", "petals", "dark leaves"]


def reference_name(benchmark: str, kind: str, settings: Settings, data: str | Path | None) -> str:
    if settings.reference != "auto":
        return settings.reference
    if settings.profile in FULL_DATA and (captions := catalogue.supplied("conceptual-captions", data)):
        return str(captions)
    if benchmark.startswith(("digits", "cifar100-sample")):  # the demo downloads nothing more
        return "sample-photos"
    return "tiny-imagenet" if kind == "cross-domain" or benchmark == "caltech101" else "caltech101"


def reference_shots(settings: Settings) -> tuple[int | None, int]:
    return settings.shots and 16, 1


def load_reference(stream: Stream, settings: Settings, data: str | Path | None) -> Task:
    """A dataset with its prompts as captions, or a folder in which each image has its caption beside it as .txt."""
    name = reference_name(stream.name, stream.kind, settings, data)
    images: list[Source]
    if name == "sample-photos":
        from sklearn.datasets import load_sample_images

        corners = [(top, left) for top in (0, 100, 200) for left in (0, 140, 280, 416)]
        images = [photo[y : y + 224, x : x + 224] for photo in load_sample_images().images for y, x in corners]
        captions = [f"a photo of {subject}." for subject in PHOTO_CAPTIONS]
    elif name in catalogue.CATALOGUE:
        dataset = catalogue.load(name, data, *reference_shots(settings))
        names = protocol(name).get("prompt_names", {})
        images = [image for image, _ in dataset.train]
        captions = [Label.named(names.get(key, key)).prompt for key in dataset.classes]
    else:
        files = find_images(Path(name)) if Path(name).is_dir() else []
        if not files or not all(file.with_suffix(".txt").is_file() for file in files):
            raise MissingError(
                f"The reference {name} must be a dataset, or a folder of images with a .txt beside each."
            )
        images = list(files)
        captions = [" ".join(read_text(file.with_suffix(".txt")).split()[:30]) for file in files]
    return Task(images, np.zeros(len(images), int), [Label(text, text) for text in captions], Path(name).name)

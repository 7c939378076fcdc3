"""Images as people hold them in Python. No library is imported only to recognise its types."""

import os
import threading
from collections import UserList
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from moecl_nb.data.folders import are_splits
from moecl_nb.data.images import CHANNELS, Lazy, Source
from moecl_nb.data.parquet import embedded
from moecl_nb.data.spreadsheets import columns_for
from moecl_nb.errors import InputError, MissingError

PROBES = 8  # items of a dataset that are read at once, to check it
_one_reader = threading.RLock()  # a dataset may share a file handle among its items
_LOSSLESS = {"NoneType", "Compose", "ToTensor", "PILToTensor", "ToImage"}


def as_sources(images: Iterable[Any]) -> list[Source]:
    """What a caller gave, with nothing decoded or copied."""
    given: Any = images.data if isinstance(images, UserList) else images
    kinds = _kinds(given)
    _refuse_others(given, kinds)
    if (gathered := _from_parts(given, kinds, as_sources)) is not None:
        return gathered
    if "datasets.Column" in kinds and "datasets.Dataset" in _kinds(given.source):
        return _from_hub(given.source, given.column_name)
    if "datasets.Dataset" in kinds:
        return _from_hub(given)
    if "pandas.DataFrame" in kinds:
        given = given[_column(given.columns, "path")]
    elif kinds & {"numpy.ndarray", "torch.Tensor"}:
        given = _batch(given)
    elif "torchvision.DatasetFolder" in kinds and _is_plain_folder(given):
        given = [path for path, _ in given.samples]
    elif _is_dataset(given):
        return _lazily(given)
    return [_source(image) for image in given]


def own_labels(images: Any) -> list[Any]:
    """The labels that a dataset holds: class names if it has them, and otherwise integers."""
    kinds = _kinds(images)
    _refuse_others(images, kinds)
    if (gathered := _from_parts(images, kinds, own_labels)) is not None:
        return gathered
    if "pandas.DataFrame" in kinds and columns_for("label", images.columns):
        return images[_column(images.columns, "label")].tolist()
    if not (_is_dataset(images) or isinstance(images, list | tuple)):
        raise InputError("Give the images' labels too.")
    stored, names, is_final = _hub_labels(images) if "datasets.Dataset" in kinds else _torch_labels(images)
    labels = stored if is_final else [_label(images[i]) for i in range(len(images))]
    if any(label is None or label == -1 for label in labels):
        raise InputError("Some of the dataset's rows have no label. Use a labelled split, or filter them out.")
    if are_splits(names):
        raise InputError(f"The dataset's classes, {', '.join(names[:4])}, are splits. Make it from the train folder.")
    numbered = all(isinstance(label, int) and 0 <= label < len(names) for label in labels)
    named = numbered and len(set(names)) == len(names) and stored in ([], labels)  # a transform may renumber them
    return [names[label] for label in labels] if named else labels


def _from_parts(dataset: Any, kinds: set[str], read: Callable[[Any], list[Any]]) -> list[Any] | None:
    """What `read` gives for a Subset or a ConcatDataset, from the datasets within. None for anything else."""
    if "torch.Subset" in kinds and _indexed_by(dataset) == "torch":
        whole = read(dataset.dataset)
        return [whole[i] for i in dataset.indices]
    if "torch.ConcatDataset" in kinds and _indexed_by(dataset) == "torch":
        return [item for part in dataset.datasets for item in read(part)]
    return None


def _kinds(thing: Any) -> set[str]:
    """Its class and that class's bases, each as library.Name."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(thing).__mro__}


def _is_dataset(given: Any) -> bool:
    in_memory = isinstance(given, list | tuple | UserList) or hasattr(given, "dtype") or hasattr(given, "iloc")
    return hasattr(given, "__getitem__") and hasattr(given, "__len__") and not in_memory


def _refuse_others(given: Any, kinds: set[str]) -> None:
    if isinstance(given, str | os.PathLike | bytes | Image.Image) or not (
        isinstance(given, Iterable) or _is_dataset(given)
    ):
        raise InputError("Give a list of images, even for one image: [image].")
    if "torch.DataLoader" in kinds:
        raise InputError("Give the loader's dataset, loader.dataset. The model makes its own batches.")
    if kinds & {"torch.IterableDataset", "datasets.IterableDataset"}:
        raise InputError("A streaming dataset cannot be read in any order. Load it whole, or give a list of its items.")
    if isinstance(given, Mapping):
        raise InputError(f"Give one of {', '.join(map(repr, list(given)[:5]))}, not the whole {type(given).__name__}.")


def _column(names: Iterable[Any], role: str) -> Any:
    names = list(names)
    found = columns_for(role, names)
    if role == "path":
        found = [name for name in ("image", "img", "pixel_values") if name in names][:1] or found or names
    if len(found) != 1:
        raise InputError(f"It is unclear which of {names} holds the {role.replace('path', 'image')}s. Give that one.")
    return found[0]


def _batch(batch: Any) -> Any:
    shape, is_tensor = tuple(batch.shape), not isinstance(batch, np.ndarray)
    if not is_tensor and batch.dtype.kind in "OU":
        return batch.ravel() if shape[1:] == (1,) else batch
    may_be_one = len(shape) == 3 and (shape[2] in CHANNELS or shape[0] == 3 or (is_tensor and shape[0] == 4))
    if may_be_one or len(shape) not in (3, 4):
        raise InputError(
            f"An array of shape {shape} may be one image. Give [image] for one. For a batch give "
            "(images, height, width, channels) or (images, channels, height, width), with 1 channel for grey."
        )
    return batch


def _source(item: Any) -> Source:
    """From an image, an (image, label) pair, or a row of a Hugging Face dataset."""
    if isinstance(item, str | os.PathLike):
        if not (path := Path(item)).is_file():
            raise MissingError(f"There is no image file at {path}.")
        return path
    if isinstance(item, Source):
        return item
    if "torch.Tensor" in _kinds(item):
        pixels = (item.float() if str(item.dtype) == "torch.bfloat16" else item).numpy(force=True)
        return np.moveaxis(pixels, 0, 2) if pixels.ndim == 3 and len(pixels) in CHANNELS else pixels
    if isinstance(item, Mapping):
        return _source(item.get("bytes") or item[_column(item, "path")])
    if _is_pair(item) or (isinstance(item, tuple) and len(item) == 1):
        return _source(item[0])
    raise InputError(f"An image must be a path, a PIL image, an array or a tensor, not {item!r:.60}.")


def _is_pair(item: Any) -> bool:
    """An image and its label, and not a group of images."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    return isinstance(item[1], str | int | float | Mapping | None) or getattr(item[1], "ndim", 2) < 2


def _label(item: Any) -> Any:
    if not (isinstance(item, Mapping) or _is_pair(item)):
        raise InputError("Give the images' labels too.")
    return _plain(item[_column(item, "label")] if isinstance(item, Mapping) else item[1])


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _steps(transform: Any) -> set[str]:
    return {type(transform).__name__}.union(*map(_steps, getattr(transform, "transforms", ())))


def _indexed_by(dataset: Any) -> str:
    """The library whose code makes the items. A user's subclass may make them differently."""
    return getattr(type(dataset).__getitem__, "__module__", "").partition(".")[0]


def _is_plain_folder(dataset: Any) -> bool:
    """Whether an ImageFolder's files can stand for it. They are then decoded as any others are, upright."""
    usual = getattr(dataset.loader, "__module__", "").startswith("torchvision.")
    return usual and _indexed_by(dataset) == "torchvision" and _steps(dataset.transform) <= _LOSSLESS


def _fetch(dataset: Any, index: int) -> Source:
    with _one_reader:
        return _source(dataset[index])


def _lazily(dataset: Any) -> list[Source]:
    if "Normalize" in _steps(getattr(dataset, "transform", None)):
        raise InputError(
            "The dataset's images are already normalised. Give it without Normalize: "
            "the model normalises them as its own weights need."
        )
    fetch = partial(_fetch, dataset)
    items = [Lazy(fetch, index) for index in range(len(dataset))]
    for item in items[:PROBES] * 2:  # a second reading shows a random transform
        item.open()
    return list(items)


def _from_hub(dataset: Any, column: str | None = None) -> list[Source]:
    if dataset.format["type"] == "custom":  # its transform makes the images
        return _lazily(dataset[column] if column else dataset)
    pictures = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
    column = column or _column(pictures or dataset.column_names, "path")
    if column not in pictures:  # paths, or nested lists of pixels
        return _lazily(dataset.with_format("numpy")[column])
    contents, paths = embedded(dataset.with_format("arrow")[:][column])
    return [_source(content or path) for content, path in zip(contents, paths, strict=True)]


def _hub_labels(dataset: Any) -> tuple[list[Any], list[str], bool]:
    """The stored labels, their names, and whether the items are sure to have those labels."""
    classes = [name for name, feature in dataset.features.items() if hasattr(feature, "names")]
    usual = [name for name in ("label", "fine_label") if name in dataset.features]
    column = usual[0] if usual else classes[0] if len(classes) == 1 else _column(dataset.column_names, "label")
    stored = dataset.with_format("arrow")[:][column].to_pylist()
    return stored, getattr(dataset.features[column], "names", []), dataset.format["type"] != "custom"


def _torch_labels(dataset: Any) -> tuple[list[Any], list[str], bool]:
    """The same. torchvision's datasets keep them under various names."""
    names = getattr(dataset, "classes", None)
    names = getattr(dataset, "categories", []) if names is None else names
    names = [name[0] if isinstance(name, tuple) else name for name in names]  # ImageNet's have synonyms
    names = [str(name) for name in names] if all(isinstance(name, str) for name in names) else []
    for place in ("samples", "_samples", "targets", "labels", "_labels", "y"):
        held: Any = getattr(dataset, place, None)
        if isinstance(held, list) or hasattr(held, "tolist"):
            stored = [_plain(row[1] if _is_pair(row) else row) for row in held]
            as_stored = _indexed_by(dataset) == "torchvision" and not getattr(dataset, "target_transform", None)
            probes = range(0, len(stored), len(stored) // PROBES + 1) if place != "samples" else ()
            sure = as_stored and len(stored) == len(dataset) and all(_label(dataset[i]) == stored[i] for i in probes)
            return stored, names, sure
    return [], [] if getattr(dataset, "target_transform", None) else names, False

"""Labelled images in Parquet files, as the Hugging Face hub stores them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from moecl_nb.data.images import Source
from moecl_nb.data.names import Classes
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, digest, read_text, replacing

DESCRIPTION = "dataset_infos.json"  # where a repository from before 2023 keeps its label names
WORDNET_ID = re.compile(r"(?<![a-z])n\d{8}(?!\d)")


class Shard(NamedTuple):
    file: Path
    images: list[Source]
    paths: list[str | None]  # each image's original file name
    labels: list[Any]  # numbers or names
    names: list[str]  # of the numbers, if the file holds them


def read_shard(file: Path) -> Shard:
    import pyarrow as pa

    try:
        table = _unpacked(file)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {file} as Parquet ({error}). Fetch it again.") from error
    image = next((c.name for c in table.schema if {"bytes", "path"} <= set(getattr(c.type, "names", []))), None)
    label = next((name for name in ("fine_label", "label") if name in table.column_names), None)
    if image is None or label is None:
        raise InputError(f"{file} needs an image column and a label column; it has {table.column_names}.")
    labels, (images, paths) = table[label].to_pylist(), embedded(table[image])
    if not all(isinstance(label, str) or (isinstance(label, int) and label >= 0) for label in labels):
        raise InputError(f"{file} has rows without a label. Use a labelled split.")
    if any(image is None for image in images):
        raise InputError(f"{file} points to images instead of holding them. Write it with the images embedded.")
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(label, {}).get("names", [])
    return Shard(file, images, paths, labels, names)


def embedded(column: Any) -> tuple[list[Any], list[str | None]]:
    """The bytes, which are not copied, and the paths of an Arrow column of images. Either may be None."""
    cells = (cell for chunk in column.chunks for cell in chunk.field("bytes"))
    paths = [path for chunk in column.chunks for path in chunk.field("path").to_pylist()]
    return [memoryview(cell.as_buffer()) if cell.is_valid else None for cell in cells], paths


def _unpacked(file: Path) -> Any:
    """The table, mapped from an uncompressed copy in the cache, so that a dataset may be larger than memory."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    status = file.stat()
    copy = cache_folder("tables") / f"{digest(repr([str(file.resolve()), status.st_size, status.st_mtime_ns]))}.arrow"
    with suppress(OSError, pa.ArrowException):  # absent or damaged
        return pa.ipc.open_file(pa.memory_map(str(copy))).read_all()
    with ParquetFile(file) as packed, replacing(copy) as sink, pa.ipc.new_file(sink, packed.schema_arrow) as writer:
        for batch in packed.iter_batches(256):
            writer.write(batch)
    return pa.ipc.open_file(pa.memory_map(str(copy))).read_all()


def named_rows(shards: Sequence[Shard], folder: Path, classes: Classes) -> list[tuple[Source, str]]:
    """(image, class name) for the shards of one split. `folder` may hold a file that names their labels."""
    rows: list[tuple[Source, str]] = []
    found = {label for shard in shards for label in shard.labels}
    for shard in shards:
        labels = shard.labels
        if any(isinstance(label, int) for label in labels):
            names = classes.by_position(stated_names(shard.names, folder))
            if not names and found == set(range(len(classes.names))):
                names = _assumed_names(shard, classes)
            if max(labels) >= len(names):
                raise InputError(
                    f"Label {max(labels)} of {shard.file} has no name. List the class names in "
                    f"{folder / 'classes.txt'}, one on each line in label order."
                )
            labels = [names[label] for label in labels]
        rows += zip(shard.images, labels, strict=True)
    return rows


def stated_names(stored: list[str], folder: Path) -> list[str]:
    """The source's names in label order. WordNet ids come first, since ImageNet's names differ from copy to copy."""
    listing = folder / "classes.txt"
    text = read_text(listing) if listing.is_file() else ""
    ids = WORDNET_ID.findall(text.lower())
    if ids and stored and len(ids) != len(stored):
        raise InputError(f"{listing} has {len(ids)} WordNet ids for {len(stored)} classes. Give one on each line.")
    return ids or stored or [line.strip() for line in text.splitlines() if line.strip()] or _described_names(folder)


def _described_names(folder: Path) -> list[str]:
    if not (file := folder / DESCRIPTION).is_file():
        return []
    try:
        (description,) = json.loads(file.read_bytes()).values()
        return description["features"]["label"]["names"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} does not name the labels. Fetch it again, or remove it.") from error


def _assumed_names(shard: Shard, classes: Classes) -> list[str]:
    """Bare numbers are taken in our order, unless the WordNet id in an image's file name says otherwise."""
    for path, label in zip(shard.paths, shard.labels, strict=True):
        if (match := WORDNET_ID.search(path or "")) and classes.meanings(match[0]) - {classes.names[label]}:
            raise InputError(
                f"The labels of {shard.file} are in another order: {path} has label {label}, which should mean "
                f"{classes.names[label]}. List its WordNet ids in a classes.txt, one on each line in label order."
            )
    return classes.names

"""Readers for each place that a dataset can be: a data folder, the hub, torchvision or an archive."""

import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from moecl_nb.data.images import Source, class_folders
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, write_whole

Rows = list[tuple[Source, str]]  # (image, class name)
SPLIT_NAMES = {"train": ["train", "training"], "test": ["test", "testing", "valid", "validation", "val"]}


class Found(NamedTuple):
    splits: list[Rows]  # training and test rows, or one list for a dataset without a split
    origin: str
    whole: bool = True  # False when a download stopped as soon as it had enough


def from_folder(folder: Path) -> Found:
    """train and test as Parquet files or as class folders; failing that, class folders without a split."""
    splits = [rows for names in SPLIT_NAMES.values() if (rows := _folder_split(folder, names))]
    if len(splits) == 1 and any((folder / name).is_dir() for names in SPLIT_NAMES.values() for name in names):
        raise InputError(f"{folder} has only one of train/ and test/. Add the other.")
    return Found(splits or [class_folders(folder)], "data folder")


def _folder_split(folder: Path, names: list[str]) -> Rows | None:
    for name in names:
        if files := sorted([*folder.glob(f"{name}.parquet"), *folder.glob(f"{name}-*.parquet")]):
            return [row for file in files for row in read_parquet(file)]
        if (folder / name).is_dir():
            return class_folders(folder / name)
    return None


def read_parquet(file: Path) -> Rows:
    """The images stay in a memory-mapped file, so a dataset may be larger than memory."""
    import datasets

    datasets.disable_progress_bars()
    try:
        table = datasets.Dataset.from_parquet(str(file), cache_dir=str(cache_folder("tables")))
    except Exception as error:
        raise InputError(f"Cannot read {file} as Parquet ({error}). Fetch it again.") from error
    image = next((name for name, kind in table.features.items() if isinstance(kind, datasets.Image)), None)
    label = next((name for name in ("fine_label", "label") if name in table.features), None)
    if image is None or label is None:
        raise InputError(f"{file} needs an image column and a label column; it has {table.column_names}.")
    labels = table.data.column(label).to_pylist()
    if isinstance(table.features[label], datasets.ClassLabel):
        if min(labels, default=0) < 0:
            raise InputError(f"{file} has rows without a label. Use a labelled split.")
        names = _label_names(table.features[label].names, file.with_name("classes.txt"))
        labels = [names[i] for i in labels]
    if not all(isinstance(name, str) for name in labels):
        raise InputError(f"The labels of {file} have no names. Store them as text or as a ClassLabel.")
    cells = [cell for chunk in table.data.column(image).chunks for cell in chunk.field("bytes")]
    if not all(cell.is_valid for cell in cells):
        raise InputError(f"{file} points to images instead of holding them. Write it with the images embedded.")
    return [(memoryview(cell.as_buffer()), name) for cell, name in zip(cells, labels, strict=True)]


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def _label_names(names: list[str], listing: Path) -> list[str]:
    """ImageNet's classes go by WordNet id, since their names differ from copy to copy."""
    if listing.is_file():
        ids = re.findall(r"\bn\d{8}\b", read_text(listing).lower())
        if ids and len(ids) != len(names):
            raise InputError(f"{listing} has {len(ids)} WordNet ids for {len(names)} classes. Give one on each line.")
        names = ids or names
    if len(names) == 1000 and names[0].startswith("tench"):
        from timm.data import ImageNetInfo

        return list(ImageNetInfo().label_names())
    return names


def from_hub(repository: str, splits: list[str], classes: int, shots: Iterable[int | None]) -> Found:
    """Download shard by shard, and stop once every class has its `shots`."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision, sizes = _hub_listing(repository)
    shards = [sorted(name for name in sizes if re.search(rf"(^|/){split}[-/.]", name)) for split in splits]
    where: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
    absent = [name for names in shards for name in names if not try_to_load_from_cache(repository, name, **where)]
    size, found, whole = sum(sizes[name] for name in absent) / 1e9, [], True
    for names, enough in zip(shards, shots, strict=False):
        rows: Rows = []
        for name in names:
            counts = Counter(label for _, label in rows)
            if len(splits) > 1 and enough and len(counts) == classes and min(counts.values()) >= enough:
                whole = False
                break
            if name in absent and size:
                _announce(repository, f"up to {size:.1f}")
                size = 0
            rows += read_parquet(Path(hf_hub_download(repository, name, **where)))
        found.append(rows)
    return Found(found, f"{repository} at revision {revision[:10]}", whole)


def _hub_listing(repository: str) -> tuple[str, dict[str, int]]:
    """The revision and the Parquet files' sizes. Asked once, so later runs are offline and see the same data."""
    from huggingface_hub import dataset_info

    file = cache_folder("downloads") / f"{repository.replace('/', '--')}.json"
    if not file.exists():
        for branch in ("main", "refs/convert/parquet"):
            info = dataset_info(repository, revision=branch, files_metadata=True)
            if sizes := {s.rfilename: s.size for s in info.siblings or [] if s.rfilename.endswith(".parquet")}:
                break
        write_whole(file, json.dumps([info.sha, sizes]).encode())
    revision, sizes = json.loads(file.read_bytes())
    return revision, sizes


def from_torchvision(class_name: str, gigabytes: float, names: list[str] | None) -> Found:
    """Rows in torchvision's order, on which the published 80/20 splits depend."""
    import torchvision

    root, kind = cache_folder("downloads") / class_name, getattr(torchvision.datasets, class_name)
    if not root.exists():
        _announce(class_name, f"about {gigabytes}")
    with FileLock(root.with_suffix(".lock")):
        if class_name == "Caltech101":  # the only one that takes no loader
            data = kind(root, download=True)
            base = Path(data.root, "101_ObjectCategories")
            pairs = zip(data.y, data.index, strict=True)
            parts = [[(base / data.categories[y] / f"image_{i:04d}.jpg", y) for y, i in pairs]]
        else:
            options: list[dict[str, str]] = [{}] if class_name == "EuroSAT" else [{"split": s} for s in SPLIT_NAMES]
            sets = [kind(root, download=True, loader=Path, **option) for option in options]
            parts = [[part[i] for i in range(len(part))] for part in sets]
            names = names or sets[0].classes
    assert names is not None
    return Found([[(path, names[y]) for path, y in part] for part in parts], f"torchvision's {class_name}")


def from_archive(name: str, url: str, gigabytes: float) -> Found:
    from torchvision.datasets.utils import download_and_extract_archive

    folder = cache_folder("downloads") / name
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _announce(name, f"about {gigabytes}")
            staging = folder.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            download_and_extract_archive(url, staging, remove_finished=True)
            next(path for path in staging.iterdir() if path.is_dir()).rename(folder)
            shutil.rmtree(staging)
    return from_folder(folder)._replace(origin=url)


def _announce(name: str, gigabytes: str) -> None:
    print(f"Downloading {name}: {gigabytes} GB. Ctrl-C stops it; --data names a local copy.", file=sys.stderr)

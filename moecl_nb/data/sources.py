"""What reading a dataset gives, and reading one from a folder."""

import sys
from pathlib import Path
from typing import NamedTuple

from moecl_nb.data import folders, parquet
from moecl_nb.data.folders import Elsewhere, Rows
from moecl_nb.data.names import Classes

SHARD_NAMES = {"train": ["train", "training"], "test": ["test", "testing"], "valid": ["valid", "validation", "val"]}


class Found(NamedTuple):
    splits: list[Rows]  # training and test rows, or one list for a dataset without a split
    origin: str
    whole: bool = True  # False when a download stopped as soon as it had enough
    parts: tuple[str, ...] = ()  # what each split was read from


def from_folder(folder: Path, classes: Classes, test: str | None = "test") -> Found:
    """train and test as Parquet files or as class folders; failing that, class folders without a split.

    `test` names the split to prefer for testing. With None, only the training rows are read.
    """
    shards = {split: files for split in SHARD_NAMES if (files := _shards(folder, split))}
    if not (places := shards if "train" in shards and len(shards) > 1 else folders.split_folders(folder) | shards):
        return Found([folders.class_folders(folder)], "data folder")
    tests = [split for split in (folders.split_named(test or "")[0], "test", "valid") if split in places]
    splits, parts = [], []
    for split in [split for split in ("train", *tests[:1]) if split in places][: 2 if test else 1]:
        if split in shards:
            splits.append(parquet.named_rows([parquet.read_shard(file) for file in shards[split]], folder, classes))
            parts.append(f"the Parquet files for {split}")
        else:
            splits.append(folders.class_folders(place := folders.the_one(places[split])))
            parts.append(f"{place.relative_to(folder).as_posix()}/")
            if test and not tests:
                raise Elsewhere(f"{folder} has no test/ with class folders. For a seeded 80/20 split", place)
    return Found(splits, "data folder", parts=tuple(parts))


def _shards(folder: Path, split: str) -> list[Path]:
    for name in SHARD_NAMES[split]:
        files = [*folder.glob(f"{name}.parquet"), *folder.glob(f"{name}-*.parquet")]
        if files := sorted(files or folder.glob(f"*/{name}-*.parquet")):  # a hub repository keeps them one level down
            return files
    return []


def announce(name: str, gigabytes: float) -> None:
    print(f"Downloading {name}: up to {gigabytes:.2f} GB. Ctrl-C stops it; --data names a local copy.", file=sys.stderr)

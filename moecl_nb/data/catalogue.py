"""Datasets by name: find one, check it against what is published, split it and subsample it."""

import json
import os
import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from moecl_nb.data import sources
from moecl_nb.data.sources import Found, Rows
from moecl_nb.errors import InputError, MissingError, MoeclError
from moecl_nb.files import cache_folder, write_whole

PROTOCOLS = Path(__file__).with_name("protocols")
CATALOGUE: dict[str, dict[str, Any]] = tomllib.loads((PROTOCOLS / "datasets.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Dataset:
    train: Rows
    test: Rows
    origin: str
    complete: bool = False  # every published image is here

    @property
    def classes(self) -> list[str]:
        return sorted({name for _, name in self.train})

    def first(self, shots: int | None, test_shots: int | None) -> "Dataset":
        """The first images of each class, so that a larger subset contains a smaller one."""
        train, test = first_of_each(self.train, shots), first_of_each(self.test, test_shots)
        complete = self.complete and (len(train), len(test)) == (len(self.train), len(self.test))
        return Dataset(train, test, self.origin, complete)

    def held_out(self) -> "Dataset":
        """Every fourth training image of each class replaces the test set."""
        parts: tuple[Rows, Rows] = [], []
        for row, rank in zip(self.train, _ranks(self.train), strict=True):
            parts[rank % 4 == 3].append(row)
        return Dataset(*parts, f"{self.origin}, validation split")


def first_of_each(rows: Rows, count: int | None) -> Rows:
    return rows if count is None else [row for row, rank in zip(rows, _ranks(rows), strict=True) if rank < count]


def _ranks(rows: Rows) -> list[int]:
    seen: Counter[str] = Counter()
    ranks = []
    for _, name in rows:
        ranks.append(seen[name])
        seen[name] += 1
    return ranks


@cache
def protocol(name: str) -> dict[str, Any]:
    file = PROTOCOLS / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def data_folder(data: str | Path | None) -> Path | None:
    data = data or os.environ.get("MOECL_DATA")
    if data and not Path(data).expanduser().is_dir():
        raise MissingError(f"The data folder {data} does not exist. Correct --data or MOECL_DATA.")
    return Path(data).expanduser().resolve() if data else None


def supplied(name: str, data: str | Path | None) -> Path | None:
    """The dataset's place in the data folder, if it is there."""
    return root / name if (root := data_folder(data)) and (root / name).is_dir() else None


def is_at_hand(name: str, data: str | Path | None, shots: int | None, test_shots: int | None) -> bool:
    """Whether `load` would download nothing."""
    return bool(supplied(name, data)) or _receipt(name, shots, test_shots).exists()


def source(name: str) -> str:
    entry = CATALOGUE[name]
    return entry.get("archive") or entry.get("hub") or f"torchvision's {entry['torchvision']}"


def _receipt(name: str, shots: int | None, test_shots: int | None) -> Path:
    return cache_folder("downloads") / f"{name}-{shots}-{test_shots}.received"


def load_folder(folder: Path) -> Dataset:
    return _split(sources.from_folder(folder))


def load(name: str, data: str | Path | None, shots: int | None = None, test_shots: int | None = None) -> Dataset:
    """From the data folder if it is there, else from its public source. Never anything in its place."""
    if folder := supplied(name, data):
        found = sources.from_folder(folder)
    else:
        found = _download(name, shots, test_shots)
        write_whole(_receipt(name, shots, test_shots), b"")
    if aliases := protocol(name).get("aliases"):
        found = found._replace(splits=[[(image, aliases.get(c, c)) for image, c in rows] for rows in found.splits])
    complete = _check(name, found)
    return replace(_split(found), complete=complete).first(shots, test_shots)


@lru_cache(maxsize=16)
def _download(name: str, shots: int | None, test_shots: int | None) -> Found:
    entry = CATALOGUE[name]
    try:
        if "hub" in entry:
            splits = ["train", entry.get("test", "test")][: len(entry["rows"])]
            return sources.from_hub(entry["hub"], splits, entry["classes"], (shots, test_shots))
        if "archive" in entry:
            return sources.from_archive(name, entry["archive"], entry["gigabytes"])
        return sources.from_torchvision(entry["torchvision"], entry["gigabytes"], protocol(name).get("label_names"))
    except MoeclError:
        raise
    except Exception as error:
        raise MissingError(
            f"The dataset {name} is not in the data folder and did not download from {source(name)} "
            f"({type(error).__name__}). Put train/CLASS/ and test/CLASS/, or train.parquet and test.parquet, "
            f"in DIR/{name}/ and pass --data DIR."
        ) from error


def _check(name: str, found: Found) -> bool:
    """Refuse wrong classes or counts, and tell whether the dataset is whole. A data folder may hold a sample."""
    entry, classes = CATALOGUE[name], {c for rows in found.splits for _, c in rows}
    published = set(protocol(name).get("order", []))
    if published and classes != published:
        odd = sorted(classes ^ published)
        raise InputError(f"{name} ({found.origin}) differs from the published class names in {odd[:5]}. Rename them.")
    rows, expected = sum(map(len, found.splits)), sum(entry["rows"])
    complete = (len(classes), rows) == (entry["classes"], expected)
    may_be_short = found.origin == "data folder" or not found.whole
    if expected and not complete and (not may_be_short or len(classes) > entry["classes"]):
        raise InputError(
            f"{name} ({found.origin}) has {len(classes)} classes and {rows} images, not the published "
            f"{entry['classes']} and {expected}. Put a correct copy in DIR/{name}/ and pass --data DIR."
        )
    return complete


def _split(found: Found) -> Dataset:
    if len(found.splits) == 2:
        train, test = found.splits
        if unlearnable := sorted({c for _, c in test} - {c for _, c in train}):
            raise InputError(f"The test classes {unlearnable[:5]} have no training images. Add some, or remove them.")
        return Dataset(train, test, found.origin)
    import torch

    (rows,) = found.splits  # X-TAIL's rule: torch's random_split with seed 42
    shuffled = [rows[i] for i in torch.randperm(len(rows), generator=torch.Generator().manual_seed(42)).tolist()]
    cut = int(0.8 * len(rows))
    return _split(Found([shuffled[:cut], shuffled[cut:]], f"{found.origin}, seeded 80/20 split"))

"""Datasets by name: find one, check it against what is published, split it and subsample it."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from moecl_nb.data import downloads, own
from moecl_nb.data.downloads import CATALOGUE, Download, Entry
from moecl_nb.data.names import Classes, protocol
from moecl_nb.data.sources import Found, Rows, from_folder
from moecl_nb.errors import InputError, MissingError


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


def data_folder(data: str | Path | None) -> Path | None:
    data = data or os.environ.get("MOECL_DATA")
    if data and not Path(data).expanduser().is_dir():
        raise MissingError(f"The data folder {data} does not exist. Correct --data or MOECL_DATA.")
    return Path(data).expanduser().resolve() if data else None


def supplied(name: str, data: str | Path | None) -> Path | None:
    """The dataset's place in the data folder, if it is there."""
    return root / name if (root := data_folder(data)) and (root / name).is_dir() else None


def pending(name: str, data: str | Path | None, shots: int | None, test_shots: int | None) -> list[Download]:
    """What `load` would download: one thing or nothing."""
    origin = downloads.origin(name, shots, test_shots)
    gigabytes = 0 if supplied(name, data) else origin.gigabytes_left()
    return [Download(name, str(origin), gigabytes)] if gigabytes else []


def source(name: str) -> str:
    return str(downloads.origin(name))


def load_own(path: Path) -> Dataset:
    return _split(own.read(path, test=True))


def load(name: str, data: str | Path | None, shots: int | None = None, test_shots: int | None = None) -> Dataset:
    """From the data folder if it is there, else from its public source. Never anything in its place."""
    entry, classes = CATALOGUE[name], Classes.of(name)
    if folder := supplied(name, data):
        found = from_folder(folder, classes, entry.get("test", "test"))
    else:
        entry = downloads.entry_for(name, shots, test_shots)
        found = downloads.fetch(name, downloads.origin(name, shots, test_shots))
    ours = classes.by_spelling({c for rows in found.splits for _, c in rows})
    found = found._replace(splits=[[(image, ours[c]) for image, c in rows] for rows in found.splits])
    if not folder or "order" in protocol(name):  # any other folder may hold a sample, under names of its own
        _check_names(name, found, classes)
    complete = _check_counts(name, entry, found)
    dataset = (
        _split_each_class(found, entry["each"][0]) if "each" in entry else replace(_split(found), complete=complete)
    )
    return dataset.first(shots, test_shots)


def _check_names(name: str, found: Found, classes: Classes) -> None:
    present = {c for rows in found.splits for _, c in rows}
    if classes.names and present != set(classes.names):
        unknown = sorted(c for c in present if not classes.meanings(c))
        absent = sorted(set(classes.names).difference(*map(classes.meanings, present)))
        raise InputError(
            f"{name} ({found.origin}) differs from the published classes: it lacks {absent[:5]}, and has the unknown "
            f"{unknown[:5]}. Put a copy with the published class names in DIR/{name}/ and pass --data DIR."
        )


def _check_counts(name: str, entry: Entry, found: Found) -> bool:
    """Refuse wrong counts, and tell whether the dataset is whole. A data folder may hold a sample."""
    classes = {c for rows in found.splits for _, c in rows}
    rows, expected = sum(map(len, found.splits)), sum(entry["rows"])
    complete = (len(classes), rows) == (entry["classes"], expected)
    may_be_short = found.origin == "data folder" or not found.whole
    if expected and not complete and (not may_be_short or len(classes) > entry["classes"]):
        raise InputError(
            f"{name} ({found.origin}) has {len(classes)} classes and {rows} images, not the published "
            f"{entry['classes']} and {expected}. Put a correct copy in DIR/{name}/ and pass --data DIR."
        )
    return complete


def _split_each_class(found: Found, train: int) -> Dataset:
    """The first `train` images of each class are for training, whatever the shots, and the rest for testing."""
    (rows,) = found.splits
    test = [row for row, rank in zip(rows, _ranks(rows), strict=True) if rank >= train]
    return Dataset(first_of_each(rows, train), test, f"{found.origin}, one split divided within each class")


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

"""Finding images in folders, and telling classes from splits."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from moecl_nb.data.images import Source, faults
from moecl_nb.errors import InputError

Rows = list[tuple[Source, str]]  # (image, class name)
SPLITS = {"train": "train(ing)?", "test": "test(ing)?", "valid": "val(id|idate|idation)?|eval(uation)?|dev"}
VIDEOS = {".mov", ".mp4", ".m4v", ".avi", ".mkv", ".webm", ".3gp", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".mp"}
_LITTER_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "icon\r"}
_SIDECARS = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".ipynb", ".py"}


class Elsewhere(InputError):
    """Another path is probably the one that was meant."""

    def __init__(self, cause: str, path: Path) -> None:
        super().__init__(cause, path)

    def __str__(self) -> str:
        return "{}, give {}".format(*self.args)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, less hidden files and system litter."""
    kept = (e for e in os.scandir(folder) if not e.name.startswith(".") and e.name.lower() not in _LITTER_NAMES)
    return sorted(kept, key=lambda entry: os.path.normcase(entry.name))


def _subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def find_files(folder: Path) -> list[Path]:
    """At any depth, less the text that sits beside images."""
    files = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += find_files(folder / entry.name)
        elif (file := folder / entry.name).suffix.lower() not in _SIDECARS:
            files.append(file)
    return files


def is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEOS


def find_images(folder: Path) -> list[Path]:
    """Every file that could be an image. One that is not fails by name when decoded."""
    return [file for file in find_files(folder) if not is_video(file)]


def split_named(name: str) -> tuple[str, str]:
    """The split that a name speaks of, if any, and its other words: `seg_Train` gives ("train", "seg")."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_a-zA-Z]+", name)]
    for split, pattern in SPLITS.items():
        for word in words:
            if re.fullmatch(f"({pattern})(set|data|images|imgs)?", word):
                return split, " ".join(other for other in words if other != word)
    return "", name


def are_splits(names: Iterable[str]) -> bool:
    """Whether two differ only in their split, as `train2017` and `val2017` do, and `train` and `test tube` do not."""
    named = {(split, rest) for split, rest in map(split_named, names) if split}
    return len({rest for _, rest in named}) < len(named)


def split_folders(folder: Path) -> dict[str, list[Path]]:
    """The folders of each split, of those that hold class folders. Empty if `folder` itself holds the classes."""
    subfolders = _subfolders(folder)
    named = {path: split for path in subfolders if (split := split_named(path.name)[0])}
    nested = {path: len(_subfolders(path)) for path in named}
    alone = len(named) == len(subfolders)
    if not are_splits(path.name for path in named) and not (alone and nested and min(nested.values()) > 1):
        if doubtful := [path for path in named if nested[path] > 1]:
            raise Elsewhere(
                f"{doubtful[0]} may be a split or a class. If it is a class, move its images out of their subfolders. "
                "If it is a split",
                doubtful[0],
            )
        if not (len(subfolders) == 1 and split_named(subfolders[0].name) == ("train", "")):
            return {}
    splits: dict[str, list[Path]] = {}
    for path in filter(nested.__getitem__, named):
        doubled = _subfolders(path) == [path / path.name]  # as archives unpack
        splits.setdefault(named[path], []).append(path / path.name if doubled else path)
    if "train" not in splits:
        cause = f"{folder} holds the splits {', '.join(path.name for path in named)}"
        raise _unlabelled(f"{cause}, and no train/ with a subfolder for each class", [folder, *named])
    return splits


def the_one(folders: list[Path]) -> Path:
    """Of a split's folders, the one that is named for it and nothing more."""
    if len(chosen := [path for path in folders if not split_named(path.name)[1]] or folders) > 1:
        raise InputError(f"{' and '.join(map(str, chosen))} are the same split. Merge them, or move all but one away.")
    return chosen[0]


def _unlabelled(cause: str, folders: list[Path]) -> InputError:
    cause += ". Put each image in a subfolder named after its class"
    if listings := [file for folder in folders for file in sorted(folder.glob("[!.]*.[cC][sS][vV]"))]:
        listing = min(listings, key=lambda file: not re.search("train|label|meta", file.name.lower()))
        return Elsewhere(f"{cause}. Or, if {listing.name} lists paths and labels", listing)
    return InputError(f"{cause}, or give a CSV with the columns path and label.")


def class_folders(folder: Path) -> Rows:
    """The rows of a folder with one subfolder per class."""
    classes = _subfolders(folder)
    loose = [folder / entry.name for entry in _entries(folder) if not entry.is_dir()]
    if stray := next((file for file in loose if not is_video(file) and _is_image(file)), None):
        raise _unlabelled(f"{stray} belongs to no class", [folder])
    if not classes:
        raise _unlabelled(f"{folder} holds no class folders", [folder])
    rows: Rows = []
    for entry in classes:
        inner = _subfolders(entry)
        if inner and len(classes) == 1:
            while len(inner) == 1 and (deeper := _subfolders(inner[0])):
                entry, inner = inner[0], deeper
            cause = f"{folder} has an extra level, {entry.relative_to(folder)}/, which would become the only class"
            raise Elsewhere(f"{cause}. For the folders in it", entry)
        if are_splits(path.name for path in inner):
            raise Elsewhere(
                f"{entry} holds splits, which would be mixed into one class. Lay the images out as train/CLASS/ and "
                "test/CLASS/. Or, if it is a dataset of its own",
                entry,
            )
        if not (images := find_images(entry)):
            raise InputError(f"The class folder {entry} has no images. Add some, or remove it.")
        name = unicodedata.normalize("NFC", entry.name)  # macOS and Linux spell accents differently
        rows += [(image, name) for image in images]
    return rows


def _is_image(file: Path) -> bool:
    """An archive that lies beside its unpacked folders is too large to read whole."""
    return file.stat().st_size < 1e8 and not faults([file])

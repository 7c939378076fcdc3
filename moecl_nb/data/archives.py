"""Datasets that come as archives. Each is unpacked aside, and takes its place in the cache only once it is whole."""

import shutil
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moecl_nb.data.names import Classes
from moecl_nb.data.sources import Found, Rows, announce, from_folder
from moecl_nb.files import cache_folder


@dataclass(frozen=True)
class Unpacked(ABC):
    name: str
    address: str  # a URL, or a class of torchvision.datasets
    images: int  # in a whole copy; 0 if that is not published
    gigabytes: float

    @property
    def folder(self) -> Path:
        return cache_folder("downloads") / "unpacked" / self.name

    def gigabytes_left(self) -> float:
        return 0 if self.folder.exists() else self.gigabytes

    def read(self, classes: Classes) -> Found:
        with nullcontext() if self.folder.exists() else FileLock(self.folder.with_suffix(".lock")):  # may be read-only
            if not self.folder.exists():
                announce(self.name, self.gigabytes)
                staging = self.folder.with_suffix(".partial")
                shutil.rmtree(staging, ignore_errors=True)
                self._download(staging)
                images = sum(map(len, self._splits(staging, classes)))
                if self.images not in (0, images):  # a tar file that was cut short can unpack without an error
                    raise OSError(f"it holds {images} images, not the published {self.images}")
                staging.rename(self.folder)
        return Found(self._splits(self.folder, classes), str(self))

    @abstractmethod
    def _download(self, folder: Path) -> None: ...

    @abstractmethod
    def _splits(self, folder: Path, classes: Classes) -> list[Rows]: ...


class Archive(Unpacked):
    """It holds one folder, laid out as a data folder is."""

    def __str__(self) -> str:
        return self.address

    def _download(self, folder: Path) -> None:
        from torchvision.datasets.utils import download_and_extract_archive

        download_and_extract_archive(self.address, folder, remove_finished=True)

    def _splits(self, folder: Path, classes: Classes) -> list[Rows]:
        return from_folder(next(path for path in folder.iterdir() if path.is_dir()), classes).splits


class Torchvision(Unpacked):
    """Rows are in torchvision's order, on which the published 80/20 splits depend."""

    def __str__(self) -> str:
        return f"torchvision's {self.address}"

    def _download(self, folder: Path) -> None:
        import torchvision

        getattr(torchvision.datasets, self.address)(folder, download=True)

    def _splits(self, folder: Path, classes: Classes) -> list[Rows]:
        import torchvision

        kind = getattr(torchvision.datasets, self.address)
        if self.address == "Caltech101":  # the only one that takes no loader
            data = kind(folder)
            base, names = Path(data.root, "101_ObjectCategories"), [data.categories[y] for y in data.y]
            return [[(base / name / f"image_{i:04d}.jpg", name) for name, i in zip(names, data.index, strict=True)]]
        options: list[dict[str, str]] = [{}] if self.address == "EuroSAT" else [{"split": "train"}, {"split": "test"}]
        parts = [kind(folder, loader=Path, **option) for option in options]
        return [[(path, part.classes[y]) for path, y in part] for part in parts]

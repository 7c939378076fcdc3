"""We delete or overwrite only what a manifest of ours lists, or what an interrupted save of ours left.

A folder's manifest gives the digest of each file, and is written before the file is, so it also covers a save that was
killed. A file that has since been edited, or that is reached through a link, is the user's.
The cache has too many files to list. Its manifest is `CACHE_LAYOUT`: the paths that its keys can make.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from filelock import FileLock

from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, digest, write_whole

_KEY = "[0-9a-f]{32}"
_PARTIAL = rf"\.{_KEY}\.partial"  # what a killed `write_whole` leaves
_CHECKPOINT = r"model\.json|\.lock|\.moecl-.+|[a-z]+(-\d+)?-[0-9a-f]{12}/\w+\.(json|safetensors)"
_DATASETS = "unpacked/[^/]+|FGVCAircraft|Caltech101|DTD|EuroSAT|Flowers102|imagenet-r|imagenet-a|colorized-mnist"
CACHE_LAYOUT = [
    rf"trunk/{_KEY}/[0-9a-f]{{2}}/[0-9a-f]{{30}}",
    rf"runs/{_KEY}(\.lock|\.parquet|/record(-\d+)?\.json|/step-\d+\.npz)",
    rf"runs/{_KEY}/(model/({_CHECKPOINT})|journal/(task|test|vote)-.+/\d+(-[\w-]+)?)",
    rf"tables/{_KEY}\.arrow",
    r"tables/parquet/default-[0-9a-f]{16}/.+(\.arrow|/dataset_info\.json|\.lock)",  # 0.2.0's
    r"tables/[^/]+[0-9a-f]{16}[^/]*\.lock",
    r"downloads/([^/]+-(\d+|None)-(\d+|None)\.received|[^/]+--[^/]+\.json)",
    rf"downloads/({_DATASETS})(\.lock|(\.partial)?/.+)",  # an archive may hold any name
    rf".+/{_PARTIAL}",
]
_CACHED = re.compile("|".join(CACHE_LAYOUT))


class Listed(NamedTuple):
    path: str  # the file's name or, where the user has that, a numbered one beside it
    digests: list[str]  # of what is there now, and of what is about to replace it


@dataclass(frozen=True)
class OwnedFolder:
    """A model, a report or `lab`'s folder, which any number of processes may write to. Names are relative to it."""

    root: Path
    kind: str
    recognise: Callable[[Path], Mapping[str, str] | None]  # without a manifest: our files' digests; None if not ours
    subfolders: tuple[str, ...] = ()  # that will be written to

    @property
    def manifest(self) -> Path:
        return self.root / f".moecl-{self.kind}-files.json"

    def listed(self) -> dict[str, Listed]:
        return self._read_manifest() or {}

    def _read_manifest(self) -> dict[str, Listed] | None:
        try:
            return {name: Listed(**entry) for name, entry in json.loads(self.manifest.read_bytes()).items()}
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return None

    def check(self) -> None:
        """Refuse a folder that is the user's. Nothing is written."""
        in_use = self.root.is_dir() and any(not path.name.startswith(".") for path in self.root.iterdir())
        if self.root.is_file() or (in_use and self._read_manifest() is None and self.recognise(self.root) is None):
            raise InputError(f"{self.root} holds other things and is not a {self.kind}. Choose a new or empty folder.")
        for subfolder in self.subfolders:
            self._refuse_a_link(subfolder)

    def _refuse_a_link(self, subfolder: str) -> None:
        if not self._is_inside(subfolder):
            raise InputError(f"{self.root / subfolder} is a link, or outside the {self.kind}. Make it a plain folder.")

    def lock(self) -> FileLock:
        """It may be taken twice."""
        self.check()
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root.resolve() / ".moecl-lock", is_singleton=True)

    @contextmanager
    def open(self, durable: bool = True) -> Iterator[dict[str, Listed]]:
        """Hold the lock, on a folder that has its manifest from now on."""
        with self.lock():
            if (listed := self._read_manifest()) is None:
                listed = {name: Listed(name, [known]) for name, known in (self.recognise(self.root) or {}).items()}
                self._record(listed, durable)
            yield listed

    def claim(self) -> Self:
        """Before long work, so that a file put there meanwhile does not make it look like a folder of the user's."""
        with self.open():
            return self

    def _record(self, listed: Mapping[str, Listed], durable: bool = True) -> None:
        content = json.dumps({name: entry._asdict() for name, entry in listed.items()}, indent=1)
        write_whole(self.manifest, content.encode(), durable=durable)

    def announce(self, digests: Mapping[str, str], durable: bool = True) -> None:
        """List many files at once, ahead of a save. Their names must depend on their contents."""
        with self.open(durable) as listed:
            if (announced := listed | {name: Listed(name, [digests[name]]) for name in digests}) != listed:
                self._record(announced, durable)

    def find(self, name: str) -> str:
        """Where our file of this name was last written."""
        return listed[name].path if name in (listed := self.listed()) else name

    def write(self, name: str, content: bytes) -> None:
        """If the user has a file of this name, it stays, and ours goes beside it as NAME.1.SUFFIX."""
        with self.open() as listed:
            wanted = PurePosixPath(name)
            paths = (str(wanted.with_suffix(f".{n}{wanted.suffix}")) if n else name for n in count())
            last = listed.get(name, Listed(name, []))
            path = next(path for path in paths if self.is_free(path, last.digests))
            if path not in (name, last.path):
                print(f"{self.root / name} is not as we left it, so it stays. The new one is {path}.", file=sys.stderr)
            replaced = [digest(file.read_bytes())] if (file := self.root / path).exists() else []
            self._record(listed | {name: Listed(path, [*replaced, digest(content)])})
            write_whole(file, content, durable=True)

    def is_free(self, path: str, digests: list[str]) -> bool:
        """Whether we may write here: there is nothing, or a file with one of these digests."""
        self._refuse_a_link(str(PurePosixPath(path).parent))
        return not os.path.lexists(self.root / path) or self._is_ours(Listed(path, digests))

    def _is_inside(self, path: str) -> bool:
        """Neither a link, nor `..`, nor an absolute path leads elsewhere."""
        root = self.root.resolve()
        return (root / path).is_relative_to(root) and Path(os.path.realpath(root / path)) == root / path

    def _is_ours(self, entry: Listed) -> bool:
        file = self.root / entry.path
        return self._is_inside(entry.path) and file.is_file() and digest(file.read_bytes()) in entry.digests

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that are still ours, and whatever killed writes left beside listed files."""
        with self.open() as listed:
            folders = {".", *(str(PurePosixPath(entry.path).parent) for entry in listed.values())}
            hidden = (file for folder in filter(self._is_inside, folders) for file in (self.root / folder).glob(".*"))
            unwanted = [listed.pop(name) for name in names if name in listed]
            _delete([file for file in hidden if re.fullmatch(_PARTIAL, file.name)], self.root)
            _delete([self.root / entry.path for entry in unwanted if self._is_ours(entry)], self.root)
            self._record(listed, durable=False)


def cached_files(folder: Path) -> Iterator[Path]:
    """Our files under this folder of the cache. Links are not followed."""
    root = cache_folder("")
    for parent, _, names in os.walk(folder):
        within = Path(parent).relative_to(root).as_posix()
        files = (Path(parent, name) for name in names if _CACHED.fullmatch(f"{within}/{name}"))
        yield from (file for file in files if not file.is_symlink())


def clear_cached(folder: Path) -> None:
    _delete(list(cached_files(folder)), cache_folder(""))


def _delete(files: list[Path], root: Path) -> None:
    """And the folders under `root` that this leaves empty."""
    for file in files:
        with suppress(OSError):  # gone already or, on Windows, open elsewhere
            file.unlink()
    above = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    for folder in sorted((folder for folder in above if root in folder.parents), reverse=True):
        with suppress(OSError):
            folder.rmdir()

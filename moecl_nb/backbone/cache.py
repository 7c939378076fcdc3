"""The trunk cache: one checksummed file per input. Safe to delete, interrupt and share between processes."""

import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, digest, write_whole
from moecl_nb.ownership import cached_files

_written: dict[Path, int] = {}  # bytes written to each cache since this process last pruned it
_filling: ContextVar[list[float]] = ContextVar("filling")


@contextmanager
def stopwatch(laps: list[float]) -> Iterator[None]:
    """Add the seconds spent inside to `laps`, less those that went on filling the cache, which all runs share."""
    start, token = time.perf_counter(), _filling.set([])
    try:
        yield
        laps.append(time.perf_counter() - start - sum(_filling.get()))
    finally:
        _filling.reset(token)


class TrunkCache:
    """An entry is an array of `row`. `cut` names the weights, the preprocessing and where the trunk ends."""

    def __init__(self, cut: str, row: np.dtype) -> None:
        self.root = cache_folder("trunk")
        self.folder = self.root / digest(f"{cut} {row}")
        self.row, self.cap = row, _cap()

    def get(self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """The rows for `keys`; `compute` gets the positions of those that are missing or damaged."""
        rows = {key: row for key in keys if (row := self._read(key)) is not None}
        missing = {key: position for position, key in enumerate(keys) if key not in rows}
        if missing:
            start = time.perf_counter()
            for key, row in zip(missing, compute(list(missing.values())), strict=True):
                rows[key] = row
                self._write(key, row.tobytes())
            _filling.get([]).append(time.perf_counter() - start)
        return [rows[key] for key in keys]

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def _path(self, key: str) -> Path:
        return self.folder.joinpath(key[:2], key[2:])

    def _read(self, key: str) -> np.ndarray | None:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        if len(content) <= 4 or content[:4] != _checksum(memoryview(content)[4:]):
            return None
        return np.frombuffer(content, self.row, offset=4)

    def _write(self, key: str, content: bytes) -> None:
        if _written.get(self.root, self.cap) >= self.cap // 10:
            prune(self.root, self.cap * 9 // 10)
            _written[self.root] = 0
        _written[self.root] += len(content)
        with suppress(OSError):  # a full or read-only disk costs only speed
            write_whole(self._path(key), _checksum(content) + content)


def _cap() -> int:
    """In bytes. A bare number counts gigabytes."""
    text = os.environ.get("MOECL_CACHE_GB", "").strip() or "10"
    if not (size := re.fullmatch(r"(\d+\.?\d*(?:E-?\d)?|\.\d+) *(?:([MGT])I?B?)?", text.upper())):
        raise InputError(f"MOECL_CACHE_GB must be a size, such as 10 or 500MB, not {text!r}.")
    return int(float(size[1]) * {"M": 1e6, "G": 1e9, "T": 1e12}[size[2] or "G"])


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def prune(root: Path, cap: int) -> None:
    """Delete the oldest entries until at most `cap` bytes remain."""
    entries = []
    for path in cached_files(root):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in entries) - cap
    for _, size, path in sorted(entries) if excess > 0 else []:
        with suppress(OSError):
            path.unlink()
        if (excess := excess - size) <= 0:
            break

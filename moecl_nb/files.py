"""Where the cache lives, and writes that a crash cannot leave half done."""

import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from moecl_nb.errors import InputError


def cache_folder(part: str) -> Path:
    """All lies in a folder of our own name, so clearing the cache can never reach a user's files."""
    return Path(os.environ.get("MOECL_CACHE") or user_cache_path()).expanduser() / "moecl-nb-cache" / part


def digest(content: bytes | memoryview | str) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:32]


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8).") from error


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A full or read-only disk is reported with the folder that was being written."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise OSError(error.errno, f"Cannot write to {folder}: {os.strerror(error.errno)}") from error


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one. A `durable` file also outlasts a power cut."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | memoryview, *, durable: bool = False) -> None:
    with replacing(path, durable) as file:
        file.write(content)

"""A model on disk: model.json, and folders of safetensors and JSON that are named after their contents.

A save adds folders, then replaces model.json in one step, so a crash at any moment leaves a whole model.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from moecl_nb.errors import InputError, MissingError
from moecl_nb.files import digest, write_whole

FORMAT = 1
MANIFEST = "model.json"
Parts = dict[str, dict[str, bytes]]  # part name -> file name -> content

_PART_FOLDER = re.compile(r"[a-z]+(-\d+)?-[0-9a-f]{12}")


def lock(folder: Path) -> FileLock:
    """Hold it from load to save, and no other process's task can be lost. It may be taken twice."""
    if folder.is_file() or (folder.is_dir() and not (folder / MANIFEST).exists() and _foreign_files(folder)):
        raise InputError(f"{folder} holds other things and is not a model. Choose a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.resolve() / ".lock", is_singleton=True)


def _foreign_files(folder: Path) -> bool:
    return any(not (path.name.startswith(".") or _PART_FOLDER.fullmatch(path.name)) for path in folder.iterdir())


def write(folder: Path, description: dict[str, Any], parts: Parts, durable: bool = True) -> None:
    with lock(folder):
        if (folder / MANIFEST).exists():
            read_manifest(folder)  # never write over a newer format, or over another program's model.json
        listing = {}
        for name, files in parts.items():
            digests = {file: digest(content) for file, content in files.items()}
            listing[name] = {
                "folder": (subfolder := f"{name}-{digest(repr(digests))[:12]}"),
                "files": digests,
            }
            for file, content in files.items():
                path = folder / subfolder / file
                if not (path.exists() and path.read_bytes() == content):
                    write_whole(path, content, durable=durable)
        manifest = {"format": FORMAT, **description, "parts": listing}
        write_whole(
            folder / MANIFEST,
            json.dumps({**manifest, "digest": _digest(manifest)}, indent=1).encode(),
            durable=durable,
        )
        in_use = {part["folder"] for part in listing.values()}
        for path in folder.iterdir():
            if _PART_FOLDER.fullmatch(path.name) and path.name not in in_use:
                shutil.rmtree(path, ignore_errors=True)


def _digest(manifest: dict[str, Any]) -> str:
    return digest(json.dumps(manifest, sort_keys=True))


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (file := folder / MANIFEST).is_file():
        raise MissingError(f"There is no model in {folder}. `moecl-nb learn {folder} FOLDER` makes one.")
    try:
        manifest = json.loads(file.read_bytes())
        newer = manifest["format"] > FORMAT
        whole = newer or manifest.pop("digest") == _digest(manifest)
    except (ValueError, KeyError, TypeError):
        newer = whole = False
    if newer:
        raise InputError(
            f"{folder} has model format {manifest['format']}; this release reads {FORMAT}. Upgrade moecl-nb."
        )
    if not whole:
        raise InputError(f"{file} is damaged, edited or another program's. Restore it from a backup.")
    return manifest


def read(folder: Path) -> tuple[dict[str, Any], Parts]:
    manifest = read_manifest(folder)
    parts: Parts = {name: {} for name in manifest["parts"]}
    for name, part in manifest["parts"].items():
        for file, expected in part["files"].items():
            path = folder / part["folder"] / file
            try:
                parts[name][file] = path.read_bytes()
            except FileNotFoundError:
                parts[name][file] = b""
            if digest(parts[name][file]) != expected:
                if read_manifest(folder) != manifest:  # another process saved meanwhile
                    return read(folder)
                raise InputError(
                    f"The model {folder} is damaged: {path} is missing or changed. Restore it from a backup."
                )
    return manifest, parts

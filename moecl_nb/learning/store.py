"""A model on disk: model.json, and folders of safetensors and JSON that are named after their contents.

A save adds folders, then replaces model.json in one step, so a crash at any moment leaves a whole model.
While it lasts, a second manifest lists the old files and the new, so that the next save can tidy up after a crash.
"""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from moecl_nb.errors import InputError, MissingError
from moecl_nb.files import digest, write_whole
from moecl_nb.ownership import OwnedFolder

FORMAT = 2
MANIFEST = "model.json"
Parts = dict[str, dict[str, bytes]]  # part name -> file name -> content


def check(folder: Path) -> None:
    """Refuse any folder but an empty one, a model, or what a first save left when it was interrupted."""
    has_weights, saving = any(folder.glob("*/*.safetensors")), _owned(folder).listed()
    if (folder / MANIFEST).exists():
        read_manifest(folder)  # never write over a newer format, or over another program's model.json
    elif has_weights and (MANIFEST in saving or not saving):
        raise InputError(
            f"{folder} is not a model: it holds weights but no {MANIFEST}. "
            "Restore that from a backup, or choose a new or empty folder."
        )
    _owned(folder).check()


def lock(folder: Path) -> FileLock:
    """Hold it from load to save, and no other process's task can be lost. It may be taken twice."""
    check(folder)
    return _owned(folder).lock()


def _owned(folder: Path) -> OwnedFolder:
    return OwnedFolder(folder, "model", _saved_files)


def _saved_files(folder: Path) -> dict[str, str] | None:
    if not (file := folder / MANIFEST).exists():
        return None
    return _part_files(read_manifest(folder)["parts"]) | {MANIFEST: digest(file.read_bytes())}


def _part_files(listing: dict[str, Any]) -> dict[str, str]:
    return {f"{part['folder']}/{file}": part["files"][file] for part in listing.values() for file in part["files"]}


def write(folder: Path, description: dict[str, Any], parts: Parts, durable: bool = True) -> None:
    listing, contents = {}, dict[str, bytes]()
    for name, files in parts.items():
        digests = {file: digest(content) for file, content in files.items()}
        listing[name] = {"folder": (subfolder := f"{name}-{digest(repr(digests))[:12]}"), "files": digests}
        contents |= {f"{subfolder}/{file}": content for file, content in files.items()}
    manifest, owned = {"format": FORMAT, **description, "parts": listing}, _owned(folder)
    with lock(folder):
        owned.announce((_saved_files(folder) or {}) | _part_files(listing), durable)
        for name, content in contents.items():
            if (path := folder / name).is_file() and path.read_bytes() == content:
                continue
            if not owned.is_free(name, digests=[]):
                raise InputError(f"{path} has been changed, and is not overwritten. Move it away, or save elsewhere.")
            write_whole(path, content, durable=durable)
        signed = {**manifest, "digest": _digest(manifest)}
        write_whole(folder / MANIFEST, json.dumps(signed, indent=1).encode(), durable=durable)
        owned.remove(owned.listed().keys() - {*contents, MANIFEST})
        owned.manifest.unlink()  # model.json lists all that is left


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
            f"{folder} has model format {manifest['format']}; this release reads up to {FORMAT}. Upgrade moecl-nb."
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

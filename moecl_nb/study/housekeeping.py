"""The cache's size, and clearing it."""

import shutil
from contextlib import suppress

from moecl_nb.files import cache_folder

PARTS = {
    "trunk": "CLIP's frozen features",
    "runs": "run records",
    "tables": "Parquet files, unpacked",
    "downloads": "datasets from outside the hub",
}


def describe() -> str:
    lines = [str(cache_folder(""))]
    for part, meaning in PARTS.items():
        size = 0
        for path in cache_folder(part).rglob("*"):
            with suppress(FileNotFoundError):  # a running job may remove it
                size += path.stat().st_size if path.is_file() else 0
        lines.append(f"{size / 1e6:10,.1f} MB  {meaning}")
    return "\n".join(lines)


def clear() -> str:
    for part in PARTS:
        shutil.rmtree(cache_folder(part), ignore_errors=True)
    return describe()

"""The cache's size, and clearing it."""

from contextlib import suppress

from moecl_nb.files import cache_folder
from moecl_nb.ownership import clear_cached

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
    clear_cached(root := cache_folder(""))
    if kept := sorted(path for path in root.rglob("*") if path.is_symlink() or path.is_file()):
        return f"{describe()}\nKept what is not known to be the cache's, {len(kept)} in all, such as {kept[0]}"
    return describe()

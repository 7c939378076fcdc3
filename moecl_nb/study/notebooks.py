"""The shipped notebooks, and copies of them that never replace a user's edits."""

import re
import subprocess
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import nbformat

from moecl_nb.errors import unknown
from moecl_nb.files import digest, write_whole

Configured = dict[Path, dict[str, Any]]  # each notebook to run, and its parameters

_PACKAGE = Path(__file__).parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent) / "notebooks"  # a wheel, or a checkout


def find(names: Sequence[str]) -> list[Path]:
    """Each name is a file, or a shipped notebook as "02-cil", "cil" or "2". No names means all."""
    shipped, found = sorted(FOLDER.glob("*.ipynb")), []
    aliases = {a: p for p in shipped for a in (p.stem[3:], p.stem, p.name, p.stem[:2], str(int(p.stem[:2])))}
    for name in names:
        if name not in aliases and not Path(name).is_file():
            raise unknown("notebook", name, [path.stem[3:] for path in shipped])
        found.append(Path(name) if Path(name).is_file() else aliases[name])
    return found or shipped


def read(path: Path) -> Any:
    return nbformat.read(path, as_version=4)


def title(path: Path) -> str:
    return read(path).cells[0].source.splitlines()[0].lstrip("# ")


def items_made(path: Path) -> set[str]:
    """The paper's tables and figures that a notebook's code names."""
    code = "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "code")
    return set(re.findall(r'"((?:Table|Figure) \d+)"', code))


def _sources(notebook: Any) -> str:
    return digest(repr([cell.source for cell in notebook.cells]))


def is_edited(path: Path) -> bool:
    """Whether a file is anything but a notebook as `write` left it."""
    try:
        notebook = read(path)
    except Exception:
        return path.exists()
    return notebook.metadata.get("moecl_sources") != _sources(notebook)


def write(notebook: Any, path: Path) -> Path:
    """Write to `path` or, if the user has edited that, to a numbered file beside it."""
    names = (path.with_suffix(f".{n}.ipynb") if n else path for n in count())
    free = next(name for name in names if not is_edited(name))
    notebook.metadata["moecl_sources"] = _sources(notebook)
    write_whole(free, nbformat.writes(notebook).encode())
    return free


def copy_to(folder: Path) -> None:
    """Add the missing notebooks and refresh outdated ones that are untouched. Outputs of current ones stay."""
    for shipped in find([]):
        notebook, copy = read(shipped), folder / shipped.name
        if not copy.exists() or not (is_edited(copy) or _sources(read(copy)) == _sources(notebook)):
            write(notebook, copy)


def open_lab(folder: Path, options: Sequence[str]) -> int:
    """JupyterLab keeps its token, and listens on loopback only."""
    copy_to(folder)
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--ServerApp.root_dir={folder.resolve()}"]
    return subprocess.call([*command, *options])

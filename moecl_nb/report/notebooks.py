"""The shipped notebooks, and copies of them that never replace a user's edits."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat

from moecl_nb.errors import unknown
from moecl_nb.files import digest
from moecl_nb.ownership import OwnedFolder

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


def _in_code(pattern: str, path: Path) -> set[str]:
    return {
        found for cell in read(path).cells if cell.cell_type == "code" for found in re.findall(pattern, cell.source)
    }


def items_made(path: Path) -> set[str]:
    """The paper's tables and figures that a notebook's code names."""
    return _in_code(r'"((?:Table|Figure|DIA Table) \d+)"', path)


def parts_run(path: Path) -> set[str]:
    """The parts of the suite whose streams a notebook asks for."""
    return _in_code(r'study\.(?:need|streams)\("([\w-]+)"', path)


def _sources(notebook: Any) -> str:
    return digest(repr([cell.source for cell in notebook.cells]))


def stamped(notebook: Any) -> bytes:
    """A copy that carries a digest of its cells, by which it is known whatever is later done to it."""
    notebook.metadata["moecl_sources"] = _sources(notebook)
    return nbformat.writes(notebook).encode()


def _stamp(path: Path) -> str | None:
    try:
        return read(path).metadata["moecl_sources"]
    except Exception:  # missing, or anything but a copy of ours
        return None


def is_unedited(path: Path) -> bool:
    return (stamp := _stamp(path)) is not None and stamp == _sources(read(path))


def _untouched_copies(folder: Path) -> dict[str, str] | None:
    """Those of 0.2.0, which wrote no manifest. A copy that has been run holds results of the user's."""
    copies = [path for shipped in find([]) if _stamp(path := folder / shipped.name)]
    clean = [path for path in copies if is_unedited(path) and not any(cell.get("outputs") for cell in read(path).cells)]
    return {path.name: digest(path.read_bytes()) for path in clean} if copies else None


def copy_to(folder: Path) -> None:
    """Add the notebooks that are missing, and those that have changed since they were copied."""
    owned = OwnedFolder(folder, "workspace", _untouched_copies).claim()
    for shipped in find([]):
        if _stamp(folder / owned.find(shipped.name)) != _sources(notebook := read(shipped)):
            owned.write(shipped.name, stamped(notebook))


@contextmanager
def own_kernel(threads: int | None = None) -> Iterator[None]:
    """Meanwhile Jupyter's `python3` is this Python, whatever other environment has registered that name."""
    from ipykernel.kernelspec import write_kernel_spec

    before, limit = os.environ.get("JUPYTER_PATH"), {"OMP_NUM_THREADS": str(threads)} if threads else {}
    with tempfile.TemporaryDirectory() as folder:
        write_kernel_spec(Path(folder, "kernels", "python3"), {"env": limit})
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, before]))
        try:
            yield
        finally:
            del os.environ["JUPYTER_PATH"]
            os.environ.update({"JUPYTER_PATH": before} if before else {})


def open_lab(folder: Path, options: Sequence[str]) -> int:
    """JupyterLab keeps its token, and listens on loopback only."""
    copy_to(folder)
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--ServerApp.root_dir={folder.resolve()}"]
    with own_kernel():
        return subprocess.call([*command, *options])

"""The folder that a report is written to, and how to know one of 0.2.0's, which have no manifest."""

import json
from contextlib import suppress
from pathlib import Path

from moecl_nb.files import digest
from moecl_nb.ownership import OwnedFolder
from moecl_nb.report import notebooks

# Words that every file of 0.2.0's holds, by the pattern of its name.
MARKS = {
    "index.html": b"Mixing Expertise with Confidence: what holds",
    "gallery.md": b"Mixing Expertise with Confidence: what holds",
    "tables/claims.csv": b"claim,quoted,ours,verdict,",
    "tables/full-scale-runs.csv": b",ECE,seconds,hardware,weights,full data",
    "tables/full-scale-tau.csv": b"Last over tau_lb=1.0",
    "tables/*.csv": b",setup",
    "tables/*.tex": b" profile: ",
    "figures/*": b"Matplotlib",
    "notebooks/*.html": b"Back to the report",
}
MARGIN = 60  # seconds. A file that changed longer than this after its entry has been edited


def report_folder(out: Path, *, among_notebooks: bool = False) -> OwnedFolder:
    """A notebook may write to a folder of notebooks, since papermill saves its copy before the first cell runs."""

    def recognise(folder: Path) -> dict[str, str] | None:
        only_notebooks = all(path.suffix == ".ipynb" for path in folder.glob("[!.]*"))
        return {} if among_notebooks and only_notebooks else _files_of_an_old_report(folder)

    return OwnedFolder(out, "report", recognise, ("entries", "tables", "figures", "notebooks"))


def _files_of_an_old_report(out: Path) -> dict[str, str] | None:
    ours = [path for path in out.glob("notebooks/*.ipynb") if notebooks.is_unedited(path)]
    filed_at: dict[str, float] = {}
    for file in out.glob("entries/*.json"):
        if names := _files_named_by(file):
            ours.append(file)
            filed_at |= dict.fromkeys(names, file.stat().st_mtime)
    if filed_at:
        filed_at |= dict.fromkeys(["index.html", "gallery.md", "tables/claims.csv"], max(filed_at.values()))
    filed_at |= dict.fromkeys(["tables/full-scale-runs.csv", "tables/full-scale-tau.csv"], float("inf"))
    for name, time in filed_at.items():
        if (file := out / name).is_file() and file.stat().st_mtime <= time + MARGIN:
            mark = next(MARKS[pattern] for pattern in MARKS if file.match(pattern))
            ours += [file] * (mark in file.read_bytes())
    if not ours and not any(out.glob("logs/*/run-0.txt")):  # a fan-out that failed leaves only its logs
        return None
    return {file.relative_to(out).as_posix(): digest(file.read_bytes()) for file in ours}


def _files_named_by(file: Path) -> list[str]:
    """None at all, unless this is what a notebook filed."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        entries = json.loads(file.read_bytes())
        if (entries.get("versions") or entries["failure"])["kind"] in ("setup", "failed"):
            suffixes = {"table": ["csv", "tex"], "figure": ["png", "pdf"]}
            return [f"notebooks/{file.stem}.html"] + [
                f"{entry['kind']}s/{entry['name']}.{suffix}"
                for entry in entries.values()
                for suffix in suffixes.get(entry["kind"], [])
            ]
    return []

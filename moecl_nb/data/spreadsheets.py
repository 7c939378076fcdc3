"""A CSV of paths and labels, as programs and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from moecl_nb.data.folders import Rows, split_named
from moecl_nb.errors import InputError, MissingError
from moecl_nb.files import read_text

COLUMNS = {  # what each may be called, without case, spaces or underscores
    "path": r"(image|img|file|photo|picture)?(path|file|filename)s?|image|img|photo|picture|imagename",
    "label": r"(class|label|category)(name)?|labels",
    "split": r"split|subset",
}
_BLANKS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "#ref!", "#value!", "#name?"}


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def columns_for(role: str, names: Iterable[Any]) -> list[Any]:
    """The names that could be this role's column. Its own name outranks the others."""
    plain = [(name, re.sub(r"[\s_-]", "", str(name)).lower()) for name in names]
    exact = [name for name, word in plain if word == role]
    return exact or [name for name, word in plain if re.fullmatch(COLUMNS[role], word)]


def paths(file: Path) -> list[Path]:
    return [_path(file, row["path"]) for row in _rows(file, ["path"]).values()]


def labelled(file: Path) -> dict[str, Rows]:
    """The rows of each split. Without a split column, all are under ""."""
    splits: dict[str, Rows] = {}
    first: dict[Path, tuple[int, str, str]] = {}
    for line, row in _rows(file, ["path", "label"], ["split"]).items():
        path, label, split = _path(file, row["path"]), row["label"], split_named(row.get("split", ""))[0]
        if label.lower() in _BLANKS:
            raise InputError(f"Line {line} of {file} has {label!r} for a label. Name the class, or delete the row.")
        if "split" in row and not split:
            raise InputError(f"Line {line} of {file} has the split {row['split']!r}. Write train, test or valid.")
        earlier, *said = first.setdefault(path, (line, label, split))
        if said != [label, split]:
            raise InputError(f"Lines {earlier} and {line} of {file} differ about {row['path']}. Keep one of them.")
        if earlier == line:
            splits.setdefault(split, []).append((path, label))
    if absent := [f"line {line}: {path}" for path, (line, *_) in first.items() if not path.is_file()]:
        heading = f"{len(absent)} of the files in {file} do not exist. Its paths must start from its own folder."
        raise MissingError("\n- ".join([heading, *(absent[:3] if len(absent) == len(first) else absent)]))
    return splits


def _rows(file: Path, needed: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Each row's cells by role, under its line number."""
    header, lines = _table(file, needed)
    columns = {role: found for role in [*needed, *optional] if (found := columns_for(role, header))}
    for role, found in columns.items():
        if len(found) > 1:
            raise InputError(f"{file} has the columns {' and '.join(found)}. Name the right one, alone, {role}.")
    rows = {}
    for line, cells in lines.items():
        if any(cells[len(header) :]):
            raise InputError(f"Line {line} of {file} has more cells than the header. Put quotes around its text.")
        if any(cells) and cells != header:
            named = dict(zip(header, cells, strict=False))
            rows[line] = {role: named.get(name, "") for role, (name,) in columns.items()}
            if not rows[line]["path"]:
                raise InputError(f"Line {line} of {file} has no path. Fill it in, or delete the row.")
            if odd := re.search(r"[\0-\x1f]", "".join(rows[line].values())):
                raise InputError(f"Line {line} of {file} has {odd[0]!r} in a cell. Remove it, or a stray quote above.")
    if not rows:
        raise InputError(f"{file} has no rows below its header.")
    return rows


def _table(file: Path, needed: Sequence[str]) -> tuple[list[str], dict[int, list[str]]]:
    """The header and the lines below it. The separator is the one that gives a header; a title may lie above it."""
    text = read_text(file)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [_cell(cell) for cell in row]) for row in reader)
        try:
            for _, header in islice(rows, 50):
                if all(columns_for(role, header) for role in needed):
                    return header, dict(rows)
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {reader.line_num} of {file}: {error}. Look for a stray quote."
            ) from None
    top = text.strip().partition("\n")[0][:80]
    raise InputError(f"{file} needs a header row that names the columns {','.join(needed)}. It starts with {top!r}.")


def _cell(text: str) -> str:
    """Without the apostrophe that `predict` puts before what looks like a formula."""
    return re.sub("^'(?=[-=+@])", "", text.strip())


def _path(file: Path, cell: str) -> Path:
    """The list may have been written on another system, with other slashes or another spelling of accents."""
    if (path := file.parent / cell).is_file():
        return path
    others = (file.parent / unicodedata.normalize(form, cell.replace("\\", "/")) for form in ("NFC", "NFD"))
    return next(filter(Path.is_file, others), path)

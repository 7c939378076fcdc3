"""A user's folder or CSV, as `learn`, `run`, `predict` and the notebooks all read it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from moecl_nb.data import folders, spreadsheets
from moecl_nb.data.images import Source
from moecl_nb.data.names import Classes
from moecl_nb.data.sources import Found, from_folder
from moecl_nb.data.tasks import folded
from moecl_nb.errors import InputError, MissingError


def labelled(path: str | Path) -> tuple[list[Source], list[str]]:
    """The training images of a folder or CSV, and their class names. It prints its `remarks`."""
    found = read(path := Path(path).expanduser())
    for remark in remarks(path, found):
        print(remark)
    (rows,) = found.splits
    return [image for image, _ in rows], [name for _, name in rows]


def read(path: Path, test: bool = False) -> Found:
    """The training rows and, if asked for and set apart, the test rows. Names that CLIP reads alike become one."""
    if not path.exists():
        raise MissingError(f"There is no folder or CSV at {path}.")
    if not (path.is_dir() or spreadsheets.is_spreadsheet(path)):
        raise InputError(f"{path} is not a folder or a CSV. Unpack an archive, or save a workbook as CSV UTF-8.")
    found = from_folder(path, Classes(), "test" if test else None) if path.is_dir() else _from_csv(path, test)
    first: dict[str, str] = {}
    names = (name for rows in found.splits for name in sorted({name for _, name in rows}))
    spelling = {name: first.setdefault(folded(name), name) for name in names}
    return found._replace(splits=[[(image, spelling[name]) for image, name in rows] for rows in found.splits])


def _from_csv(file: Path, test: bool) -> Found:
    splits = spreadsheets.labelled(file)
    if "" in splits:
        return Found([splits[""]], "CSV")
    if "train" not in splits:
        raise InputError(f"No row of {file} has the split train. Mark some, or delete the column.")
    used = [split for split in ("train", "test", "valid") if split in splits][: 1 + test]
    return Found([splits[split] for split in used], "CSV", parts=tuple(f"the {split} rows" for split in used))


def unlabelled(paths: Sequence[str | Path]) -> tuple[list[Path], list[Path]]:
    """The images in these files, folders and CSVs, and the videos among them."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not (found := folders.find_files(path) if path.is_dir() else [path] * path.is_file()):
            raise MissingError(f"There is no image at {path}.")
        files += spreadsheets.paths(path) if spreadsheets.is_spreadsheet(path) else found
    if not (images := [file for file in files if not folders.is_video(file)]):
        raise MissingError(f"There are only videos here, such as {files[0]}. Save frames of them as images.")
    return images, list(filter(folders.is_video, files))


def skipped(videos: list[Path]) -> str:
    return f"Skipped {len(videos):,} video{'s, such as' if videos[1:] else ','} {videos[0]}."


def remarks(path: Path, found: Found) -> Iterator[str]:
    """What was decided without being asked."""
    if found.parts:
        yield f"Learning from {' and testing on '.join(found.parts)} of {path}. Nothing else there is used."
    if path.is_dir():
        if videos := list(filter(folders.is_video, folders.find_files(path))):
            yield skipped(videos)
        for image, name in found.splits[0]:
            if isinstance(image, Path) and folded(image.parent.name) != folded(name):
                yield f"Images in deeper folders, such as {image.parent}, count for the class above: {name}."
                break
    if all(name.isdigit() for _, name in found.splits[0]):
        yield "The class names are numbers. CLIP reads the names, so words do better unless the images show numbers."

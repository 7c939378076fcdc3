"""`learn`, `predict` and `show`: a stored model and a user's own images."""

import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moecl_nb.data import own
from moecl_nb.data.folders import Elsewhere, Rows
from moecl_nb.data.images import Unreadable, faults
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError
from moecl_nb.learning import store


@contextmanager
def reading(path: Path, *command: str | Path, test: bool = False) -> Iterator[Rows]:
    """The training rows. If an image then proves unreadable, all are tried, so that every fault is named at once."""
    try:
        found = own.read(path, test)
    except Elsewhere as error:
        cause, meant = error.args
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        raise InputError(f"{cause}, type: {join(['moecl-nb', *map(str, command), str(meant)])}") from None
    for remark in own.remarks(path, found):
        print(remark)
    try:
        yield found.splits[0]
    except Unreadable as error:
        bad = faults(image for rows in found.splits for image, _ in rows).values() or [str(error)]
        raise InputError("\n- ".join(["Replace or remove these files, and run the command again:", *bad])) from None


def learn(folder: Path, images: Path, template: str | None, settings: Mapping[str, Any]) -> str:
    """Learning the same images twice adds one task, so a command that was killed can simply be repeated."""
    if folder.resolve().is_relative_to(images.resolve()):
        raise InputError(f"The model would lie among the classes in {images}. Keep it elsewhere.")
    store.check(folder)
    with reading(images, "learn", folder) as rows:
        sources, labels = zip(*rows, strict=True)
        counts = [f"{count:8,}  {name}" for name, count in sorted(Counter(labels).items())]
        print(f"Found {len(counts):,} classes and {len(rows):,} images:", *counts, sep="\n", flush=True)
        from moecl_nb import ExpertMixture

        fresh = ExpertMixture(**settings)
        with store.lock(folder):
            model = ExpertMixture.load(folder, **settings) if (folder / store.MANIFEST).exists() else fresh
            task = Task.of(sources, labels, template=template or model.settings.template, name=images.resolve().name)
            if task.fingerprint in [learned.fingerprint for learned in model.tasks_]:
                return f"{folder} has already learned these images; nothing changed."
            model.learn(task).save(folder)
    learned = f"learned {len(task.classes)} classes from {len(sources)} images"
    return f"Task {len(model.tasks_)}: {learned}. {folder} now knows {len(model.labels_)} classes."


def predict(folder: Path, paths: Sequence[Path], settings: Mapping[str, Any], top: int = 1) -> tuple[str, list[str]]:
    """The CSV, and the faults of the files that it leaves out."""
    files, videos = own.unlabelled(paths)
    if videos:
        print(own.skipped(videos), file=sys.stderr)
    store.read_manifest(folder)  # a wrong folder fails before torch is imported
    from moecl_nb import ExpertMixture
    from moecl_nb.study import text

    model, bad = ExpertMixture.load(folder, **settings), dict[int, str]()
    try:
        table = model.decide(files, top=top)
    except (Unreadable, FileNotFoundError):
        bad = faults(files)
        files = [file for position, file in enumerate(files) if position not in bad]
        table = model.decide(files, top=top)
    table.insert(0, "path", [os.fsencode(file).decode(errors="backslashreplace") for file in files])
    return text.csv(table), list(bad.values())


def describe(folder: Path) -> str:
    manifest = store.read_manifest(folder)
    names = ["/".join(filter(None, [label["domain"], label["name"]])) for label in manifest["classes"]]
    settings, tasks = manifest["settings"], manifest["tasks"]
    recipe = f"{settings['method']} on {manifest['weights']}, depth {settings['depth']}"
    lines = [f"{recipe}: {len(tasks)} tasks, {len(names)} classes"]
    for number, task in enumerate(tasks, 1):
        lines += [f"Task {number}{task['name'] and ' (' + task['name'] + ')'}, {task['images']} images"]
        lines += [f"  {names[c]}" for c in task["classes"]]
    if candidates := sorted(set(range(len(names))) - {c for task in tasks for c in task["classes"]}):
        lines += ["Candidates, not learned", *(f"  {names[c]}" for c in candidates)]
    return "\n".join(lines)

"""`learn`, `predict` and `show`: a stored model and folders of a user's own images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moecl_nb.data.images import class_folders, find_images
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError, MissingError
from moecl_nb.learning import store


def learn(folder: Path, images: Path, template: str | None, settings: Mapping[str, Any]) -> str:
    """Learning the same images twice adds one task, so a command that was killed can simply be repeated."""
    sources, labels = zip(*class_folders(images), strict=True)
    if folder.resolve().is_relative_to(images.resolve()):
        raise InputError(f"The model would lie among the classes in {images}. Keep it elsewhere.")
    store.check(folder)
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


def predict(folder: Path, paths: Sequence[Path], settings: Mapping[str, Any]) -> str:
    files = []
    for path in paths:
        if not (found := find_images(path) if path.is_dir() else [path] * path.is_file()):
            raise MissingError(f"There is no image at {path}.")
        files += found
    store.read_manifest(folder)  # a wrong folder fails before torch is imported
    from moecl_nb import ExpertMixture
    from moecl_nb.study import text

    table = ExpertMixture.load(folder, **settings).decide(files)
    table.insert(
        0, "path", [str(file).encode(errors="surrogateescape").decode(errors="backslashreplace") for file in files]
    )
    return text.csv(table)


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

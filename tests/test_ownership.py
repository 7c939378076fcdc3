"""Nothing of the user's is deleted or overwritten: in a model, a report, `lab`'s folder or the cache."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from conftest import TASKS, write_classes
from matplotlib.figure import Figure

from moecl_nb.cli import app, housekeeping
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, digest
from moecl_nb.learning import store
from moecl_nb.report import notebooks, pages, reproduce
from moecl_nb.runs.job import run
from moecl_nb.study.notebook import Study
from moecl_nb.study.report_folder import report_folder

MINE = b"the only copy"
OLD, NEW = ({"expert-1": {"task.safetensors": content, "adapter.json": b"{}"}} for content in (b"old", b"new"))
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege on Windows")


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(MINE)
    return folder


def contents(folder, pattern="*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def mine(folder):
    return {name for name, content in contents(folder).items() if content == MINE}


def update_report(out):
    study = Study("02-cil", "demo", out=out)
    study.table("cil", pd.DataFrame({"last": [2.0]}), "A new table.")
    study.figure("cil", Figure((1, 1)), "A new figure.")
    pages.write(out)


@pytest.fixture
def old_report(tmp_path):
    """As release 0.2.0 wrote it."""
    return shutil.copytree(Path(__file__).with_name("report-0.2.0"), tmp_path / "report", copy_function=shutil.copy)


@pytest.fixture
def model(tmp_path):
    store.write(tmp_path / "model", {}, OLD)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "files",
    [
        ["holiday-202407151230/a.txt"],
        ["gallery.md", "tables/claims.csv"],
        ["index.html", "entries/january.md"],
        ["index.html", "entries/january.json", "tables/full-scale-runs.csv", "notebooks/a.ipynb", "logs/a/b.txt"],
        ["model.json", "01-method.ipynb"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("command", ["learn", "reproduce", "full-scale", "lab", "a notebook"])
def test_a_folder_of_the_users_is_refused_before_any_work(command, files, tmp_path, monkeypatch):
    for work in ("subprocess.call", "papermill.execute_notebook", "moecl_nb.cli.full_scale.Job"):
        monkeypatch.setattr(work, None)
    monkeypatch.setattr("moecl_nb.ExpertMixture", None)
    folder, images = put(tmp_path / "own", *files), write_classes(tmp_path / "images", TASKS[0], 1)
    options = {"learn": [folder, images], "reproduce": [0, "--out", folder], "lab": ["--folder", folder]}
    with pytest.raises(InputError, match="holds other things|another program's"):
        if command == "a notebook":
            Study("02-cil", "demo", out=folder)
        app([command, *map(str, options.get(command, ["--out", folder]))], standalone_mode=False)
    assert contents(folder) == dict.fromkeys(files, MINE)


def test_a_model_and_a_report_are_not_taken_for_each_other(model, tmp_path):
    update_report(tmp_path / "report")
    with pytest.raises(InputError, match="not a model"):
        store.write(tmp_path / "report", {}, NEW)
    with pytest.raises(InputError, match="not a report"):
        update_report(model)


def test_a_save_deletes_its_outdated_files_and_keeps_the_users(model):
    (part,) = (path.name for path in model.glob("expert-1-*"))
    files = {"holiday-202407151230/a.txt", "expert-9-0123456789ab/task.safetensors", ".lock", f"{part}/notes.txt"}
    put(model, *files, edited := f"{part}/adapter.json")
    store.write(model, {}, NEW)
    assert store.read(model)[1] == NEW and b"old" not in contents(model).values()
    assert mine(model) == {*files, edited}
    with pytest.raises(InputError, match="adapter.json has been changed"):
        store.write(model, {}, OLD)
    assert store.read(model)[1] == NEW and mine(model) == {*files, edited}


def save_until_the_disk_is_full(folder, parts):
    def write(path, content, durable):
        if path.name == store.MANIFEST:
            raise OSError("No space left on device")
        write_whole(path, content)

    write_whole = store.write_whole
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store, "write_whole", write)
        store.write(folder, {}, parts)


@pytest.mark.parametrize("after_a_failed_save", [False, True])
def test_a_model_that_has_lost_its_manifest_keeps_its_experts(model, after_a_failed_save):
    if after_a_failed_save:
        save_until_the_disk_is_full(model, NEW)
    (model / "model.json").unlink()
    before = contents(model)
    with pytest.raises(InputError, match="no model.json. Restore"):
        store.write(model, {}, NEW)
    assert contents(model) == before


def test_what_a_failed_first_save_left_is_deleted_by_the_next(tmp_path):
    save_until_the_disk_is_full(tmp_path, OLD)
    assert b"old" in contents(put(tmp_path, "notes.txt")).values()
    store.write(tmp_path, {}, NEW)
    assert len(list(tmp_path.glob("expert-*"))) == 1 and mine(tmp_path) == {"notes.txt"}


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_cannot_reach_outside_its_folder(model, tmp_path, absolute):
    put(tmp_path, "outside/a.txt")
    part = {"folder": str(tmp_path / "outside") if absolute else "../outside", "files": {"a.txt": digest(MINE)}}
    manifest = {"format": 1, "parts": {"expert-1": part}}
    (model / "model.json").write_text(json.dumps({**manifest, "digest": store._digest(manifest)}))
    store.write(model, {}, NEW)
    with pytest.raises(InputError, match="outside the report"):
        report_folder(tmp_path / "report").write(f"{part['folder']}/b.txt", b"")
    assert contents(tmp_path / "outside") == {"a.txt": MINE}


@needs_links
def test_nothing_is_deleted_through_a_link_though_the_folder_itself_may_be_one(model, tmp_path):
    (part,) = model.glob("expert-1-*")
    part.symlink_to(shared := part.rename(tmp_path / "shared"))
    (tmp_path / "alias").symlink_to(model)
    for parts in (NEW, OLD):
        store.write(tmp_path / "alias", {}, parts)
    assert contents(shared) == OLD["expert-1"] and b"new" not in contents(model).values()


@needs_links
def test_a_report_never_writes_through_a_link_or_over_one(tmp_path):
    update_report(out := tmp_path / "report")
    (out / "index.html").symlink_to((out / "index.html").rename(tmp_path / "published.html"))
    update_report(out)
    assert (out / "index.html").is_symlink() and (out / "index.1.html").is_file()
    (out / "figures").symlink_to((out / "figures").rename(tmp_path / "paper"))
    with pytest.raises(InputError, match="figures is a link"):
        reproduce.configure(["0"], "demo", None, out, {})


def test_in_a_report_ours_goes_beside_a_file_of_the_users_and_the_pages_link_to_ours(tmp_path, capsys):
    update_report(tmp_path)
    files = {"notes.md", "entries/notes.json", "entries/02-cil.json", "tables/cil.csv", "figures/cil.png", "gallery.md"}
    put(tmp_path, *files)
    for _ in range(2):
        update_report(tmp_path)
    assert mine(tmp_path) == files and not contents(tmp_path, "*.2.*")
    assert capsys.readouterr().err.count("The new one is tables/cil.1.csv") == 1
    for page in ("index.html", "gallery.1.md"):
        links = set(re.findall(r"\w+/cil[\w.]*\.(?:csv|png)", (tmp_path / page).read_text("utf-8")))
        assert links == {"tables/cil.1.csv", "figures/cil.1.png"}


def test_a_write_that_stops_after_the_manifest_leaves_the_old_file_ours(tmp_path, monkeypatch):
    (folder := report_folder(tmp_path)).write("index.html", b"first")
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda file, to: 1 / 0 if to.name == "index.html" else replace(file, to))
        folder.write("index.html", b"second")
    folder.write("index.html", b"third")
    assert contents(tmp_path, "*.html") == {"index.html": b"third"}


def test_several_processes_start_one_report_together(tmp_path):
    code = """
import sys, pathlib
from moecl_nb.ownership import OwnedFolder
folder = OwnedFolder(pathlib.Path(sys.argv[1]), "report", lambda folder: None)
for i in range(40):
    folder.write(f"tables/{sys.argv[2]}-{i % 20}.csv", bytes([i]))
"""
    processes = [subprocess.Popen([sys.executable, "-c", code, tmp_path, name]) for name in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert report_folder(tmp_path).listed().keys() == contents(tmp_path, "*.csv").keys()
    assert sorted(contents(tmp_path, "*.csv").values()) == sorted(bytes([i]) for i in [*range(20, 40)] * 3)


def test_a_notebook_may_write_beside_papermills_copy_of_it(tmp_path):
    update_report(put(tmp_path, "executed.ipynb"))
    assert mine(tmp_path) == {"executed.ipynb"} and (tmp_path / "index.html").exists()


def test_a_report_of_0_2_0_is_recognised_and_updated_in_place(old_report):
    before = contents(old_report)
    reproduce.configure(["0"], "demo", None, old_report, {})
    assert contents(old_report) == before  # a dry run goes no further
    update_report(put(old_report, "tables/mine.csv", "entries/mine.json"))
    assert report_folder(old_report).listed().keys() == {*before, "tables/comparisons.csv", "figures/effects.png"}
    assert not contents(old_report, "*.1.*")
    assert b"A new table." in (old_report / "index.html").read_bytes()


def test_what_was_replaced_or_edited_in_a_report_of_0_2_0_stays(old_report):
    table, tomorrow = put(old_report, "gallery.md") / "tables/cil.tex", time.time() + 86400
    table.write_bytes(edited := table.read_bytes().replace(b"An old", b"My"))
    os.utime(table, (tomorrow, tomorrow))
    update_report(old_report)
    assert table.read_bytes() == edited and mine(old_report) == {"gallery.md"}
    assert contents(old_report, "*.1.*").keys() == {"tables/cil.1.tex", "gallery.1.md"}


@pytest.mark.parametrize("has_manifest", [True, False], ids=["now", "0.2.0"])
def test_lab_refreshes_untouched_copies_and_keeps_edited_ones_and_outputs(tmp_path, monkeypatch, has_manifest):
    def ship(source):
        for name in ("01-untouched", "02-edited", "03-run"):
            nbformat.write(
                nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), shipped / f"{name}.ipynb"
            )

    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setattr(notebooks, "FOLDER", shipped)
    ship("old")
    notebooks.copy_to(lab := tmp_path / "lab")
    output = nbformat.v4.new_output("stream", text="an hour's work")
    for name, change in (("02-edited.ipynb", {"source": "mine"}), ("03-run.ipynb", {"outputs": [output]})):
        (notebook := notebooks.read(lab / name)).cells[0].update(change)
        nbformat.write(notebook, lab / name)
    if not has_manifest:
        next(lab.glob(".*.json")).unlink()
    ship("new")
    for _ in range(2):
        notebooks.copy_to(lab)
    assert {path.stem: notebooks.read(path).cells[0].source for path in lab.glob("*.ipynb")} == {
        **{"01-untouched": "new", "02-edited": "mine", "03-run": "old"},
        **{"02-edited.1": "new", "03-run.1": "new"},
    }


def test_clear_deletes_all_that_the_cache_wrote_and_nothing_else(quick, colours, tmp_path):
    import datasets

    run(colours, "zero-shot", **quick)
    root, (record,) = cache_folder(""), cache_folder("runs").glob("*/record.json")
    store.write(record.parent / "model", {}, OLD)  # as in a run that was interrupted
    put(record.parent, "record-2.json", "journal/task-0/learning/0")
    pd.DataFrame({"label": ["red"]}).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(cache_folder("tables")))
    put(root / "downloads", "DTD/dtd/a.jpg", "DTD.lock", "imagenet-r.partial/a.tar", "a--b.json", "dtd-4-None.received")
    put(root / "downloads/unpacked", "dtd/images/a.jpg", "dtd.lock")
    folders = ["", "trunk", "runs", "tables", "downloads", record.parent, next(root.glob("trunk/*/*"))]
    files = {(root / folder / "notes.json").relative_to(root).as_posix() for folder in folders}
    files |= {"runs/best/record.json", "downloads/pets/a.jpg", "tables/results.parquet", "downloads/unpacked/a.txt"}
    put(root, *files)
    assert f"{len(files)} in all" in housekeeping.clear()
    assert contents(root) == dict.fromkeys(files, MINE)


@needs_links
def test_clear_follows_no_link(tmp_path):
    put(tmp_path, "datasets/dtd/a.jpg")
    cache_folder("downloads").mkdir(parents=True)
    (cache_folder("downloads") / "DTD").symlink_to(tmp_path / "datasets")
    housekeeping.clear()
    assert (cache_folder("downloads") / "DTD/dtd/a.jpg").exists()

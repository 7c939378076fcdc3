"""Stored models, and `learn`, `predict`, `show` and `cache`: nothing is lost."""

import csv
import errno
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from conftest import COLOURS, TASKS, cli, command, prepare, swatches, write_classes
from typer.testing import CliRunner

from moecl_nb import ExpertMixture
from moecl_nb.cli import app, housekeeping, own_data
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder

IMAGES = swatches(COLOURS, 1, seed=9)[0]


@pytest.fixture
def folders(tmp_path):
    return [write_classes(tmp_path / f"task {t}", task) for t, task in enumerate(TASKS)]


@pytest.fixture
def model(tmp_path, folders, quick):
    own_data.learn(tmp_path / "model", folders[0], None, quick)
    return tmp_path / "model"


def answers(folder):
    return ExpertMixture.load(folder, device="cpu").predict_proba(IMAGES)


def test_learn_show_and_predict(tmp_path, quick, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # a redirected stdout on Windows
    folder = write_classes(tmp_path / "paints", TASKS[0], 30)
    name = "=SUM(1,é) Δ{0}" if sys.platform == "win32" else '=SUM(1,"é") <b>Δ{0}'
    (folder / "red").rename(folder / name)
    assert cli("learn", tmp_path / "model", folder, **quick).returncode == 0
    assert f"Task 1 (paints), 60 images\n  {name}\n  green" in cli("show", tmp_path / "model").stdout
    rows = list(
        csv.DictReader(cli("predict", tmp_path / "model", folder / name, folder / "green/30.png").stdout.splitlines())
    )
    assert list(rows[0]) == ["path", "label", "confidence", "expert"]
    assert [row["label"] for row in rows] == [f"'{name}"] * 30 + ["green"]
    assert {file.suffix for file in (tmp_path / "model").rglob("*.*")} <= {".json", ".safetensors", ""}


@pytest.mark.parametrize(("number", "method"), [(1, "moe"), (1, "moe-released"), (2, "moe-plus")])
def test_stored_models_give_their_answers(tiny_clip, number, method):
    """Format 2 differs from 1 for moe-plus alone, whose migration test_plus.py covers."""
    folder = Path(__file__).with_name(f"format-{number}")
    model = ExpertMixture.load(folder / method, backbone=tiny_clip, device="cpu", precision="float32")
    by_arrival = np.array(json.loads((folder / "answers.json").read_bytes())[method])
    arrived = [label["name"] for label in json.loads((folder / method / "model.json").read_bytes())["classes"]]
    assert arrived != sorted(arrived) == list(model.classes_)
    np.testing.assert_allclose(model.predict_proba(IMAGES), by_arrival[:, np.argsort(arrived)], atol=1e-3)
    assert len(model.partial_fit(*swatches(TASKS[2])).classes_) == 6


@torch.no_grad()
def test_a_lora_expert_loads_with_plain_peft(model, tiny_clip):
    from peft import PeftModel

    ours, pixels = ExpertMixture.load(model, device="cpu"), torch.randn(2, 3, 32, 32)
    theirs = PeftModel.from_pretrained(
        open_clip.create_model(f"local-dir:{tiny_clip}"), next(model.glob("expert-1-*")), torch_device="cpu"
    )
    expert, cut = ours.members_[0].expert, ours.encoder.image.trunk(pixels)
    assert not torch.allclose(expert.embed_images(cut), ours.encoder.image.top(cut), atol=1e-4)
    torch.testing.assert_close(expert.embed_images(cut), theirs.encode_image(pixels))
    torch.testing.assert_close(
        expert.embed_prompts(ours.encoder.prompts(["red"])), theirs.encode_text(open_clip.tokenize("red"))
    )


def test_a_full_disk_at_any_write_leaves_the_old_model(model, folders, monkeypatch, tmp_path):
    before, unbroken, fsync = answers(model), shutil.copytree(model, tmp_path / "unbroken"), os.fsync
    own_data.learn(unbroken, folders[1], None, {"device": "cpu"})
    for failures in range(20):
        room = iter([True])  # each try gets one file further

        def fill(descriptor, room=room):
            if not next(room, False):
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr("os.fsync", fill)
        try:
            own_data.learn(model, folders[1], None, {"device": "cpu"})
            assert failures >= 6
            break
        except OSError as error:
            assert f"Cannot write to {model}" in str(error)
            np.testing.assert_array_equal(answers(model), before)
    np.testing.assert_array_equal(answers(model), answers(unbroken))
    assert sorted(path.name for path in model.rglob("*")) == sorted(path.name for path in unbroken.rglob("*"))


DIE_AT = """
import os, sys
from moecl_nb.cli import main
fatal_event, file = sys.argv.pop(1), sys.argv.pop(1)
def die(event, args):
    if event == fatal_event and file in str(args):
        os._exit(9)  # as abrupt as SIGKILL, which Windows lacks
sys.addaudithook(die)
main()
"""


def learn_and_die_at(event, file, *arguments, **settings):
    words = command("learn", *arguments, **settings)[3:]
    assert subprocess.run([sys.executable, "-c", DIE_AT, event, file, *words]).returncode == 9


def names(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.name != ".moecl-lock")


@pytest.mark.parametrize(
    ("event", "file", "tasks"),
    [("os.rename", "task.safetensors", 1), ("os.rename", "model.json", 1), ("os.remove", "statistics.safetensors", 2)],
)
def test_a_killed_learn_loses_nothing_and_can_be_repeated(model, folders, tmp_path, event, file, tasks):
    unbroken = shutil.copytree(model, tmp_path / "unbroken")
    own_data.learn(unbroken, folders[1], None, {"device": "cpu"})
    learn_and_die_at(event, file, model, folders[1], device="cpu")
    assert len(ExpertMixture.load(model).tasks_) == tasks
    own_data.learn(model, folders[1], None, {"device": "cpu"})
    np.testing.assert_array_equal(answers(model), answers(unbroken))
    for folder in (model, unbroken):
        ExpertMixture.load(folder).save(folder)
    assert names(model) == names(unbroken)


def test_a_first_save_that_was_killed_is_finished_by_the_same_command(model, folders, quick, tmp_path):
    learn_and_die_at("os.rename", "model.json", first := tmp_path / "first", folders[0], **quick)
    assert list(first.glob("expert-1-*/task.safetensors")) and not (first / "model.json").exists()
    own_data.learn(first, folders[0], None, quick)
    np.testing.assert_array_equal(answers(first), answers(model))
    assert names(first) == names(model)


def test_two_learns_at_once_keep_both_tasks(model, folders):
    processes = [subprocess.Popen(command("learn", model, folder)) for folder in folders[1:]]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(ExpertMixture.load(model).classes_) == sorted(COLOURS)


def test_unreadable_files_are_all_named_and_nothing_is_learned(model, folders):
    for name in ("blue/broken.jpg", "yellow/notes.pdf"):
        (folders[1] / name).write_text("not a picture")
    with pytest.raises(InputError, match="(?s)broken.jpg.*notes.pdf"):
        own_data.learn(model, folders[1], None, {})
    assert len(ExpertMixture.load(model).tasks_) == 1


def test_predict_skips_videos_and_prints_the_rows_that_it_can(model, folders):
    for name in ("red/0.MOV", "red/broken.jpg", "green/empty.png"):
        (folders[0] / name).touch()
    (listing := model.parent / "list.csv").write_text("path\ntask 1/blue/0.png\ngone.png\n")
    result = CliRunner().invoke(app, ["predict", str(model), str(folders[0]), str(listing), "--top", "2"])
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert (result.exit_code, len(rows), rows[-1]["path"]) == (1, 9, str(folders[1] / "blue/0.png"))
    assert all({row["label"], row["label_2"]} == {"red", "green"} for row in rows)
    assert "Skipped 1 video" in result.stderr
    assert re.findall(r"(\w+\.\w+):", str(result.exception)) == ["empty.png", "broken.jpg", "gone.png"]


def test_learn_says_what_it_found_before_it_trains(tmp_path, quick, monkeypatch, capsys):
    for split, count in (("train", 3), ("valid", 1), ("test", 2)):
        write_classes(tmp_path / "exported" / split, TASKS[0], count)
    (tmp_path / "exported/train/red/3.mp4").touch()
    monkeypatch.setattr(ExpertMixture, "learn", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        own_data.learn(tmp_path / "model", tmp_path / "exported", None, quick)
    said = r"(?s)Learning from train/.*Skipped 1 video.*2 classes and 6 images:\s+3  green\s+3  red"
    assert re.match(said, capsys.readouterr().out)


@pytest.mark.parametrize("words", [["learn", "model"], ["run"]])
def test_an_extra_level_names_the_command_to_type(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    meant = write_classes(Path("wrapped", "photos"), TASKS[0], 1)
    message = str(CliRunner().invoke(app, [*words, "wrapped"]).exception)
    assert "extra level, photos/" in message and message.endswith(f"type: moecl-nb {' '.join(words)} {meant}")


def test_a_csv_is_learned_and_run_as_its_folder_is(colours, quick, tmp_path):
    rows = [f"{file.relative_to(tmp_path)},{file.parts[-2]},{file.parts[-3]}" for file in sorted(colours.glob("*/*/*"))]
    (listing := tmp_path / "all.csv").write_text("\n".join(["path,label,split", *rows]))
    own_data.learn(tmp_path / "model", listing, None, quick)
    assert "already learned" in own_data.learn(tmp_path / "model", colours, None, quick)
    assert prepare(listing)[0].fingerprint == prepare(colours)[0].fingerprint


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"moecl-nb {version('moecl-nb')}\n"


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("expert-1-*/task.safetensors", lambda content: content[:-1] + b"!", "damaged: .*task.safetensors"),
        ("model.json", lambda content: content[:40], "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'"red"', b'"rod"'), "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'"format": 2', b'"format": 3'), "format 3.*Upgrade"),
    ],
)
def test_damaged_and_newer_models_are_refused_by_name(model, file, change, message):
    (path,) = model.glob(file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        ExpertMixture.load(model)


def test_a_model_is_never_saved_among_other_files_or_reshaped(model, folders):
    with pytest.raises(InputError, match="not a model"):
        ExpertMixture.load(model).save(folders[1])
    with pytest.raises(InputError, match="depth=1, which cannot change"):
        own_data.learn(model, folders[1], None, {"depth": "2"})


def test_clearing_the_cache_touches_nothing_else(model, monkeypatch, tmp_path):
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path))
    (tmp_path / "runs").mkdir()
    before = answers(model)
    assert list(cache_folder("trunk").rglob("*"))
    housekeeping.clear()
    assert not cache_folder("trunk").exists() and (tmp_path / "runs").exists()
    np.testing.assert_array_equal(answers(model), before)


def test_help_imports_nothing_heavy():
    code = "import sys, moecl_nb.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

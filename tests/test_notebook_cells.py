"""What the notebooks compute in their own cells, and the figures and text that they share."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import cells, cli, prepare

from moecl_nb.report import notebooks, pages
from moecl_nb.runs.job import run
from moecl_nb.study import plots, text
from moecl_nb.study.notebook import Study

MINE = """
import numpy as np

class Mine:
    classes_ = []

    def partial_fit(self, images, labels):
        self.classes_ = sorted({*self.classes_, *labels})

    def predict_proba(self, images):
        return np.ones((len(images), len(self.classes_))) / len(self.classes_)
"""


def test_a_notebook_that_was_never_timed_is_listed_with_no_time(tmp_path, monkeypatch):
    folder = shutil.copytree(notebooks.FOLDER, tmp_path / "notebooks")
    shutil.copy(folder / "01-method.ipynb", folder / "99-new.ipynb")
    monkeypatch.setattr(notebooks, "FOLDER", folder)
    cells("start-here", "contents", out=tmp_path / "report")
    seconds = pd.read_csv(tmp_path / "report/tables/notebooks.csv", index_col="notebook")["demo seconds"]
    assert seconds.index[seconds.isna()].tolist() == ["99-new"]


def test_the_diagram_is_in_the_map_and_the_gallery(tmp_path):
    study = Study("01-method", "demo", out=tmp_path)
    assert "Eq. 4" in study.drawing("method", "The method.", of=["Figure 2"]).data
    study.answer()
    pages.write(tmp_path)
    gallery = (tmp_path / "gallery.md").read_text("utf-8")
    assert "| Figure 2 | [method](#figure-method)" in gallery and "![method](figures/method.png)" in gallery
    assert {file.suffix for file in (tmp_path / "figures").glob("method.*")} == {".svg", ".png", ".pdf"}


def test_a_users_class_stands_beside_ours_in_the_three_comparisons(quick, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (file := tmp_path / "my.py").write_text(MINE)
    out = tmp_path / "report"
    result = cli("reproduce", "cil", "breeds", "xtail", "--out", out, **quick, methods=f"lda, {file}:Mine")
    assert result.returncode == 0, result.stderr
    for name in ("cil", "breeds", "breeds-digits-parity-3", "xtail", "domains-digits-styles"):
        assert set(pd.read_csv(out / f"tables/{name}.csv").method) == {"lda", "Mine"}
    chance = pd.read_csv(out / "tables/cil.csv", index_col="method").loc["Mine"]
    assert chance["last"] == 10 and chance.forgetting == -chance.bwt
    assert "digits" not in json.loads((out / "entries/02-cil.json").read_bytes())["table-cil-seeds"]["caption"]


def test_the_expert_counts_match_table_6(tmp_path):
    counts = cells("ablations", "counts", out=tmp_path)["counts"].set_index(["method", "depth"])
    row = counts.loc["moe-released", 12]
    assert row["million parameters"] == pytest.approx(row["quoted million parameters"], abs=0.05)


def test_the_mirrored_view_is_scored_in_the_streams_order_of_classes(quick, colours, tmp_path):
    stream, recipe = prepare(colours, "moe-plus", steps=3, order_seed=1, **quick)
    assert stream.classes != sorted(stream.classes)
    names = cells("beyond-the-paper", "mirror", out=tmp_path / "report", held_out=stream, recipe=recipe)
    assert names["after_learning"](names["views"]).mean() > 90


def test_a_students_label_is_mathematics_and_a_folders_name_is_not(quick, colours):
    def width(label):
        figure = plots.effects({"a": (1, 0, 2)}, label)
        figure.draw_without_rendering()
        return figure.axes[0].xaxis.label.get_window_extent().width

    assert width(r"$\tau$") < width("tau") < width(plots.literal(r"$\tau$"))
    figure = plots.curves({r"$\frac{$ 3": {"moe": [run(colours, **quick)]}})
    figure.savefig(io.BytesIO())  # raises if the name is parsed


def test_a_band_spans_the_seeds_around_their_mean():
    _, (axes,) = plots.grid(1)
    plots.band(axes, ["b", "a"], [[1, 10], [2, 40], [6, 10]], "ours")
    assert axes.lines[0].get_xydata().tolist() == [[0, 3], [1, 20]]
    corners = np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)
    assert corners.tolist() == [[0, 1], [0, 6], [1, 10], [1, 40]]


def test_latex_keeps_symbols_and_takes_no_command_from_a_name():
    tex = text.latex(pd.DataFrame({"τ_1": ["[1] 2 ± 1", r"\input{x} <ζ>"]}), r"5% of \x")
    for expected in (
        r"$\tau$\_1",
        r"{[}1] 2 $\pm$ 1",
        r"\textbackslash input\{x\} $<$$\zeta$$>$",
        r"{5\% of \textbackslash x}",
    ):
        assert expected in tex


def test_streams_are_spelt_out(tmp_path):
    (folder := tmp_path / "pets 2").mkdir()
    spelt = [text.spelt_out(stream) for stream in ("cifar100 10", "digits", str(folder), f"{folder} 3")]
    assert spelt == ["CIFAR-100, 10 steps", "digits", "pets 2", "pets 2, 3 steps"]

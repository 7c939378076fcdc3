"""The notebooks and the report."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import papermill
import psutil
import pytest
from conftest import cli, command, swatches, wait_for_a_checkpoint

from moecl_nb.report import notebooks, pages
from moecl_nb.runs.job import run
from moecl_nb.settings import METHODS, Settings
from moecl_nb.study import pictures, tables, text
from moecl_nb.study.claims import CLAIMS
from moecl_nb.study.notebook import Study
from moecl_nb.study.published import ITEMS

SHIPPED = notebooks.find([])


def test_every_table_figure_and_claim_of_the_paper_has_a_notebook():
    assert set().union(*map(notebooks.items_made, SHIPPED)) == set(ITEMS) and len(ITEMS) == 19 + 11 + 4
    for key, claim in CLAIMS.items():
        code = "".join(cell.source for cell in notebooks.read(*notebooks.find([claim.notebook])).cells)
        assert ("judge_rivals" if claim.text.startswith("Beats") else f'"{key}"') in code


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_notebooks_are_committed_clean_and_papermill_reads_their_parameters(path):
    assert not any(cell.get("outputs") for cell in notebooks.read(path).cells)
    assert {"profile", "data", "out", "settings"} <= papermill.inspect_notebook(path).keys()


def test_a_misspelt_parameter_is_fatal_under_plain_papermill(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown notebook parameter 'profil'"):
        papermill.execute_notebook(SHIPPED[0], tmp_path / "out.ipynb", {"profil": "paper", "out": str(tmp_path)})


def test_reproduce_survives_a_kill_runs_what_it_can_and_reports_the_rest(quick, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    out = tmp_path / "report"
    arguments = "reproduce", "cil", "--out", out
    settings = quick | {"streams": f"{colours}, cifar100 10", "methods": "moe-released, zero-shot", "iterations": 100}
    with subprocess.Popen(command(*arguments, **settings)) as process:
        wait_for_a_checkpoint(process)
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            victim.kill()
    result = cli(*arguments, **settings)
    assert result.returncode == 1 and "cifar100 10: The dataset cifar100" in result.stderr
    assert pd.read_csv(out / "tables/cil.csv").method.tolist() == ["moe-released", "zero-shot"]
    claims = pd.read_csv(out / "tables/claims.csv")
    assert claims[claims.verdict != "not run"].claim.tolist() == ["Beats zero-shot on CIL (Last)"]
    page = (out / "index.html").read_text("utf-8")
    assert "Not everything ran" in page and "The notebook 07-variance was not run" in page
    assert all((out / link).exists() for link in re.findall(r'(?:href|src)="([^#"]+)"', page))
    assert not re.search(r'(src|href)="http', (out / "notebooks/02-cil.html").read_text("utf-8"))


def test_class_names_stay_text(tmp_path):
    name, study = r"=<script>$\frac{a_b & 5%", Study("02-cil", "demo", out=tmp_path)
    shown = study.table("names", pd.DataFrame({"class": [name], "gain": [-1.5]}), name)
    study.figure("names", pictures.sheet({name + "$": [(swatches(["red"], 1)[0][0], name + "$", None)]}), name)
    pages.write(tmp_path)
    assert pd.read_csv(tmp_path / "tables/names.csv").iloc[0].tolist()[:2] == [f"'{name}", -1.5]
    assert r"\$\textbackslash frac\{a\_b \& 5\%" in (tmp_path / "tables/names.tex").read_text("utf-8")
    shown_in = [
        shown.to_html(),
        text.bullets([name]),
        *((tmp_path / file).read_text("utf-8") for file in ("index.html", "gallery.md")),
    ]
    assert all("&lt;script&gt;" in page and "<script>" not in page for page in shown_in)


def test_the_docs_list_every_setting_and_method():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text("utf-8")
    assert all(f"| `{name}` |" in page for name in Settings.model_fields.keys() - {"method", "profile"})
    assert all(f"`{method}`" in page for method in METHODS)


def test_lab_stays_on_loopback_and_leaves_the_token_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "call", " ".join)
    started = notebooks.open_lab(tmp_path, [])
    assert "--ip=127.0.0.1" in started and ".token" not in started
    assert len(list(tmp_path.glob("*.ipynb"))) == len(SHIPPED)


def test_only_the_unchanged_paper_recipe_on_full_data_may_say_reproduced(quick, colours):
    record = run(colours, **quick)
    paper, full = Settings.resolve("moe-released", "paper", ("cifar100", "cil")), replace(record.stream, complete=True)

    def row(**changes):
        return tables.results({"cifar100 10": {"moe-released": [replace(record, **changes)]}}).iloc[0]

    assert (row()["last"], row()["quoted last"]) == (record.metrics["last"], 80.6)
    assert not any("reproduced" in row(**changes) for changes in ({"stream": full}, {"settings": paper}))
    assert row(stream=full, settings=paper).reproduced == "no"

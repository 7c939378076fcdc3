"""The runs that ship in the package."""

import numpy as np
import pandas as pd
import pytest
from conftest import cli
from sklearn.metrics import accuracy_score

from moecl_nb.runs.job import Job
from moecl_nb.study import stored


def test_a_shipped_run_keeps_its_predictions_and_can_be_made_again(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: "abc1234\n")
    monkeypatch.setattr(stored, "FOLDER", tmp_path / "shipped")
    job = Job("digits", 5, "moe-released", "demo", None, quick | {"stop_after": 3, "seed": 2})
    stored.ship(job)
    (run,), record = stored.load(), job.result()
    assert (run.about["commit"], run.about["seed"], run.about["full_data"]) == ("abc1234", 2, False)
    assert 100 * accuracy_score(run.labels, run.predicted[-1]) == pytest.approx(record.metrics["last"])
    assert ((run.predicted >= 0) == (run.tasks <= np.arange(3)[:, None])).all()
    assert run.job(None).identity == job.identity


def test_the_notebook_rescores_whole_test_sets_against_their_labels(tmp_path):
    assert cli("reproduce", "published-numbers", "--out", tmp_path / "report").returncode == 0
    table, rows = pd.read_csv(tmp_path / "report/tables/paper-scale.csv"), []
    for run in stored.load():
        each, about = 100 // run.about["steps"], run.about
        assert (np.bincount(run.labels) == 100).all() and (run.labels // each == run.tasks).all()
        assert "dirty" not in about["commit"] and about["weights"] == "ViT-B-16-quickgelu/openai"
        for step, row in enumerate(run.predicted if about["steps"] == 10 else [], 1):
            seen = run.labels < each * step
            assert row.max() < each * step
            rows.append((about["method"], about["profile"], step, 100 * accuracy_score(run.labels[seen], row[seen])))
    keys = ["method", "profile", "step"]
    expected = pd.DataFrame(rows, columns=[*keys, "ours"]).groupby(keys).ours.mean()
    pd.testing.assert_series_equal(table.set_index(keys).ours, expected, atol=1e-3)
    assert table.query("method == 'zero-shot' and step == 10").quoted.tolist() == [65.92]

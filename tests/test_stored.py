"""The runs that ship in the package."""

import numpy as np
import pandas as pd
import pytest
from conftest import cells, cli
from scipy import stats
from sklearn.metrics import accuracy_score

from moecl_nb.runs.job import Job
from moecl_nb.study import stored
from moecl_nb.study.published import AUTHORS_LOG, BEST_KNOWN
from moecl_nb.study.verdicts import UNJUDGED, Finding


def test_a_shipped_run_keeps_its_predictions_and_can_be_made_again(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: "abc1234\n")
    monkeypatch.setattr(stored, "FOLDER", tmp_path / "shipped")
    job = Job("digits", 5, "moe-released", "demo", None, quick | {"stop_after": 3, "seed": 2})
    stored.ship("trial", [job])
    stored.ship("trial", [job])
    (run,), record = stored.load("trial"), job.result()
    assert (run.about["commit"], run.about["seed"], run.about["full_data"]) == ("abc1234", 2, False)
    assert 100 * accuracy_score(run.labels, run.predicted[-1]) == pytest.approx(record.metrics["last"])
    assert ((run.predicted >= 0) == (run.tasks <= np.arange(3)[:, None])).all()
    (again,) = stored.load("trial", rerun="True")
    assert again.about == {key: value for key, value in run.about.items() if key != "commit"} | {
        "settings": run.about["settings"] | {"device": "auto"}
    }
    assert "stored" in run.source.data and "stored" not in again.source.data


def test_stored_runs_in_different_class_orders_list_the_same_images_alike(quick):
    """Frozen CLIP's last answer for an image does not depend on the order."""
    jobs = [Job("digits", 5, "zero-shot", "demo", None, quick | {"order_seed": order}) for order in (None, 1)]
    one, other = map(stored.StoredRun.made_by, jobs)
    assert (one.tasks != other.tasks).any() and 0 < one.right.mean() < 100
    assert (one.right == other.right).all()


def test_the_notebook_rescores_whole_test_sets_against_their_labels(tmp_path):
    assert cli("reproduce", "published-numbers", "--out", tmp_path / "report").returncode == 0
    table, rows = pd.read_csv(tmp_path / "report/tables/paper-scale.csv"), []
    for run in stored.load("published"):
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


def made_up(method, profile, accuracies, seed=0):
    """A run of CIFAR-100 in 10 steps that has these pooled accuracies, and stops after the last of them."""
    labels = np.repeat(np.arange(10 * len(accuracies)), 100)
    predicted = np.full((len(accuracies), len(labels)), -1)
    for step, accuracy in enumerate(accuracies, 1):
        seen = labels[: 1000 * step]
        predicted[step - 1, : len(seen)] = np.where(np.arange(len(seen)) < round(10 * step * accuracy), seen, 0)
    about = stored.load("published")[0].about | {"method": method, "profile": profile, "steps": 10, "seed": seed}
    about["settings"] = about["settings"] | {"depth": 12 if profile == "paper" else 1}
    return stored.StoredRun(predicted, labels, labels // 10, about)


def filed(runs, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stored, "load", lambda *_: runs)
        return cells("published-numbers", "scoring", out=out)["study"].entries


@pytest.mark.parametrize("gap, verdict", [(1.4, "points, within"), (1.6, "points, not within")])
def test_a_run_that_stopped_early_is_judged_on_each_of_its_steps(gap, verdict, tmp_path, monkeypatch):
    log = AUTHORS_LOG["pooled"][:3]
    ours = np.subtract(log, [0.5, gap, -0.3])
    others = [made_up(method, "overnight", [80] * 10) for method in ("rail", "moe-plus")]
    entries = filed([made_up("moe-released", "paper", ours), *others], tmp_path, monkeypatch)
    findings = {line.split(":")[0]: line for line in entries["answer"]["findings"]}
    steps = [f"{a:.2f} at step {t}, quoted {b}" for t, (a, b) in enumerate(zip(ours, log, strict=True), 1)]
    assert all(part in findings["moe-released at paper"] for part in [*steps, f"{gap:.2f} {verdict}"])
    assert "no verdict" in findings["rail at overnight"] and len(entries["table-paper-scale-matrix"]["rows"]) == 6
    captions = {name: entries[f"table-paper-scale-{name}"]["caption"] for name in ("matrix", "steps")}
    assert "depth 12" in captions["matrix"] and "overnight" not in captions["matrix"]
    assert "overnight" in captions["steps"] and "depth 12" not in captions["steps"]


@pytest.mark.parametrize(
    "gaps, words",
    [([-0.1, 0.1, 0.3], "cannot be told apart"), ([-2.1, -2, -1.9], "2.00 points below"), ([1], "one seed")],
)
def test_moe_plus_is_set_against_the_best_known_with_its_spread(gaps, words, tmp_path, monkeypatch):
    runs = [made_up("moe-plus", "overnight", [BEST_KNOWN["last"] + gap] * 10, seed) for seed, gap in enumerate(gaps)]
    (line,) = (line for line in filed(runs, tmp_path, monkeypatch)["answer"]["findings"] if "second-hand" in line)
    assert words in line and ("told apart" in line) == ("told apart" in words)
    if len(gaps) > 1:
        assert f"±{np.ptp(stats.ttest_1samp(gaps, 0).confidence_interval()) / 2:.2f}" in line


@pytest.fixture(scope="module")
def temperature():
    return cells("temperature", "definitions", "stored")


def last(run):
    return 100 * accuracy_score(run.labels, run.predicted[-1])


def test_the_dose_runs_differ_only_in_what_is_varied(temperature):
    dose = temperature["dose"].drop(columns="run")
    varied = {"tau_lb", "tau_ub", "temperature", "flag", "order"}
    assert set(dose.columns[dose.nunique() > 1]) == varied | {"seed", "order_seed"}
    assert not dose.duplicated().any() and set(dose.groupby(sorted(varied)).size()) == {4 * 3}
    assert len({tuple(run.tasks) for run in temperature["dose"].run}) == 3


def test_a_dose_is_set_against_tau_off_in_its_own_order_of_training(temperature):
    dose = temperature["dose"].query("flag == 'confident' and tau_ub == 1 and temperature == 'logit'")
    means = dose.run.map(last).groupby([dose.order, dose.tau_lb]).mean()
    for order, images, tau in [("mixed", "flagged", 0.1), ("two-phase", "flagged, trained last", 0.8)]:
        assert temperature["response"]["logits", images, tau].value == pytest.approx(
            means[order, tau] - means[order, 1]
        )


def test_each_depth_pairs_runs_of_the_published_recipe_that_share_their_first_expert(temperature):
    deep, table = temperature["deep"], temperature["depths"]
    assert table.columns[0] == "depth" and table.depth.tolist() == [1, 4, 12]
    for _, pair in deep.sort_values("tau_lb").groupby(["depth", "seed"]):
        on, off = pair.run
        assert pair.tau_lb.tolist() == [0.8, 1] and on.about["full_data"] and on.predicted.shape == (5, 5000)
        assert (on.predicted[0] == off.predicted[0]).all() and (on.predicted[-1] != off.predicted[-1]).any()
    means = deep.run.map(last).groupby([deep.depth, deep.tau_lb]).mean().unstack()
    np.testing.assert_allclose(table.change, means[0.8] - means[1.0])


def dia_verdicts(out, monkeypatch, **lasts):
    """Notebook 13's verdicts, had these variants ended so. The others end at 75, and the default at 80."""
    about = next(run.about for run in stored.load("dia") if run.about["method"] == "dia")
    default = about["settings"] | {"placement": "mlp", "rank": 8, "alignment": "pfr"}
    changes = {name: {"placement": name} for name in ("mlp", "mhsa", "mix", "off")}
    changes |= {f"rank{n}": {"rank": n} for n in (16, 64)} | {name: {"alignment": name} for name in ("sdc", "ldc")}
    runs = [made_up("rapf", "laptop", [75] * 10)]
    for name, change in changes.items():
        run = made_up("dia", "laptop", [({"mlp": 80} | lasts).get(name, 75)] * 10)
        runs.append(run._replace(about=about | {"settings": default | change}))
    with monkeypatch.context() as patch:
        patch.setattr(stored, "load", lambda *_: runs)
        entries = cells("dia", "scoring", out=out)["study"].entries.values()
    findings = [Finding.of(entry["rows"]) for entry in entries if entry["kind"] == "finding"]
    return {finding.claim: (finding.verdict, finding.reason) for finding in findings}


def test_dias_ablations_are_judged_only_where_its_adapters_help(tmp_path, monkeypatch):
    helped, idle = (dia_verdicts(tmp_path / str(off), monkeypatch, off=off, rank64=80.02) for off in (70, 80))
    for claim in ("dia placement", "dia rank", "dia pfr"):
        assert helped[claim][0] == "holds" and idle[claim][0] == UNJUDGED
    assert "do not clearly help" in idle["dia rank"][1]
    assert helped["dia beats rapf"][0] == UNJUDGED and "backbones differ" in helped["dia beats rapf"][1]


def test_a_variant_of_dia_that_ends_below_the_control_is_not_judged(tmp_path, monkeypatch):
    verdicts = dia_verdicts(tmp_path, monkeypatch, off=70, mhsa=60)
    assert verdicts["dia placement"][0] == UNJUDGED and "worse than no adapters" in verdicts["dia placement"][1]
    assert verdicts["dia pfr"][0] == "holds"


def test_dias_stored_runs_share_their_images_and_are_the_laptop_recipe():
    runs = stored.load("dia")
    for run in runs:
        assert (run.labels == runs[0].labels).all() and "dirty" not in run.about["commit"]
        own = {name: run.about["settings"][name] for name in ("placement", "rank", "alignment", "adapter_lr")}
        assert Job("cifar100", 10, run.about["method"], "laptop", None, own).identity == run.job(None).identity

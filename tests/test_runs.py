"""Run records: equal to the live model, never stale, and resumable."""

import json
import subprocess

import numpy as np
import pytest
from conftest import DATA, cli, command, job, needs_data, wait_for_a_checkpoint

from moecl_nb import ExpertMixture
from moecl_nb.cli import speed
from moecl_nb.files import cache_folder
from moecl_nb.runs import loop
from moecl_nb.runs.job import run
from moecl_nb.study import tables
from moecl_nb.study.claims import contributions


@pytest.mark.parametrize("benchmark", ["digits", "digits-parity", "digits-styles"])
@pytest.mark.parametrize(
    ("method", "extra"), [("moe-released", {}), ("moe", {"fallback": "distance"}), ("moe-plus", {})]
)
def test_each_step_equals_a_model_that_never_saw_later_tasks(quick, benchmark, method, extra):
    record = run(benchmark, method, profile="demo", **quick, **extra)
    model = loop.start(ExpertMixture, stream := record.stream, record.settings)
    for step, task in enumerate(stream.tasks):
        probabilities, scored = model.learn(task).predict_proba(stream.test.images), record.predicted[step] >= 0
        probabilities = probabilities[:, model.classes_.searchsorted(model.values)]  # in the stream's order
        chosen = probabilities[scored, record.predicted[step, scored]]
        np.testing.assert_allclose(
            chosen, probabilities[scored].max(axis=1), rtol=1e-4
        )  # near-ties may fall either way
        assert scored[stream.test_tasks <= step].all()
    np.testing.assert_allclose(record.confidence, probabilities.max(axis=1), atol=1e-4)
    for metric, value in record.accuracies.items():
        assert contributions(record, metric).mean() == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("benchmark", ["digits-parity", "digits-styles"])
@pytest.mark.parametrize("method", ["lda", "rail", "zscl", "icarl", "moe-adapters"])
def test_rivals_run_on_the_other_kinds_of_stream(quick, benchmark, method):
    record = run(benchmark, method, profile="demo", **quick)
    assert (record.predicted >= 0).all() and all(0 <= value <= 100 for value in record.accuracies.values())


def test_the_paper_profile_trains_from_augmented_pixels(tiny_clip, colours):
    options = {"profile": "paper", "backbone": tiny_clip, "steps": 2}
    variants = [run(colours, **options, **change) for change in ({}, {"augment": False}, {"transform": "isl"})]
    assert (variants[0].settings.depth, variants[0].settings.covariance) == (12, "ridge")
    assert len({record.votes[1].logits.tobytes() for record in variants}) == 3
    assert not tables.is_full_scale(variants[0], "cifar100 10")


def test_a_finished_run_is_loaded_and_zeta_costs_nothing(quick, colours, monkeypatch):
    first = run(colours, **quick)
    monkeypatch.setattr(loop, "execute", None)
    assert np.array_equal(run(colours, **quick).scores(), first.scores())
    assert not np.array_equal(run(colours, zeta=1.0, **quick).scores(), first.scores())


def test_a_damaged_record_is_made_again(quick, colours):
    first = run(colours, **quick)
    (file,) = cache_folder("runs").glob("*/step-001.npz")
    file.write_bytes(file.read_bytes()[:200])
    assert np.array_equal(run(colours, **quick).scores(), first.scores())


def test_a_killed_run_resumes_and_ends_like_an_unbroken_one(quick, colours, monkeypatch, tmp_path):
    settings = quick | {"iterations": 150}
    with subprocess.Popen(command("run", colours, "--method=moe-released", **settings)) as process:
        folder = wait_for_a_checkpoint(process)
        process.kill()
    first_step = folder / "step-000.npz"
    written = first_step.stat().st_mtime_ns
    assert not first_step.with_name("record.json").exists()
    resumed = run(colours, **settings)
    assert first_step.stat().st_mtime_ns == written
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "another"))
    assert np.array_equal(resumed.scores(), run(colours, **settings).scores())


def test_json_is_all_that_reaches_stdout(quick, colours):
    result = json.loads(cli("run", colours, "--json", "--seed=3", **quick).stdout)
    assert result["last"] == pytest.approx(np.mean(result["matrix"][-1]))
    assert (result["settings"]["method"], result["settings"]["seed"]) == ("moe-plus", 3) and result["versions"]["torch"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "cifar10"], "Did you mean 'cifar100'"),
        (["run", "digits", "--set=tau=1"], "Unknown setting 'tau'"),
        (["run", "digits", "--set=depth"], "KEY=VALUE"),
        (["run", "digits", "--method=moe-plu"], "Did you mean 'moe-plus'"),
        (["reproduce", "cil", "--set=method=moe"], "option of its own"),
        (["reproduce", "cil", "--set=strems=digits"], "Did you mean 'streams'"),
        (["reproduce", "cill"], "Did you mean 'cil'"),
    ],
)
def test_mistakes_stop_with_one_line(arguments, message):
    result = cli(*arguments)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@needs_data
def test_real_clip_learns_real_images():
    options = {"data": DATA, "steps": 2, "shots": 16, "test_shots": 12}
    last = {
        method: run("eurosat", method, **options).metrics["last"]
        for method in ("zero-shot", "moe-released", "moe-plus")
    }
    assert 25 < last["zero-shot"] < min(last["moe-released"], last["moe-plus"]) - 15


def test_the_benchmark_times_whole_runs_on_a_cache_of_its_own(quick, colours):
    table = speed.whole_runs(job(colours, **quick))
    assert table.run.tolist() == ["from a cold cache", "another seed"] and not cache_folder("runs").exists()
    assert table["last"][0] == pytest.approx(run(colours, "moe-released", **quick).metrics["last"], abs=0.06)

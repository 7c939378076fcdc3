"""Long runs: batches in parts, a kill within a task, and stopping early."""

import numpy as np
import pytest
import torch
from conftest import TASKS, swatches

from moecl_nb.backbone import inputs, journal
from moecl_nb.backbone.tower import Tower
from moecl_nb.files import cache_folder
from moecl_nb.learning.learner import Learner
from moecl_nb.runs.job import Job, run
from moecl_nb.runs.methods import learner_class


@pytest.mark.parametrize("method", ["moe", "lwf", "dia"])
def test_a_batch_in_parts_takes_the_whole_batchs_step(quick, monkeypatch, method):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)
    monkeypatch.setattr("moecl_nb.learning.training.adamw", lambda tensors, lr: torch.optim.SGD(tensors, 0.1))
    answers = []
    for tokens, iterations in [(1600, 3), (25, 3), (1600, 2)]:  # 25 tokens are 5 images
        monkeypatch.setattr(inputs, "PASS_TOKENS", tokens)
        model = learner_class(method)(method, **quick | {"depth": 12, "iterations": iterations})
        model.partial_fit(*swatches(TASKS[0])).partial_fit(*swatches(TASKS[1]))
        answers.append(np.log(model.predict_proba(swatches(TASKS[1], 2, seed=1)[0])))
    whole, in_parts, a_step_short = answers
    assert np.abs(in_parts - whole).max() < 0.01 * np.abs(a_step_short - whole).max()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("method", ["moe-released", "moe-plus", "zscl", "icarl", "moe-adapters", "dia"])
def test_a_run_killed_again_and_again_within_tasks_ends_like_an_unbroken_one(
    quick, colours, monkeypatch, tmp_path, method
):
    settings = quick | {"depth": 7, "augment": True, "iterations": 3, "batch_size": 8, "steps": 2, "experts": 3}
    settings |= {"reference": "sample-photos", "consolidation": 0.1, "memory": 8, "patches": 2}
    monkeypatch.setattr(inputs, "PASS_TOKENS", 25)
    monkeypatch.setattr(journal, "INTERVAL", 0)
    trunk, passes, limit = Tower.trunk, [], None

    def counted(self, batch, end=None):
        if end is None:
            if len(passes) == limit:
                raise Killed
            passes.append(len(batch))
        return trunk(self, batch, end)

    monkeypatch.setattr(Tower, "trunk", counted)
    unbroken, needed = run(colours, method, **settings), len(passes)
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "another"))
    passes.clear()
    for limit in range(7, 2 * needed, 7):  # noqa: B007  (fewer passes than any task takes)
        try:
            resumed = run(colours, method, **settings)
            break
        except Killed:
            continue
    assert needed > 21 and not list(cache_folder("runs").glob("*/journal"))
    for ours, expected in zip(resumed.steps, unbroken.steps, strict=True):
        np.testing.assert_equal(ours | {"seconds": 0}, expected | {"seconds": 0})


@pytest.mark.parametrize("benchmark", ["digits", "digits-parity", "digits-styles"])
@pytest.mark.parametrize("method", ["moe-released", "moe-plus"])
def test_stopping_early_and_going_on_trains_each_task_once(quick, monkeypatch, tmp_path, benchmark, method):
    settings, learn, learned = quick | {"shots": 6, "test_shots": 4}, Learner.learn, []
    options = settings | {"profile": "demo"}
    whole = run(benchmark, method, **options)
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(Learner, "learn", lambda self, task: learned.append(task) or learn(self, task))
    for stop in (2, 1, 3, 99):
        record, tasks = run(benchmark, method, stop_after=stop, **options), min(stop, len(whole.steps))
        about, job = record.describe(), Job(benchmark, None, method, "demo", None, settings | {"stop_after": stop})
        assert job.file().exists()
        assert (about["tasks"], about["test_images"]) == (tasks, whole.sizes[:tasks].sum())
        np.testing.assert_allclose(np.tril(record.matrix), np.tril(whole.matrix[:tasks, :tasks]))
        assert all(0 <= value <= 100 for value in record.accuracies.values())
    assert record.metrics == whole.metrics and len(learned) == len(whole.steps)

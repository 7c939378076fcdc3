"""The links of the temperature's mechanism, as the cells of notebook 06 compute them."""

import numpy as np
import pytest
from conftest import COLOURS, cells, write_classes

from moecl_nb import ExpertMixture
from moecl_nb.runs.job import run


@pytest.fixture
def notebook():
    return cells("temperature", "definitions")


@pytest.fixture
def record(tmp_path, quick):
    """A run whose test images are its training images."""
    for split in ("train", "test"):
        write_classes(tmp_path / "twins" / split, COLOURS, 8)
    return run(tmp_path / "twins", steps=3, percentile=70, **quick)


def test_a_training_image_would_be_flagged_just_if_it_was(notebook, record):
    flagged, sure = notebook["would_be_flagged"](record), notebook["own_confidence"](record)
    tasks = record.stream.test_tasks
    assert not flagged[tasks == 0].any()
    for t, step in enumerate(record.steps[1:], 1):
        was = step["flags"].any(axis=0)
        assert 0 < was.sum() < len(was)
        np.testing.assert_allclose(np.sort(sure[flagged & (tasks == t)]), np.sort(step["own_confidence"][was]), 1e-4)


def test_votes_and_winners_are_the_models_own(notebook, record):
    model, stream = ExpertMixture(**record.settings.model_dump()), record.stream
    for task in stream.tasks:
        model.learn(task)
    assert np.array_equal(notebook["winner"](record) + 1, model.decide(stream.test.images).expert)
    table = model.explain(stream.test.images)
    own = table[table.expert == stream.test_tasks[table.image] + 1]
    np.testing.assert_allclose(notebook["own_vote"](record), own.probability, rtol=1e-4)


def test_the_gap_is_taken_on_what_the_previous_expert_flagged(notebook, record):
    by_hand = [
        100 * (step["own_confidence"][i] - step["earlier_confidence"][t - 1, i])
        for t, step in enumerate(record.steps[1:], 1)
        for i in np.flatnonzero(step["flags"][t - 1])
    ]
    gaps = notebook["gaps"](record)
    np.testing.assert_allclose(gaps[~np.isnan(gaps)], by_hand, atol=1e-4)


def test_a_change_is_taken_on_the_flagged_images_or_on_the_other_later_ones(notebook, record):
    flagged, other = notebook["would_be_flagged"](record), record.reweighted(zeta=1.0)

    def measure(run):
        return (run is record) * np.where(flagged, 0.03, -0.01 * (run.stream.test_tasks > 0))

    assert notebook["change"](measure, [record], [other]).value == pytest.approx(3)
    assert notebook["change"](measure, [record], [other], flagged=False).value == pytest.approx(-1)


def test_flags_get_no_credit_for_falling_on_a_hard_task(notebook):
    tasks = np.repeat([1, 2], 10)
    flagged = np.r_[np.arange(10) < 2, np.arange(10) < 8]
    lost = np.r_[np.zeros(10, bool), np.arange(10) % 2 == 0]  # half of the second task, flagged or not
    assert lost[flagged].mean() > lost[~flagged].mean()
    assert notebook["excess"](lost, flagged, tasks) == pytest.approx(0)
    assert notebook["excess"](lost | (flagged & (tasks == 1)), flagged, tasks) == pytest.approx(20)

"""Metrics against the authors' published logs, and the statistics behind the verdicts."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA
from scipy import stats

from moecl_nb.errors import InputError
from moecl_nb.runs import metrics
from moecl_nb.study.claims import bootstrap
from moecl_nb.study.published import NUMBERS

# Quoted from alforhad/MoE-Confidence: CIFAR-100 in 10 steps.
PUBLISHED = [
    [98.3],
    [96.7, 93.7],
    [92.4, 92.0, 85.9],
    [89.7, 91.3, 82.5, 85.1],
    [86.1, 90.2, 79.6, 84.8, 89.6],
    [85.2, 87.3, 78.0, 83.6, 89.2, 92.2],
    [84.2, 86.9, 76.3, 80.7, 88.7, 91.6, 77.9],
    [83.6, 86.1, 75.3, 80.2, 85.4, 91.1, 77.3, 86.0],
    [83.4, 85.4, 73.3, 79.3, 83.4, 90.7, 77.0, 85.2, 85.6],
    [82.1, 82.1, 63.0, 78.0, 82.5, 89.6, 76.1, 85.0, 84.4, 83.2],
]
LOGS = Path(DATA or ".").parent / "paper" / "author_logs.json"


def square(rows):
    return np.array([[*row, *[np.nan] * (len(rows) - len(row))] for row in rows])


def test_the_published_avg_and_last():
    assert metrics.summarise("cil", square(PUBLISHED), np.full(10, 1000)) == pytest.approx(
        {"avg": 87.28, "last": 80.6}, abs=0.006
    )


@pytest.mark.skipif(not LOGS.exists(), reason="the authors' logs are not beside MOECL_DATA")
@pytest.mark.parametrize(
    ("log", "stream", "kind"),
    [
        *(
            (f"breeds_entity{n}_steps{k}", f"entity{n} {k}", "subpopulation")
            for n, ks in [(13, (5, 10, 13)), (30, (4, 8, 15))]
            for k in ks
        ),
        *((f"tinyimagenet_first100_inc{100 // k}", f"tiny-imagenet {k}", "cil") for k in (5, 10, 20)),
        ("xtail", "xtail 11", "cross-domain"),
    ],
)
def test_the_other_published_metrics(log, stream, kind):
    matrix = square(json.loads(LOGS.read_bytes())[log]["matrix"])
    ours = metrics.summarise(kind, matrix, np.array([len(matrix) - 1] + [1] * (len(matrix) - 1)))
    published = NUMBERS[stream]["moe-released"]
    assert {name: ours[name] for name in published} == pytest.approx(published, abs=0.02)


def test_metrics_by_hand():
    matrix, sizes = np.array([[90.0, 10, 20], [80, 70, 30], [60, 50, 40]]), np.array([2, 1, 1])
    assert metrics.summarise("cil", matrix, sizes) == pytest.approx({"avg": (90 + 230 / 3 + 52.5) / 3, "last": 52.5})
    assert metrics.summarise("subpopulation", matrix, sizes) == pytest.approx(
        {"seen": 215 / 3, "unseen": 22.5, "all": 50}
    )
    assert metrics.summarise("cross-domain", matrix, sizes) == pytest.approx(
        {"transfer": 17.5, "average": 50, "last": 50}
    )


def test_an_incomplete_matrix_is_refused():
    with pytest.raises(InputError, match="incomplete"):
        metrics.summarise("cross-domain", square(PUBLISHED), np.ones(10))


def test_calibration_error_by_hand():
    confidence, correct = np.array([0.9, 0.9, 0.9, 0.9, 0.5]), np.array([1, 1, 0, 0, 1])
    assert metrics.calibration_error(confidence, correct) == pytest.approx(100 * (0.8 * 0.4 + 0.2 * 0.5))


def test_the_bootstrap_matches_scipy_and_widens_with_seed_noise():
    values = np.random.default_rng(0).normal(1, 10, 500)
    ours, theirs = bootstrap(values, draws=4000), stats.bootstrap([values], np.mean, method="percentile", rng=0)
    assert ours[1:] == pytest.approx(tuple(theirs.confidence_interval), abs=0.08)
    seeds = bootstrap(values + np.array([[-3], [0], [3]]))
    assert seeds.value == pytest.approx(ours.value) and seeds.high - seeds.low > 2 * (ours.high - ours.low)


def test_the_bootstrap_widens_with_noise_between_class_orders():
    values = np.random.default_rng(0).normal(1, 10, (1, 4, 500)).repeat(3, axis=0)
    plain, ordered = bootstrap(values), bootstrap(values + np.reshape([-3, 0, 3], (3, 1, 1)))
    assert ordered.value == pytest.approx(plain.value) and ordered.high - ordered.low > 2 * (plain.high - plain.low)

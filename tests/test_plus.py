"""moe-plus: running statistics, the ridge map, and consulting few experts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import COLOURS, TASKS, swatches
from sklearn.linear_model import Ridge

from moecl_nb import ExpertMixture
from moecl_nb.method import plus
from moecl_nb.method.expert import Expert
from moecl_nb.method.statistics import ClassStatistics


@pytest.mark.parametrize("seed", range(5))
def test_running_statistics_equal_those_of_all_images_at_once(seed):
    rng = np.random.default_rng(seed)
    x, y = torch.tensor(rng.normal(3, 1, (90, 5))), torch.tensor(rng.permutation(90) % 4)
    running = ClassStatistics.empty(5)
    for part in np.split(np.arange(90), np.sort(rng.choice(np.arange(1, 90), 3, replace=False))):
        running = running.add(x[part], y[part], 4)
    means = torch.stack([x[y == c].mean(0) for c in range(4)])
    torch.testing.assert_close((running.means, running.scatter), (means, (x - means[y]).T @ (x - means[y])))


def test_old_classes_are_carried_by_scikit_learns_ridge():
    torch.manual_seed(0)
    old, source, groups = F.normalize(torch.randn(40, 6)), F.normalize(torch.randn(50, 6)), torch.arange(40) % 2
    target = F.normalize(source + 0.3 * source.roll(1, 1) + 0.1)
    carried = plus.Space(ClassStatistics.empty(6)).add(old, groups, 2).carried(source, target).statistics
    alpha = plus.MAP_RIDGE * ((source - source.mean(0)).square().sum().item() + plus.SPREAD) / 6
    moved = old + torch.tensor(Ridge(alpha).fit(source, target - source).predict(old))
    torch.testing.assert_close(carried, ClassStatistics.empty(6).add(moved, groups, 2), atol=1e-4, rtol=1e-4)


@pytest.fixture
def model(quick):
    model = ExpertMixture(consulted=1, **quick)
    for task in TASKS:
        model.partial_fit(*swatches(task, 40))
    return model


def test_only_the_consulted_experts_run(model, monkeypatch):
    (images, labels), seen, features = swatches(COLOURS, 5, seed=1), [], Expert.image_features
    monkeypatch.setattr(Expert, "image_features", lambda self, cut: seen.append(len(cut.tokens)) or features(self, cut))
    assert model.score(images, labels) > 0.9
    assert sum(seen) == len(images)


def test_nothing_stored_grows_with_the_images(model, quick):
    small = ExpertMixture(**quick)
    for task in TASKS:
        small.partial_fit(*swatches(task, 3))
    sizes = [[len(file) for part in m.parts().values() for file in part.values()] for m in (model, small)]
    assert sizes[0] == sizes[1]


def test_unlearned_classes_get_exactly_zero_shots_answers(quick):
    images, _ = swatches(COLOURS, 5, seed=1)
    model = ExpertMixture(**quick).add_candidates([*COLOURS, *(f"number {n}" for n in range(30))])
    before = model.predict(images)
    learned = before[0], "red"
    after = model.partial_fit(swatches(TASKS[0])[0], np.repeat(learned, 8)).predict(images)
    unlearned = ~np.isin(before, learned)
    assert 0 < unlearned.sum() < len(images)
    assert (after[unlearned] == before[unlearned]).all() and np.isin(after[~unlearned], learned).all()

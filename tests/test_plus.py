"""moe-plus: its statistics against plain formulas, its promises, and the migration of format 1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import COLOURS, TASKS, swatches
from safetensors.torch import load_file
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

from moecl_nb import ExpertMixture
from moecl_nb.method.expert import Expert
from moecl_nb.plus import statistics
from moecl_nb.plus.statistics import Statistics

FORMAT_1 = Path(__file__).with_name("format-1")


def clouds(counts, seed, width=5):
    """Correlated features (images, 3 summaries, width) around a centre for each class."""
    rng, targets = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    mixing, centres = rng.normal(size=(3 * width, 3 * width)), 3 * rng.normal(size=(len(counts), 3 * width))
    features = rng.normal(size=(len(targets), 3 * width)) @ mixing + centres[targets]
    return torch.tensor(features).half().view(-1, 3, width), torch.tensor(targets)


def learned(features, targets, tasks):
    kept = Statistics.empty(features[0].numel())
    for images in tasks:
        classes, own = targets[images].unique(return_inverse=True)
        kept = kept.after(features[images], own, classes)
    return kept


@pytest.mark.parametrize("classes", [2, 6, 20])  # the last has more classes than features
@pytest.mark.parametrize("returning", [False, True])
def test_the_ridge_head_is_scikit_learns_least_squares(monkeypatch, classes, returning):
    monkeypatch.setattr(statistics, "RIDGE_PRIOR", 0)
    monkeypatch.setattr(statistics, "BETWEEN", 1)
    features, targets = clouds([400] * classes, classes)
    tasks = torch.arange(len(targets)).view(-1, 2).T if returning else torch.arange(len(targets)).chunk(2)
    kept, flat = learned(features, targets, tasks), features.flatten(1).double()
    expected = Ridge(0).fit(flat, F.one_hot(targets)).predict(flat) - 1 / classes
    np.testing.assert_allclose(kept.ridge(features), expected[:, kept.groups.classes], atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_distances_are_scipys_under_the_shrunk_covariance_and_a_groups_own_directions(monkeypatch, seed):
    monkeypatch.setattr(statistics, "SCALE_PRIOR", 0)
    features, targets = clouds([48, 48, 48], seed)
    kept, near = learned(features, targets, [torch.arange(len(targets))]), features[:, :2].flatten(1).double().numpy()
    means = near.reshape(3, 48, -1).mean(1)
    own = [deviations.T @ deviations for deviations in (near - means[targets]).reshape(3, 48, -1)]
    shared, prior = sum(own) / 141, statistics.NEAR_PRIOR
    shared = (141 * shared + prior * np.diag(np.diag(shared))) / (141 + prior)
    for g in range(3):  # 48 images earn all ten directions
        inverse = np.linalg.inv(shared + own[g] / (48 + statistics.SHAPE_PRIOR))
        expected = cdist(near, means[g, None], "mahalanobis", VI=inverse)[:, 0] ** 2
        np.testing.assert_allclose(kept.distances(features)[:, g], expected, rtol=0.02)


def test_cosines_are_those_of_scikit_learns_whitened_projections(monkeypatch):
    monkeypatch.setattr(statistics, "ANGLE_PRIOR", 0)
    (features, targets), projection = clouds([30, 30, 30], 0), torch.eye(5)[:, :3] + 0.3
    embedded = (features[:, 0].float() @ projection).numpy()
    means = embedded.reshape(3, 30, -1).mean(1)
    whiten = PCA(whiten=True).fit(embedded - means[targets]).transform
    expected = cosine_similarity(whiten(embedded - means.mean(0)), whiten(means - means.mean(0)))
    np.testing.assert_allclose(
        learned(features, targets, [slice(None)]).cosines(features, projection), expected, atol=0.01
    )


def test_a_class_a_hundred_times_larger_has_ten_times_the_say_in_the_covariance():
    features = torch.randn(40_400, 1, 2, generator=torch.Generator().manual_seed(0))
    targets = (torch.arange(40_400) >= 40_000).long()
    features[:, 0] *= F.one_hot(targets)  # each class varies along its own axis
    large, small = learned(features.half(), targets, [slice(None)]).scatter.diagonal()
    assert large / small == pytest.approx(10, rel=0.2)


@pytest.fixture
def model(quick):
    model = ExpertMixture(consulted=1, **quick)
    for task in TASKS:
        model.partial_fit(*swatches(task, 40))
    return model


def test_only_the_consulted_experts_run(model, monkeypatch):
    (images, labels), seen, embed = swatches(COLOURS, 5, seed=1), [], Expert.embed_images
    monkeypatch.setattr(Expert, "embed_images", lambda self, cut: seen.append(len(cut.tokens)) or embed(self, cut))
    assert model.score(images, labels) > 0.9
    assert sum(seen) == len(images)


def test_nothing_stored_grows_with_the_images_and_no_task_ever_changes(model, quick):
    small = ExpertMixture(**quick)
    for task in TASKS:
        small.partial_fit(*swatches(task, 3))
    sizes = [[len(file) for part in m.parts().values() for file in part.values()] for m in (model, small)]
    assert sizes[0] == sizes[1]
    before, after = model.parts(), model.partial_fit(*swatches(TASKS[0], seed=2)).parts()
    assert [name for name in before if before[name] != after[name]] == ["scatter"]


def test_statistics_are_of_the_centre_crop_whatever_the_expert_trains_on(quick):
    plain, augmented = (ExpertMixture(augment=on, **quick).partial_fit(*swatches(TASKS[0])) for on in (False, True))
    assert plain.parts()["expert-1"] != augmented.parts()["expert-1"]
    assert torch.equal(plain.rule_.statistics.scatter, augmented.rule_.statistics.scatter)


def test_a_balanced_loss_keeps_an_expert_from_learning_the_classes_sizes(quick):
    images, shares = swatches(["red"], 42)[0], []
    for balance in (False, True):  # the two classes look alike, so only their sizes could be learned
        settings = quick | {"balance": balance, "iterations": 40, "batch_size": 42, "lr": 1e-2}
        model = ExpertMixture("moe", smoothing=0, **settings).partial_fit(images, ["large"] * 40 + ["small"] * 2)
        shares.append(model.predict_proba(swatches(["red"], 20, seed=1)[0])[:, 0].mean())
    assert shares[0] > 0.9 and 0.3 < shares[1] < 0.75


def test_unlearned_classes_get_exactly_zero_shots_answers(quick):
    images, _ = swatches(COLOURS, 5, seed=1)
    model = ExpertMixture(**quick).add_candidates([*COLOURS, *(f"number {n}" for n in range(30))])
    before = model.predict(images)
    learned = before[0], "red"
    after = model.partial_fit(swatches(TASKS[0])[0], np.repeat(learned, 8)).predict(images)
    unlearned = ~np.isin(before, learned)
    assert 0 < unlearned.sum() < len(images)
    assert (after[unlearned] == before[unlearned]).all() and np.isin(after[~unlearned], learned).all()


@pytest.mark.parametrize("labels", [["red"], ["red", "red"], ["red", "blue"]])
def test_identical_images_give_finite_answers(quick, labels):
    model = ExpertMixture(**quick).partial_fit(swatches(["red"], 1)[0] * len(labels), labels, classes=["green"])
    assert np.isfinite(model.predict_proba(swatches(["red", "blue"], 1)[0])).all()


def test_a_model_of_format_1_opens_whole_answers_no_worse_and_goes_on(tiny_clip, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "moe-plus", tmp_path / "model")
    model = ExpertMixture.load(folder, backbone=tiny_clip, device="cpu", precision="float32")
    old = load_file(next(folder.glob("space-0-*/*")))
    torch.testing.assert_close(model.rule_.statistics.groups.means[:, 0], old["means"], atol=0, rtol=1e-3)
    for t in range(1, len(model.members_) + 1):
        assert model.parts()[f"expert-{t}"] == {file.name: file.read_bytes() for file in folder.glob(f"expert-{t}-*/*")}

    images, labels = swatches(COLOURS, 1, seed=9)
    before = model.values[np.argmax(json.loads((FORMAT_1 / "answers.json").read_bytes())["moe-plus"], axis=1)]
    assert model.score(images, labels) >= np.mean(before == labels)

    fresh = ExpertMixture(**model.settings.model_dump())
    for task in TASKS[:2]:
        fresh.partial_fit(*swatches(task))
    torch.testing.assert_close(
        model.rule_.statistics.scatter.tril(), fresh.rule_.statistics.scatter.tril(), atol=1e-4, rtol=0
    )

    model.partial_fit(*swatches(TASKS[2])).save(folder)
    assert ExpertMixture.load(folder).score(images, labels) == 1 and not list(folder.glob("space-*"))

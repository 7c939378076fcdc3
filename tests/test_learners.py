"""One conformance suite for every learner, then each baseline's defining property."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import COLOURS, TASKS, swatches
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from moecl_nb.baselines import rapf
from moecl_nb.baselines.distillation import Tops
from moecl_nb.data.tasks import Task
from moecl_nb.runs.methods import learner_class
from moecl_nb.settings import METHODS

TEST = swatches(COLOURS, 3, seed=9)
REFERENCE = Task.of(*swatches(COLOURS, 4, seed=5))
VARIANTS = [("moe-adapters", {"experts": 6}), ("dia", {"placement": "mix", "alignment": "ldc", "augment": True})]


def taught(method, settings, tasks=TASKS, count=8, model=None):
    model = model or learner_class(method)(method, **{"memory": 12} | settings)
    model.reference_data = REFERENCE
    for task in tasks:
        model.partial_fit(*swatches(task, count))
    return model


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("method", "extra"), [*((method, {}) for method in METHODS), *VARIANTS])
def test_conformance(quick, tmp_path, method, extra, depth):
    settings, images = quick | extra | {"depth": depth}, TEST[0]
    model = taught(method, settings, TASKS[:2])
    frozen = {name: tensor.clone() for name, tensor in model.encoder.model.state_dict().items()}
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", device="cpu")
    np.testing.assert_array_equal(loaded.predict_proba(images), model.predict_proba(images))

    later = [TASKS[2], ("red", "black")]  # new classes, then old ones again
    probabilities = taught(method, settings, later, model=model).predict_proba(images)
    assert probabilities.shape == (len(images), 6) and sorted(model.classes_) == sorted(COLOURS)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (model.predict(images) == model.classes_[probabilities.argmax(axis=1)]).all()
    np.testing.assert_array_equal(taught(method, settings, later, model=loaded).predict_proba(images), probabilities)
    np.testing.assert_allclose(model.predict_proba(images[4:5]), probabilities[4:5], atol=1e-3)  # whatever its batch
    assert model.add_candidates(["purple"]).predict_proba(images).shape == (len(images), 7)
    assert model.costs()["keeps_images"] == (method in ("icarl", "proof", "clap4clip"))
    assert all(torch.equal(tensor, frozen[name]) for name, tensor in model.encoder.model.state_dict().items())


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_repeats_exactly_and_another_differs(quick, method):
    first, again, other = (taught(method, quick | {"seed": s}, TASKS[:2], 12).predict_proba(TEST[0]) for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.array_equal(first, other) != ("seed" in learner_class(method)(method).reads)


def all_seen(model, tasks):
    images, labels = (sum(parts, []) for parts in zip(*map(swatches, tasks), strict=True))
    return model.inputs(images).frozen, [model.values.tolist().index(label) for label in labels]


def test_streaming_lda_equals_scikit_learns(quick):
    tasks = [*TASKS, *TASKS]
    model = taught("lda", quick, tasks)
    features, targets = all_seen(model, tasks)
    batch = LinearDiscriminantAnalysis("lsqr", shrinkage=model.settings.shrinkage).fit(
        F.normalize(features).double(), targets
    )
    test = model.inputs(TEST[0])
    expected = batch.decision_function(F.normalize(test.frozen).double())
    np.testing.assert_allclose(model.scores(test) + np.log(1 / 6), expected, rtol=1e-3)


def test_rails_recursion_equals_batch_ridge(quick):
    model = taught("rail", quick | {"rank": 64})
    features, targets = all_seen(model, TASKS)
    batch = Ridge(model.settings.ridge, fit_intercept=False).fit(model.features(features), np.eye(6)[targets])
    np.testing.assert_allclose(model.state_["weights"], batch.coef_.T, atol=1e-4)


@pytest.mark.parametrize("method", ["lwf", "lwf-vr", "icarl", "zscl"])
def test_distillation_reduces_drift_from_the_teacher(quick, method):
    def drift(weight):
        model = taught(method, quick | {"lr": 1e-3, "iterations": 30}, TASKS[:1])
        inputs = model.inputs(
            {"icarl": swatches(TASKS[0])[0], "zscl": REFERENCE.images}.get(method, swatches(TASKS[1])[0])
        )
        teacher = Tops(model.encoder) if method == "zscl" else model.restored(Tops(model.encoder))
        model.set_params(distillation=weight)
        student = taught(method, quick, TASKS[1:2], model=model).restored(Tops(model.encoder))
        return 1 - F.cosine_similarity(*inputs.apply(teacher.embed, student.embed)).mean()

    assert drift(50) < 0.8 * drift(0)


def test_icarl_shares_its_memory_between_tasks(quick):
    assert np.bincount(taught("icarl", quick).kept_images()[1]).tolist() == [4, 4, 4]


def test_frozen_experts_of_moe_adapters_never_move(quick):
    model = taught("moe-adapters", quick | {"experts": 6}, TASKS[:1])
    frozen, before = model.state_["frozen"][0], model.state_
    after = taught("moe-adapters", quick, TASKS[1:], model=model).state_
    moved = (before["network.image.0.up"] != after["network.image.0.up"]).flatten(1).any(1)
    assert frozen.sum() == 2 and moved.tolist() == (~frozen).tolist()
    assert torch.equal(before["network.image.0.routers.0"], after["network.image.0.routers.0"])


def test_rapf_stores_each_classs_covariance_and_fuses_by_its_formula(quick):
    model = taught("rapf", quick, TASKS[:1])
    features, targets = all_seen(model, TASKS[:1])
    factor = model.state_["factor.0"]
    np.testing.assert_allclose(factor.T @ factor, np.cov(features[np.equal(targets, 0)].T), atol=1e-6)
    old, new = np.random.default_rng(0).normal(size=(2, 5, 5))
    basis = np.linalg.svd(old)[0]
    change = np.abs(basis.T @ (new - old))
    mask = np.minimum(1, change / change.max() + 0.6)
    np.testing.assert_allclose(
        rapf.fuse(torch.tensor(old), torch.tensor(new)), basis @ (mask * (basis.T @ new) + (1 - mask) * (basis.T @ old))
    )


def test_clap4clip_keeps_a_balanced_memory_and_a_head_for_each_task(quick):
    model = taught("clap4clip", quick)
    assert np.bincount(model.kept_images()[1]).tolist() == [2] * 6
    assert sum(name.startswith("network.heads") and name.endswith("weight") for name in model.state_) == 3

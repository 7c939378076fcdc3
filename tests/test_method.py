"""The paper's equations against plain NumPy and SciPy, and the promises of isolated experts."""

import gc

import numpy as np
import pytest
import torch
from conftest import COLOURS, TASKS, swatches
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.covariance import LedoitWolf

from moecl_nb import ExpertMixture
from moecl_nb.errors import InputError, TrainingError
from moecl_nb.learning import learner, training
from moecl_nb.method import temperature, weighting
from moecl_nb.method.expert import Expert
from moecl_nb.method.weighting import Gaussians, reach
from moecl_nb.settings import Settings

rng = np.random.default_rng(0)


def test_eq_3_flags_each_experts_top_tenth():
    confidence = rng.random((4, 200))
    for row, flags in zip(confidence, temperature.flag(confidence, 90), strict=True):
        assert set(np.flatnonzero(flags)) == set(np.argsort(row)[-20:])


@pytest.mark.parametrize("form", ["loss", "logit"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_eq_4(form, smoothing):
    logits, targets, flagged = 5 * rng.normal(size=(30, 4)), rng.integers(4, size=30), rng.random(30) < 0.3
    tau, wanted = np.where(flagged, 0.7, 1.3), np.eye(4)[targets] * (1 - smoothing) + smoothing / 4
    if form == "loss":
        expected = np.mean(-(wanted * log_softmax(logits, axis=1)).sum(1) / tau)
    else:
        expected = np.mean(-(wanted * log_softmax(logits / tau[:, None], axis=1)).sum(1))
    settings = Settings(temperature=form, smoothing=smoothing, tau_lb=0.7, tau_ub=1.3)
    tensors = map(torch.tensor, (logits, targets, temperature.temperatures(flagged, settings)))
    assert temperature.tempered_loss(*tensors, settings).item() == pytest.approx(expected)


@pytest.mark.parametrize("count", [12, 300])
@pytest.mark.parametrize("covariance", ["ridge", "ledoit-wolf"])
def test_eq_7_with_more_and_fewer_images_than_dimensions(count, covariance):
    shape = rng.normal(size=(20, 20))
    train, test = (torch.tensor(rng.normal(size=(n, 20)) @ shape).float() for n in (count, 9))
    x = train.double().numpy()
    sigma = np.cov(x.T) + 1e-6 * np.eye(20) if covariance == "ridge" else LedoitWolf().fit(x).covariance_
    expected = cdist(test, x.mean(0)[None], "mahalanobis", VI=np.linalg.inv(sigma))[:, 0]
    ours = Gaussians.fit(train, torch.zeros(count), Settings(covariance=covariance)).distance(test)
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_the_reach_covers_new_images_where_a_fits_own_distances_do_not():
    train, test = torch.tensor(rng.normal(size=(2, 100, 64))).float()
    settings, targets = Settings(covariance="ridge"), torch.zeros(100)
    gaussian = Gaussians.fit(train, targets, settings)
    assert (gaussian.distance(test) <= gaussian.distance(train).quantile(0.99)).float().mean() < 0.3
    assert (gaussian.distance(test) <= reach(train, targets, settings)).float().mean() > 0.95


def votes_of(logits, distances, classes):
    parts = zip(logits, distances, map(np.array, classes), strict=True)
    return [weighting.Vote(own, z[:, own], logsumexp(z, 1, keepdims=True), d, np.array(25.0)) for z, d, own in parts]


def test_eq_8():
    logits, distances = 3 * rng.normal(size=(3, 40, 6)), rng.uniform(15, 40, (3, 40))
    weights = softmax(1 / (0.01 * (distances + 1e-6)), axis=0)
    expected = np.hstack([weights[t, :, None] * softmax(logits[t], axis=1)[:, 2 * t : 2 * t + 2] for t in range(3)])
    scores = weighting.mix(
        votes_of(logits, distances, [[0, 1], [2, 3], [4, 5]]), 6, weighting.log_weights(distances, 0.01)
    )
    np.testing.assert_allclose(np.exp(scores), expected, rtol=1e-5)
    scores = weighting.mix(votes_of(logits, distances, [range(6)] * 3), 6, weighting.log_weights(distances, 0.01))
    np.testing.assert_allclose(np.exp(scores), (weights[..., None] * softmax(logits, axis=2)).max(0), rtol=1e-5)


def test_both_rules_for_unlearned_classes():
    votes, frozen = (
        votes_of(rng.normal(size=(1, 2, 4)), [np.array([20.0, 30.0])], [[0, 1]]),
        np.log(rng.dirichlet([1] * 4, 2)),
    )
    learned, alone = votes[0].log_probabilities(), np.zeros((1, 2))
    np.testing.assert_allclose(
        weighting.mix(votes, 4, alone, frozen=frozen), np.hstack([learned, frozen[:, 2:]]), rtol=1e-6
    )
    expected = [[*learned[0], -np.inf, -np.inf], frozen[1]]
    np.testing.assert_allclose(weighting.mix(votes, 4, alone, frozen=frozen, fallback="distance"), expected, rtol=1e-6)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_two_phases_see_each_image_once_with_flagged_ones_last_at_the_peak_rate(share):
    flagged = rng.random(100) < share
    batches, rates = temperature.two_phase(flagged, Settings(batch_size=8, warmup=3), rng)
    order = np.concatenate(batches)
    assert sorted(order) == list(range(100))
    assert flagged[order].tolist() == sorted(flagged)
    assert all(rate == 1 for batch, rate in zip(batches, rates, strict=True) if flagged[batch].any())
    assert len(temperature.two_phase(flagged, Settings(iterations=7), rng).batches) == 7


def test_the_schedule_is_the_authors():
    expected = [(k + 1) / 30 if k < 30 else (1 + np.cos(np.pi * (k - 30) / 10)) / 2 for k in range(40)]
    assert training.cosine(40, 30) == pytest.approx(expected)
    assert training.cosine(1, 30) == [1]


@pytest.mark.parametrize("method", ["moe", "moe-released"])
def test_every_adapter_tensor_gets_a_gradient_and_nothing_older_moves(quick, method):
    model = ExpertMixture(method, depth=3, **quick).partial_fit(*swatches(TASKS[0]))
    backbone = {name: tensor.clone() for name, tensor in model.encoder.model.state_dict().items()}
    first = model.parts()["expert-1"]
    model.partial_fit(*swatches(TASKS[1]))
    assert model.parts()["expert-1"] == first
    assert all(torch.equal(tensor, backbone[name]) for name, tensor in model.encoder.model.state_dict().items())
    assert not any(tensor.requires_grad for tensor in model.encoder.model.parameters())

    expert = Expert(model.encoder, model.settings)
    expert.assign(model.members_[1].expert.tensors())
    (batch,) = model.inputs(swatches(COLOURS, 1)[0]).batches([np.arange(6)])
    expert(batch, model.prompts()).log_softmax(1)[:, 0].sum().backward()
    assert len(expert.tensors()) == 24
    assert all(tensor.grad.abs().sum() > 0 for tensor in expert.tensors().values())


def test_temperature_reaches_only_tasks_with_flags(quick):
    models = [ExpertMixture("moe", tau_lb=tau, **quick) for tau in (1.0, 0.3)]
    for model in models:
        model.partial_fit(*swatches(TASKS[0])).partial_fit(*swatches(TASKS[1], 10))
    assert models[0].flags_.flags.sum() == 2
    assert [a == b for a, b in zip(*(model.parts().values() for model in models), strict=True)] == [True, False]


def test_the_breeds_rule_flags_only_mistakes(quick):
    flags = {}
    for rule in ("confident", "confident-wrong"):
        model = ExpertMixture("moe", flag=rule, percentile=0, **quick | {"iterations": 40}).partial_fit(
            *swatches(TASKS[0])
        )
        images, labels = swatches(TASKS[0], seed=1)
        flags[rule] = model.partial_fit(images, ["green", *labels[1:]]).flags_.flags[0]
    assert flags["confident"].all()
    assert np.flatnonzero(flags["confident-wrong"]).tolist() == [0]


@pytest.mark.parametrize("method", ExpertMixture.methods)
def test_explain_and_decide_agree_with_predict(quick, method):
    model, (images, _) = ExpertMixture(method, **quick), swatches(COLOURS, 2, seed=1)
    for task in TASKS:
        model.partial_fit(*swatches(task))
    table, decided = model.explain(images), model.decide(images)
    winners = table.loc[table.groupby("image").score.idxmax()]
    assert winners.best_class.tolist() == decided.label.tolist() == model.predict(images).tolist()
    assert winners.expert.tolist() == decided.expert.tolist()
    np.testing.assert_allclose(table.groupby("image").weight.sum(), 1, rtol=1e-5)
    np.testing.assert_allclose(decided.confidence, model.predict_proba(images).max(axis=1))


@pytest.mark.parametrize("method", ExpertMixture.methods)
def test_a_lone_image_of_a_lone_class_is_a_task(quick, method):
    model = ExpertMixture(method, **quick).partial_fit(*swatches(["red"], 1)).partial_fit(*swatches(["blue"], 2))
    (batch,) = model.inputs(swatches(["red"], 1)[0]).batches([np.arange(1)])
    torch.testing.assert_close(model.members_[0].expert.embed_images(batch), model.encoder.image.top(batch))
    nearest = model.explain(swatches(["red", "blue"], 1, seed=1)[0]).sort_values("distance").groupby("image").first()
    assert nearest.expert.tolist() == [1, 2]


def test_equal_names_from_two_domains_stay_apart(quick):
    model = ExpertMixture(**quick).partial_fit(*swatches(TASKS[0]), domain="paint")
    model.partial_fit(*swatches(TASKS[0]), domain="light", template="{x} {} light").add_candidates(["deep_blue"])
    assert model.classes_.tolist() == ["deep_blue", "light/green", "light/red", "paint/green", "paint/red"]
    assert [label.prompt for label in model.labels_[3:]] == ["{x} red light", "a photo of a deep blue."]


def test_a_failed_task_is_named_and_leaves_no_trace(quick):
    model = ExpertMixture("moe-released", tau_lb=1e-40, **quick).partial_fit(*swatches(TASKS[0]))
    with pytest.raises(TrainingError, match="Task 2: the loss is nan at step .* Lower lr"):
        model.partial_fit(*swatches(TASKS[1]))
    assert (len(model.members_), model.classes_.tolist()) == (1, ["green", "red"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ExpertMixture(dept=2), "Unknown setting 'dept'. Did you mean 'depth'"),
        (lambda m: ExpertMixture(depth=0).settings, "depth=0"),
        (lambda m: ExpertMixture(zeta=float("nan")).fit(*swatches(["red"])), "zeta"),
        (lambda m: ExpertMixture(template="no slot").settings, "where the class name goes"),
        (lambda m: ExpertMixture(backbone="ViT-B-33").encoder, "Unknown backbone"),
        (lambda m: m.predict(swatches(["red"])[0]), "Call fit or partial_fit first"),
        (lambda m: m.partial_fit(swatches(["red"], 2)[0], ["red", " "]), "Labels must be class names"),
        (lambda m: m.partial_fit(swatches(["red"], 2)[0], ["red"]), "got 2 and 1"),
        (lambda m: m.partial_fit(swatches(["red"], 1)[0], ["very " * 80 + "red"]), "very red.*Shorten"),
        (lambda m: m.add_candidates(map(str, range(20_001))), "at most 20,000"),
    ],
)
def test_bad_input_names_its_cause(quick, call, message):
    with pytest.raises(InputError, match=message):
        call(ExpertMixture(**quick))


@pytest.mark.parametrize("method", ["moe-released", "moe-plus"])
def test_over_50_tasks_memory_grows_only_by_what_is_stored(quick, method, monkeypatch):
    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))

    model, images, start = ExpertMixture(method, **quick | {"iterations": 2}), swatches(TASKS[0], 20)[0], None
    for task in range(50):
        model.partial_fit(images, [f"class {task} {i % 2}" for i in range(40)])
        start = start or live_bytes()
    assert live_bytes() - start < 1.2 * sum(len(file) for part in model.parts().values() for file in part.values())
    monkeypatch.setattr(learner, "MAX_TASKS", 50)
    with pytest.raises(InputError, match="at most 50 tasks"):
        model.partial_fit(*swatches(TASKS[1]))

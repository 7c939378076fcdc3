"""The Laplace posterior, as the cells of notebook 07 compute it."""

import numpy as np
import pytest
import torch
from conftest import COLOURS, TASKS, cells, prepare, swatches
from scipy.stats import multivariate_normal
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from moecl_nb import ExpertMixture
from moecl_nb.runs.fingerprint import fingerprint


@pytest.fixture
def notebook():
    return cells("variance", "definitions")


@pytest.mark.parametrize("depth", [1, 2])
def test_the_delta_method_agrees_with_sampling_and_the_curvature_with_autograd(notebook, quick, depth):
    torch.manual_seed(0)
    model = ExpertMixture("moe-released", depth=depth, **quick).partial_fit(*swatches([*TASKS[0], "blue"]))
    expert, prompts = model.members_[0].expert, model.prompts()
    (images,) = model.inputs(swatches(COLOURS, 1)[0]).batches([np.arange(6)])
    counts = 1e3 * torch.tensor([[1.0] * 6, [1.0] * 3 + [3.0] * 3])
    curvatures, slopes = notebook["derivatives"](expert, images, prompts, counts)

    parameters = list(expert.requires_grad_().parameters())
    log_p, fisher = expert(images, prompts).log_softmax(1), 0
    for (i, _), value in zip(np.ndindex(log_p.shape), log_p.flatten(), strict=True):
        gradient = parameters_to_vector(torch.autograd.grad(value, parameters, retain_graph=True))
        fisher += counts[:, i, None] * value.exp().item() * gradient**2  # a softmax's Gauss-Newton matrix
    torch.testing.assert_close(curvatures, fisher, rtol=1e-3, atol=1e-6 * fisher.max().item())

    mean, samples = parameters_to_vector(parameters).detach(), []
    with torch.no_grad():
        for _ in range(600):
            vector_to_parameters(mean + torch.randn_like(mean) / (1e4 + fisher[0]).sqrt(), parameters)
            samples.append(expert(images, prompts).softmax(1)[range(6), log_p.argmax(1)].logit())
    predicted = notebook["predictive_variance"](slopes, curvatures[0], 0.01)
    np.testing.assert_allclose(torch.stack(samples).var(0), predicted, rtol=0.25)


def test_a_linear_model_gives_its_exact_posterior_and_marginal_likelihood(notebook):
    """With orthogonal features and unit noise, the diagonal Laplace approximation is exact."""
    rng, model = np.random.default_rng(0), torch.nn.Linear(3, 1, bias=False).requires_grad_(False)
    x = np.linalg.qr(rng.normal(size=(8, 3)))[0] * [1, 3, 9]
    y, h, offsets = x @ [1.0, -2.0, 0.5] + rng.normal(size=8), (x**2).sum(0), []
    for sigma in (0.05, 0.7, 20.0):
        covariance = np.linalg.inv(x.T @ x + np.eye(3) / sigma**2)
        model.weight.data = torch.tensor(theta := covariance @ x.T @ y)[None]
        table = notebook["over_priors"](model, torch.tensor(h), torch.tensor(x**2), [sigma])
        exact = np.diag(x @ covariance @ x.T)
        np.testing.assert_allclose(table["variance"], exact)
        np.testing.assert_allclose(table["variance removed"], 100 * (1 - exact / np.diag(sigma**2 * x @ x.T)))
        np.testing.assert_allclose(table["precision from data"], 100 * np.trace(covariance @ x.T @ x) / 3)
        evidence = multivariate_normal(cov=sigma**2 * x @ x.T + np.eye(8)).logpdf(y)
        offsets.append(evidence - multivariate_normal(x @ theta).logpdf(y) - table["evidence"][0])
    np.testing.assert_allclose(offsets, 0, atol=1e-8)


@pytest.mark.parametrize("tau", [1.0, 0.5])
def test_the_three_conditions_differ_by_the_temperature_alone(notebook, quick, colours, tau):
    table = notebook["variance_table"](*prepare(colours, steps=3, tau_lb=tau, **quick), [1e3], 10)
    assert set(table.task) == {2, 3} and 0 < table.flagged.mean() < 1
    plain, tempered, weighted = (rows.variance.to_numpy() for _, rows in table.groupby("condition", sort=False))
    if tau == 1:
        np.testing.assert_allclose([tempered, weighted], [plain, plain], rtol=1e-6)
    else:
        assert not np.allclose(plain, tempered, rtol=1e-3)
        assert (weighted <= tempered).all() and weighted.mean() < tempered.mean()


def test_a_mere_shift_lowers_the_tail_and_leaves_its_shape(notebook):
    plain = np.random.default_rng(0).lognormal(size=500)
    assert notebook["tail_fall"](plain, 0.8 * plain) == pytest.approx(20)
    assert notebook["shape_fall"](plain, 0.8 * plain) == pytest.approx(0, abs=1e-9)
    assert notebook["shape_fall"](plain, plain.clip(max=np.percentile(plain, 80))) > 20


def test_the_table_can_be_sent_to_a_worker_and_found_again(notebook):
    cloudpickle = pytest.importorskip("cloudpickle")  # submitit's, so not on Windows
    assert cloudpickle.loads(cloudpickle.dumps(notebook["variance_table"])).__name__ == "variance_table"
    assert fingerprint(notebook["variance_table"]) == fingerprint(cells("variance", "definitions")["variance_table"])

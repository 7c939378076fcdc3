"""The Laplace posterior of notebook 07."""

import numpy as np
import pytest
import torch
from conftest import COLOURS, TASKS, swatches
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from moecl_nb import ExpertMixture
from moecl_nb.study import variance


@pytest.mark.parametrize("depth", [1, 2])
def test_the_delta_method_agrees_with_sampling_and_the_curvature_with_autograd(quick, depth):
    torch.manual_seed(0)
    model = ExpertMixture("moe-released", depth=depth, **quick).partial_fit(*swatches([*TASKS[0], "blue"]))
    expert, prompts = model.members_[0].expert, model.prompts()
    (images,) = model.inputs(swatches(COLOURS, 1)[0]).batches([np.arange(6)])
    weights = torch.tensor([[1.0] * 6, [1.0] * 3 + [3.0] * 3])
    predicted, posterior = variance.predictive_variance(expert, images, prompts, 1e3 * weights, prior=0.01)
    assert (predicted[1] < predicted[0]).all()

    parameters = list(expert.requires_grad_().parameters())
    log_p, fisher = expert(images, prompts).log_softmax(1), 0
    for value in log_p.flatten():  # the Gauss-Newton matrix of a softmax is its Fisher information
        fisher += (
            value.exp().item() * parameters_to_vector(torch.autograd.grad(value, parameters, retain_graph=True)) ** 2
        )
    torch.testing.assert_close(1 / posterior[0], 1e4 + 1e3 * fisher, rtol=1e-3, atol=0)

    mean, samples = parameters_to_vector(parameters).detach(), []
    with torch.no_grad():
        for _ in range(600):
            vector_to_parameters(mean + posterior[0].sqrt() * torch.randn_like(mean), parameters)
            samples.append(variance.top_log_odds(expert(images, prompts), log_p.argmax(1)))
    np.testing.assert_allclose(torch.stack(samples).var(0), predicted[0], rtol=0.25)

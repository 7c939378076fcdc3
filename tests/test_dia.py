"""DIA against timm, open_clip and its formulas written plainly."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import COLOURS, TASKS, cells, swatches
from PIL import Image
from torchvision import transforms

from moecl_nb import ExpertMixture
from moecl_nb.baselines import dia_drift
from moecl_nb.baselines.dia import Dia, margin_loss
from moecl_nb.baselines.dia_network import EVERY_TOKEN
from moecl_nb.errors import InputError


def taught(settings, tasks=TASKS, model=None):
    model = model or Dia(**settings)
    for task in tasks:
        model.partial_fit(*swatches(task))
    return model


@torch.no_grad()
@pytest.mark.parametrize("size", ["base", "small"])
def test_real_weights_equal_timm_from_the_image_on(size):
    images = [Image.fromarray(image) for image in swatches(["red", "blue"], 1)[0]]
    resize = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([resize, transforms.CenterCrop(224), transforms.ToTensor()])
    oracle = timm.create_model(f"vit_{size}_patch16_224.augreg_in21k", pretrained=True, num_classes=0).eval()
    expected = oracle.forward_features(torch.stack([prepare(image) for image in images]))
    backbone = f"ViT-{size[0].upper()}-16-in21k"
    model, rounded = (
        Dia(backbone=backbone, device="cpu", precision=precision) for precision in ("float32", "bfloat16")
    )
    (tokens,) = model.inputs(images).apply(lambda cut: model.network(1)(cut, EVERY_TOKEN))  # new adapters add nothing
    assert F.cosine_similarity(tokens, expected, dim=-1).min() > 0.999
    for own in (model, rounded):
        assert F.cosine_similarity(own.inputs(images).frozen, expected[:, 0]).min() > 0.9995


def test_parameter_counts_at_depth_12_match_the_supplement(tmp_path):
    counts = cells("dia", "counts", out=tmp_path)["parameters"]("rank", [8, 16, 64])
    assert counts["parameters at depth 12"].tolist() == [165_984, 313_536, 1_198_848]
    np.testing.assert_allclose(counts["parameters at depth 12"] / 1e6, counts["quoted million parameters"], atol=0.01)


def test_backbones_that_lack_what_a_method_needs_are_refused():
    with pytest.raises(InputError, match="no text tower"):
        ExpertMixture(backbone="ViT-B-16-in21k").partial_fit(*swatches(TASKS[0], 1))
    with pytest.raises(InputError, match="patch tokens"):
        Dia(backbone="RN50").partial_fit(*swatches(TASKS[0], 1))


def mixed(site, p):
    cosines = torch.stack([F.cosine_similarity(p, signature, dim=-1) for signature in site.signatures], -1)
    weights = cosines.softmax(-1) if len(site.signatures) > 1 else cosines
    return sum(weights[..., i, None] * 0.1 * a.up(a.down(p).relu()) for i, a in enumerate(site.adapters))


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("placement", ["mlp", "mhsa", "mix"])
@torch.no_grad()
def test_the_network_equals_its_formula(quick, placement, tasks):
    model = Dia(**quick, depth=3, placement=placement)
    network, (cut,) = model.network(tasks), model.inputs(swatches(COLOURS, 1)[0]).batches([np.arange(6)])
    torch.manual_seed(0)
    for tensor in network.parameters():
        tensor.normal_()
    x, visual = cut.tokens, model.encoder.model.visual
    for block, sites in zip(visual.transformer.resblocks[-3:], network.levels, strict=True):
        normed = block.ln_1(x)
        qkv = F.linear(normed, block.attn.in_proj_weight, block.attn.in_proj_bias).chunk(3, -1)
        qkv = [
            t + mixed(sites[n], normed) if n in sites else t
            for n, t in zip(["query", "key", "value"], qkv, strict=True)
        ]
        q, k, v = (t.unflatten(-1, (2, 16)).transpose(1, 2) for t in qkv)
        h = x + block.attn.out_proj(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = h + block.mlp(block.ln_2(h)) + (mixed(sites["mlp"], h) if "mlp" in sites else 0)
    expected = visual.ln_post(x)
    torch.testing.assert_close(network(cut, EVERY_TOKEN), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(network(cut, torch.tensor([0, 3])), expected[:, [0, 3]], atol=1e-3, rtol=0)


def test_old_adapters_never_change_and_make_up_the_previous_model(quick):
    model = taught(quick | {"placement": "mix", "depth": 2}, TASKS[:2])
    before, inputs = copy.copy(model), model.inputs(swatches(COLOURS, 1)[0])
    network = taught(quick, TASKS[2:], model).network(3)
    assert all(torch.equal(model.state_[name], old) for name, old in before.state_.items() if "network" in name)
    then, previous, now = inputs.apply(
        before.network(2).features, lambda c: network.features(c, True), network.features
    )
    assert torch.equal(previous, then) and not torch.allclose(now, then)


def test_the_patch_loss_equals_its_formula_and_spares_the_class_token():
    torch.manual_seed(0)
    tokens, before = torch.randn(2, 1, 5, 8)
    p, q = F.normalize(tokens[0]), F.normalize(before[0])
    expected = np.mean(
        [(np.pi - np.arccos(-float(p[0] @ p[j]))) / np.pi * torch.dist(p[j], q[j]).item() for j in range(1, 5)]
    )
    loss = dia_drift.patch_loss(tokens.requires_grad_(), before)
    (gradient,) = torch.autograd.grad(loss, tokens)
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert gradient[0].abs().sum(1).gt(0).tolist() == [False, True, True, True, True]
    assert torch.autograd.grad(dia_drift.patch_loss(tokens, tokens.detach()), tokens)[0].isfinite().all()


def test_the_patch_loss_reduces_the_drift_of_patches(quick):
    def drift(weight):
        model = taught(quick | {"iterations": 40, "lr": 0.1, "patches": 2, "distillation": weight}, TASKS[:2])
        network, (cut,) = model.network(2), model.inputs(swatches(TASKS[1])[0]).batches([np.arange(16)])
        return dia_drift.patch_loss(network(cut, EVERY_TOKEN), network(cut, EVERY_TOKEN, previous=True))

    assert drift(5) < 0.8 * drift(0)


def test_the_margin_loss_is_equation_11():
    cosines = torch.tensor([[0.5, 0.4, -0.1]])
    true, others = np.exp(20 * (0.5 - 0.3)), np.exp(20 * 0.4) + np.exp(20 * -0.1)
    assert margin_loss(cosines, torch.tensor([0]), 0.3).item() == pytest.approx(-np.log(true / (true + others)))


def test_reconstruction_equals_its_formula():
    torch.manual_seed(0)
    tokens, prototype = 1 + torch.randn(3, 6, 8), 1 + torch.randn(8)
    chosen = []
    for image in tokens:
        for patch in image[1:]:
            a, b = F.cosine_similarity(prototype, patch, dim=0), F.cosine_similarity(image[0], patch, dim=0)
            chosen += [((a - b) / abs(a + b), patch)] if a > b else []
    excess, patches = map(torch.stack, zip(*chosen, strict=True))
    assert 0 < len(chosen) < 15
    expected = 0.7 * prototype + 0.3 * excess.softmax(0) @ patches
    torch.testing.assert_close(dia_drift.reconstruct(prototype[None], tokens)[0], expected)
    alike = torch.ones(3, 6, 8)  # no patch is nearer to the prototype than to its class token
    assert torch.equal(dia_drift.reconstruct(prototype[None], alike)[0], prototype)


def test_drift_compensation_recovers_a_known_drift():
    torch.manual_seed(0)
    before, prototypes, turn = torch.randn(2000, 8), torch.randn(3, 8), torch.eye(8) + 0.02 * torch.randn(8, 8)
    torch.testing.assert_close(dia_drift.semantic_drift(prototypes, before, before + 2), prototypes + 2)
    moved = dia_drift.learned_drift(prototypes, before, before @ turn)
    assert torch.dist(moved, prototypes @ turn) < 0.1 * torch.dist(prototypes, prototypes @ turn)


@pytest.mark.parametrize("alignment", ["pfr", "sdc", "ldc"])
def test_alignment_rebuilds_the_old_classes_rows_without_their_images(quick, alignment, monkeypatch):
    def old_accuracy():
        model = taught(quick | {"alignment": alignment, "batch_size": 2}, TASKS[:1])
        model.keep(**{"row.0": model.state_["row.1"], "row.1": model.state_["row.0"]})
        return taught(quick, TASKS[1:], model).score(*swatches(TASKS[0], 8, seed=9))

    aligned = old_accuracy()
    monkeypatch.setattr(Dia, "_align", lambda model, replay: None)
    assert aligned > old_accuracy() + 0.5


def test_without_adapters_the_features_are_the_frozen_ones(quick):
    model = taught(quick | {"placement": "off", "depth": 2, "adapter_lr": 0.1})
    inputs = model.inputs(swatches(COLOURS, 1)[0])
    torch.testing.assert_close(
        inputs.apply(model.network(3).features)[0], inputs.apply(Dia(**quick | {"depth": 2}).network(1).features)[0]
    )
    assert not any("network" in name for name in model.state_) and model.score(*swatches(COLOURS)) > 0.5


def test_at_their_own_rate_the_adapters_take_adams_step_and_the_classifier_waits(quick):
    """The up-projection starts at zero, and Adam's first step is its rate, whatever the gradient."""
    slow, fast = (taught(quick | {"iterations": 1, "adapter_lr": 0.01, "lr": lr}, TASKS[:1]) for lr in (0.01, 10))
    step = fast.network(1).levels[0]["mlp"].adapters[0].up.weight
    assert step.abs().max().item() == pytest.approx(0.01, rel=0.05)
    assert torch.equal(slow.state_["row.0"], fast.state_["row.0"])

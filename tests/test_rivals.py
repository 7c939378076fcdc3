"""The rivals against their sources' formulas, and the recipes under which they once collapsed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DATA, TASKS, job, needs_data, swatches
from test_learners import TEST, taught
from torch.distributions import Normal, kl_divergence

from moecl_nb.baselines import clap4clip, moe_adapters, proof, rapf
from moecl_nb.baselines.replay import herd
from moecl_nb.baselines.schedule import full_warmup
from moecl_nb.learning import training
from moecl_nb.settings import Settings


def herded(features, count):
    """iCaRL's rule as its paper writes it."""
    features, picked = F.normalize(features).double(), []
    for _ in range(count):
        rest = [i for i in range(len(features)) if i not in picked]
        picked.append(min(rest, key=lambda i: torch.dist(features[[*picked, i]].mean(0), features.mean(0))))
    return picked


def test_herding_keeps_the_picked_mean_nearest():
    features = torch.randn(30, 6, generator=torch.Generator().manual_seed(0)) + 1
    assert herd(features, 8) == herded(features, 8) and sorted(herd(features, 99)) == list(range(30))


def test_proof_keeps_the_herded_images_of_each_class(quick):
    model = taught("proof", quick, TASKS[:2])
    features = model.inputs(swatches(TASKS[0])[0] + swatches(TASKS[1])[0]).frozen.split(8)
    images, classes = model.kept_images()
    kept = model.inputs(images).frozen
    for name, own in zip([*TASKS[0], *TASKS[1]], features, strict=True):
        torch.testing.assert_close(kept[classes == model.values.tolist().index(name)], own[herded(own, 3)])


@pytest.mark.parametrize("training", [False, True])
def test_proofs_expanded_attention_equals_plain_attention(training):
    torch.manual_seed(0)
    fusion, images, context = proof.Fusion(8).train(training), torch.randn(3, 8), torch.randn(5, 8)
    fusion.dropout.p, fusion.norm.weight.data, fusion.norm.bias.data = 0, torch.randn(8), torch.randn(8)
    tokens = torch.cat([images[:, None], context.expand(3, -1, -1)], dim=1)
    fused = fusion.norm(tokens + fusion.out(F.scaled_dot_product_attention(*fusion.qkv(tokens).chunk(3, -1))))
    others = fused[:, 1:].mean(0, keepdim=True) if training else fused[:, 1:]
    torch.testing.assert_close(fusion(images, context), (others * fused[:, :1]).sum(2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("steps", [4, 30, 31, 80])
def test_a_short_task_ends_within_the_warm_up(steps):
    rates = full_warmup(64 * steps, Settings(batch_size=64, warmup=30), np.random.default_rng(0)).rates
    expected = [(k + 1) / 30 if k < 30 else (1 + np.cos(np.pi * (k - 30) / (steps - 30))) / 2 for k in range(steps)]
    assert rates == pytest.approx(expected)


def test_icarls_teacher_holds_the_first_task_too(quick):
    weak, strong = (taught("icarl", quick | {"distillation": weight}, TASKS[:1]) for weight in (0, 50))
    assert not np.array_equal(weak.predict_proba(TEST[0]), strong.predict_proba(TEST[0]))


def test_clap4clip_regularises_each_task_by_itself():
    torch.manual_seed(0)
    owners, texts, (mean, drawn) = torch.tensor([0, 0, 1, 1, 1]), torch.randn(5, 4, 8), torch.randn(2, 5, 8)
    deviation = torch.rand(5, 8) + 0.1
    shares = clap4clip.regulariser(clap4clip.Network(texts, owners, 2), mean, deviation, drawn)
    for own in (owners == 0, owners == 1):
        prior = kl_divergence(Normal(mean[own], deviation[own]), Normal(0, 1)).mean(0).sum()
        likeness = torch.einsum("ctw,kw->ck", texts[own], drawn[own]) / 4
        expected = 0.001 * prior + 15 * F.cross_entropy(likeness, torch.arange(len(likeness)))
        torch.testing.assert_close(shares[own].sum(), expected)


def test_clap4clip_consolidates_for_two_epochs_whatever_its_length(quick, monkeypatch):
    lengths = []
    monkeypatch.setattr(training, "descend", lambda optimiser, rates, losses: lengths.append(len(rates)))
    taught("clap4clip", quick | {"iterations": 7, "batch_size": 4, "memory": 12}, TASKS[:2])
    assert lengths == [7, 7, 2 * 12 // 4]


def test_rapfs_hinge_is_the_mean_over_its_hard_pairs(quick, monkeypatch):
    """Draws are put at their class's mean, and the loss is taken with no hard pair and with half of all pairs."""
    losses = []
    for half in (False, True):
        model = taught("rapf", quick, TASKS[:1]).add_candidates(TASKS[1])
        texts, means = F.normalize(model.frozen_texts()), [model.state_[f"mean.{c}"] for c in (0, 1)]
        distances = {(old, new): torch.dist(texts[old], texts[new]) for old in (0, 1) for new in (2, 3)}
        limit = half * np.median(list(distances.values()))
        with monkeypatch.context() as patch:
            patch.setattr(rapf, "HARD_DISTANCE", limit)
            patch.setattr(rapf.Rapf, "draws", lambda self, c, count: self.state_[f"mean.{c}"].expand(count, -1))
            patch.setattr(training, "descend", lambda optimiser, rates, steps: losses.append(next(steps).item()))
            mapped = F.normalize(torch.stack(means) @ model.state_["network.weight"].T)
            model.partial_fit(*swatches(TASKS[1]))
    gaps = [mapped[old] @ (texts[new] - texts[old]) for (old, new), far in distances.items() if far < limit]
    assert len(gaps) == 2 and losses[1] > losses[0]
    assert losses[1] - losses[0] == pytest.approx(np.maximum(np.add(gaps, 0.1), 0).mean(), abs=1e-5)


@pytest.mark.parametrize("depth", [1, 2])
def test_moe_adapters_routes_every_prompt_by_the_start_token(quick, depth):
    model = taught("moe-adapters", quick | {"experts": 6, "depth": depth, "lr": 0.03}, TASKS[:1])
    model.add_candidates(["a much longer name", "x"])
    network, prompts, text = model.network(1).eval(), model.prompts(), model.encoder.text
    ours = model._texts(network, 0, prompts)

    # Whole prompts through open_clip's own blocks, where the start token is still at the front of each row.
    clip, pools = model.encoder.model, [None] * (12 - depth) + [*network.text]
    for label, embedding in zip(model.labels_, ours, strict=True):
        ids = model.encoder.tokenize(label.prompt)[None]
        x, mask = clip.token_embedding(ids) + clip.positional_embedding[: ids.shape[1]], clip.attn_mask
        for block, pool in zip(clip.transformer.resblocks, pools, strict=True):
            h = x + block.attention(block.ln_1(x), attn_mask=mask[: ids.shape[1], : ids.shape[1]])
            x = h + block.mlp(block.ln_2(h)) if pool is None else pool(0, False, h, None)
        torch.testing.assert_close(embedding, text.head.project(text.head.norm(x[0, -1])), atol=1e-4, rtol=1e-4)


def test_a_stored_moe_adapters_model_without_a_start_token_opens_and_goes_on(quick, tmp_path):
    model = taught("moe-adapters", quick | {"experts": 6}, TASKS[:1])
    model.state_ = {name: tensor for name, tensor in model.state_.items() if name != "start"}
    model.save(tmp_path / "model")
    loaded = taught("moe-adapters", quick, TASKS[1:2], model=moe_adapters.MoeAdapters.load(tmp_path / "model"))
    assert loaded.predict_proba(TEST[0]).shape[1] == 4 and "start" not in loaded.state_


@pytest.mark.parametrize(("method", "memory"), [("icarl", 5000), ("proof", 2000), ("clap4clip", 2000)])
def test_laptop_keeps_the_published_memory(method, memory):
    assert Settings.resolve(method, "laptop", ("cifar100", "cil")).memory == memory


@needs_data
@pytest.mark.parametrize("method", ["fine-tune", "lwf", "lwf-vr", "icarl"])
def test_a_first_task_of_two_classes_keeps_what_clip_knows(method):
    def accuracy(name):
        return job("cifar100", name, 50, data=DATA, validation=True, stop_after=1).result().metrics["last"]

    assert accuracy(method) >= accuracy("zero-shot") - 2

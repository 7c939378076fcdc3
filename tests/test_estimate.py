"""The work that an estimate counts, against the work that a run does."""

import numpy as np
import pytest
import torch
from conftest import job

from moecl_nb.backbone import weights
from moecl_nb.backbone.tower import Tower
from moecl_nb.cli import forecast
from moecl_nb.runs import estimate, loop
from moecl_nb.runs.estimate import Work


@pytest.mark.parametrize("method", ["moe", "fine-tune", "lwf", "moe-adapters"])
@pytest.mark.parametrize("extra", [{"depth": 2}, {"depth": 12, "augment": True}])
def test_counted_passes_are_those_that_a_run_makes(monkeypatch, quick, colours, method, extra):
    asked, made = job(colours, method, steps=3, **quick | extra | {"iterations": 2}), dict.fromkeys(Work._fields, 0)
    trunk, top = Tower.trunk, Tower.top

    def counted_trunk(tower, inputs, end=None):
        made["trunk"] += len(inputs) * (end is None)
        return trunk(tower, inputs, end)

    def counted_top(tower, cut, adapters=None):
        embeddings = top(tower, cut, adapters)
        made["training" if embeddings.requires_grad else "top"] += len(embeddings) * (cut.end is None)
        return embeddings

    monkeypatch.setattr(Tower, "trunk", counted_trunk)
    monkeypatch.setattr(Tower, "top", counted_top)
    asked.result()
    learner = loop.start(asked.kind, asked.stream(), asked.settings)
    counted = estimate.work(learner, learner.encoder, [16] * 3, [8] * 3, True, [1, 1])
    assert (counted.trunk, counted.top, counted.training) == (made["trunk"], made["top"], made["training"])


def test_a_wide_rail_is_announced_and_measuring_draws_no_random_numbers(monkeypatch, quick, colours):
    def announced(rank):
        asked = job(colours, "rail", **quick | {"rank": rank})
        return estimate.expected_time(loop.start(asked.kind, asked.stream(), asked.settings), asked.stream())

    monkeypatch.setattr(estimate, "LONG_ALGEBRA", estimate.LONG_ALGEBRA / 1000)  # 48 images stand for 48,000
    before = torch.get_rng_state()
    assert announced(15_000)[0].isdigit() and not announced(2048)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dry_run_times_each_kind_of_backbone_without_its_weights(monkeypatch):
    monkeypatch.setattr(weights.Weights, "load", pytest.fail)
    monkeypatch.setattr(estimate, "seconds", lambda work, repeats: [float(work().isfinite().all())])
    cases = [("fine-tune", "RN50"), ("dia", "ViT-B-16-in21k"), ("moe", "ViT-B-32/laion2b_s34b_b79k")]
    runs, filling = forecast.times([job("digits", method, backbone=name) for method, name in cases], "cpu")
    assert np.all(np.array([*runs.values(), filling]) > 1)

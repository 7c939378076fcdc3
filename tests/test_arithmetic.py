"""Each way of multiplying, forced on whatever CPU this is, against plain float32."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from conftest import COLOURS, TASKS, job, swatches
from sklearn.datasets import load_sample_images

from moecl_nb.backbone import arithmetic
from moecl_nb.backbone.arithmetic import Arithmetic
from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.runs.job import run
from moecl_nb.runs.methods import learner_class
from moecl_nb.settings import Settings

CPU = torch.device("cpu")
PATHS = [Arithmetic(dtype, convolves) for dtype in (torch.float32, torch.bfloat16) for convolves in (False, True)]


def force(monkeypatch, path):
    monkeypatch.setattr(arithmetic, "cpu_strengths", lambda: (path.dtype == torch.bfloat16, path.convolves))
    monkeypatch.setattr(arithmetic, "CONVOLVED_WEIGHTS", 0)


@pytest.mark.parametrize(
    ("name", "vectors", "bfloat16", "expected"),
    [
        ("AMD EPYC", "AVX2", False, PATHS[0]),
        ("Intel Xeon Gold 6248", "AVX512", False, PATHS[0]),
        ("Intel Xeon Platinum 8488C", "AVX512", True, PATHS[2]),
        ("AMD Ryzen 9 7950X", "AVX512", True, PATHS[3]),
        ("AMD Ryzen 9 7950X", "AVX2", True, PATHS[0]),  # held back by ATEN_CPU_CAPABILITY
    ],
)
def test_each_cpu_gets_its_path(monkeypatch, name, vectors, bfloat16, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_bf16": bfloat16})
    assert Arithmetic.fastest("auto", CPU) == expected
    assert Arithmetic.fastest("float32", CPU) == Arithmetic(torch.float32, expected.convolves)
    assert Arithmetic.fastest("bfloat16", CPU).dtype == torch.bfloat16


@pytest.mark.parametrize("path", PATHS)
def test_products_and_their_gradients(monkeypatch, path):
    force(monkeypatch, path)
    torch.manual_seed(0)
    operands, results = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 16), (8, 16), (8,)]], []
    for linear in (path.linear, F.linear):
        output = linear(*operands).float()
        results.append([output, *torch.autograd.grad(output, operands, torch.linspace(-1, 1, 120).view(3, 5, 8))])
    torch.testing.assert_close(*results, rtol=0, atol=0.1 if path.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("path", PATHS[1:])
@torch.no_grad()
def test_real_embeddings_stay_near_float32s(monkeypatch, path):
    photos = [photo[::step, ::step] for photo in load_sample_images().images for step in (1, 14)]
    force(monkeypatch, path)
    inputs = Inputs(backbone := Backbone(Settings(device="cpu")), photos)
    assert backbone.image.arithmetic == path
    expected = backbone.model.encode_image(inputs.transform(list(map(inputs.transform.decode, photos))))
    assert F.cosine_similarity(inputs.frozen, expected).min() > 0.9995


@pytest.mark.parametrize("method", ["moe-released", "moe", "moe-plus", "lwf", "moe-adapters", "dia"])
def test_every_path_learns_alike(monkeypatch, quick, method):
    answers, settings = [], quick | {"precision": "auto", "depth": 2, "placement": "mix"}
    for path in PATHS:
        force(monkeypatch, path)
        model = learner_class(method)(method, **settings)
        model.partial_fit(*swatches(TASKS[0])).partial_fit(*swatches(TASKS[1]))
        answers.append(model.predict_proba(swatches(COLOURS, 2, seed=1)[0]))
    np.testing.assert_allclose(answers[1], answers[0], atol=2e-3)
    assert all(0 < np.abs(halved - answers[0]).mean() < 0.02 for halved in answers[2:])


def test_keys_hold_what_was_asked_and_records_what_was_used(monkeypatch, quick, colours):
    force(monkeypatch, PATHS[2])
    about = run(colours, "zero-shot", **quick | {"precision": "auto"}).describe()
    assert (about["settings"]["precision"], about["precision"]) == ("auto", "bfloat16")
    keys = [job(colours, **quick | {"precision": name}).file() for name in ("auto", "float32", "bfloat16")]
    force(monkeypatch, PATHS[0])
    assert len(set(keys)) == 3
    assert job(colours, **quick | {"precision": "auto", "device": "cuda"}).file() == keys[0]
    tables = {replace(job(colours, **quick | {"device": device}), table=len).file() for device in ("auto", "cuda")}
    assert len(tables) == 1


@pytest.mark.parametrize("depth", [1, 3, 12])
@torch.no_grad()
def test_summaries_equal_hooks_on_open_clip(tiny_clip, depth):
    tower = Backbone(Settings(backbone=tiny_clip, depth=depth, device="cpu", precision="float32")).image
    visual, seen = open_clip.create_model(f"local-dir:{tiny_clip}").eval().visual, {}
    for n, block in enumerate(visual.transformer.resblocks, 1):
        block.ln_1.register_forward_hook(lambda _, x, y, n=n: seen.update({f"patches {n}": y[:, 1:].mean(1)}))
        block.register_forward_hook(lambda _, x, y, n=n: seen.update({f"class {n}": visual.ln_post(y[:, 0])}))
    visual(pixels := torch.randn(3, 3, 32, 32))
    assert tower.summary_names == list(seen)[10:]
    expected = torch.stack(list(seen.values())[10:], dim=1)
    torch.testing.assert_close(tower.summaries(tower.trunk(pixels)), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("own", "expected"), [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")]
)
def test_a_users_thread_settings_win(own, expected):
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    code = "import os, moecl_nb; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert subprocess.check_output([sys.executable, "-c", code], env=clean | own, text=True).strip() == expected

"""Speed on this machine: each stage against the floor that its matrix-product rate sets, and whole runs."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from moecl_nb.backbone.arithmetic import Arithmetic
from moecl_nb.backbone.clip import Backbone
from moecl_nb.method.expert import Expert, shared_work
from moecl_nb.model import ExpertMixture
from moecl_nb.runs.estimate import seconds
from moecl_nb.runs.job import Job
from moecl_nb.settings import Settings

PEER, PREDICT = "open_clip's encode_image, in float32", "predict, on uncached photos"
PHOTO_BATCHES = 4


def product_rate(device: torch.device) -> float:
    """Operations per second in the fastest large matrix product that the machine has."""
    fastest, rows = Arithmetic.fastest("auto", device), 65536 if device.type == "cuda" else 3200
    x, weight = (torch.randn(size, 768, device=device, dtype=fastest.dtype) for size in (rows, 3072))  # as in an MLP
    ways = {fastest, replace(fastest, convolves=False)}
    return 2 * rows * weight.numel() / min(min(seconds(partial(way.linear, x, weight), 10)) for way in ways)


def stages(settings: Settings) -> pd.DataFrame:
    """The floor is a stage's counted operations at `product_rate`."""
    backbone = Backbone(settings)
    device, tower, on_gpu = backbone.device, backbone.image, backbone.device.type == "cuda"
    count, repeats = (256, 10) if on_gpu else (32, 5)
    rate = product_rate(device)

    rng = np.random.default_rng(settings.seed)
    transform, images = backbone.transform(), rng.integers(256, size=(count, 32, 32, 3), dtype="u1")
    pixels, expert = transform([transform.decode(image) for image in images]), Expert(backbone, settings)
    cut, prompts = tower.trunk(pixels), backbone.prompts([f"a photo of the number {n}." for n in range(10)])
    cut = cut._replace(shared=shared_work(backbone, settings)(cut.tokens))
    targets = torch.arange(count, device=device) % 10

    @torch.enable_grad()
    def train() -> Tensor:
        return torch.autograd.grad(F.cross_entropy(expert(cut, prompts), targets), list(expert.parameters()))[0]

    def predict() -> Tensor:
        with _empty_cache():
            return torch.from_numpy(model.predict_proba(photos))

    work: dict[str, Callable[[], Tensor]] = {
        "decode and resize": lambda: transform([transform.decode(image) for image in images]),
        PEER: lambda: backbone.model.encode_image(pixels),
        PREDICT: predict,
        "frozen pass (trunk and top)": lambda: tower.top(tower.trunk(pixels)),
        "trunk": lambda: tower.trunk(pixels).tokens,
        "one expert, predicting": lambda: expert.embed_images(cut),
        "one expert, training": train,
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        photos = _photos(Path(folder), PHOTO_BATCHES * count)
        model = _taught(settings, photos)
        for name, stage in work.items():
            with FlopCounterMode(display=False) as counter:
                stage()
            taken, done = np.median(seconds(stage, repeats)), len(photos) if name == PREDICT else count
            rows.append((name, done / taken, round(100 * counter.get_total_flops() / rate / taken)))
    table = pd.DataFrame(rows, columns=["stage", "images/s", "% of floor"])
    table.insert(2, "times open_clip", table["images/s"] / table.set_index("stage")["images/s"][PEER])
    return table.round(2).assign(**{"floor GFLOP/s": round(rate / 1e9), "precision": tower.arithmetic.precision})


@contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, MOECL_CACHE=scratch):
        yield


def _photos(folder: Path, count: int) -> list[Path]:
    """Distinct JPEGs of 640 x 480, cut from scikit-learn's two photographs."""
    originals, files = load_sample_images().images, [folder / f"{i}.jpg" for i in range(count)]
    for i, file in enumerate(files):
        Image.fromarray(originals[i % 2][i // 64 :, i % 64 :]).resize((640, 480)).save(file, quality=90)
    return files


@torch.enable_grad()
def _taught(settings: Settings, photos: list[Path]) -> ExpertMixture:
    """The default model, after two short tasks."""
    chosen = settings.model_dump(include={"backbone", "depth", "device", "precision"})
    model = ExpertMixture(iterations=2, **chosen)
    with _empty_cache():
        for names in (["temple", "flower"], ["pagoda", "dahlia"]):
            model.partial_fit(photos[:8], 4 * names)
    return model


def whole_runs(job: Job) -> pd.DataFrame:
    """moe-released on an empty cache and then, if the trunk is most of the work, another seed on that cache."""
    settings, rows = job.settings, []
    runs, stream = {"from a cold cache": job}, job.stream()
    if settings.depth == 1 and not settings.augment:
        runs["another seed"] = replace(job, overrides=job.overrides | {"seed": settings.seed + 1})
    with _empty_cache():
        for name, own in runs.items():
            start, metrics = time.time(), own.result(stream).accuracies
            times = {"seconds": time.time() - start, "since start-up": time.time() - psutil.Process().create_time()}
            rows.append({"run": name, **times, **metrics})
    return pd.DataFrame(rows).round(1)

"""Speed on this machine: each stage against the floor that its matrix-product rate sets, and whole runs."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.pixels import Transform
from moecl_nb.method.expert import Expert, shared_work
from moecl_nb.settings import Settings
from moecl_nb.study.overheads import seconds
from moecl_nb.study.run import prepare, run_stream


def product_rate(device: torch.device) -> float:
    """Operations per second in one large matrix product, in the image tower's precision."""
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
    square = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: square @ square, 5))


def stages(settings: Settings) -> pd.DataFrame:
    """The floor is a stage's counted operations at the rate of one large product in the same precision."""
    backbone = Backbone(settings)
    device, tower, on_gpu = backbone.device, backbone.image, backbone.device.type == "cuda"
    count, repeats = (256, 10) if on_gpu else (32, 5)
    rate = product_rate(device)

    rng = np.random.default_rng(settings.seed)
    transform, images = Transform(backbone.resolution, device), rng.integers(256, size=(count, 32, 32, 3), dtype="u1")
    pixels, expert = transform([transform.decode(image) for image in images]), Expert(backbone, settings)
    cut, prompts = tower.trunk(pixels), backbone.prompts([f"a photo of the number {n}." for n in range(10)])
    cut = cut._replace(shared=shared_work(backbone, settings)(cut.tokens))
    targets = torch.arange(count, device=device) % 10

    def open_clip() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tower.dtype == torch.bfloat16):
            return backbone.model.encode_image(pixels)

    @torch.enable_grad()
    def train() -> Tensor:
        return torch.autograd.grad(F.cross_entropy(expert(cut, prompts), targets), list(expert.parameters()))[0]

    work: dict[str, Callable[[], Tensor]] = {
        "decode and resize": lambda: transform([transform.decode(image) for image in images]),
        "open_clip's encode_image": open_clip,
        "frozen pass (trunk and top)": lambda: tower.top(tower.trunk(pixels)),
        "trunk": lambda: tower.trunk(pixels).tokens,
        "one expert, predicting": lambda: expert.embed_images(cut),
        "one expert, training": train,
    }
    rows = []
    for name, stage in work.items():
        with torch.no_grad():
            with FlopCounterMode(display=False) as counter:
                stage()
            taken = float(np.median(seconds(stage, repeats)))
        floor = counter.get_total_flops() / rate
        rows.append(
            {
                "stage": name,
                "images/s": round(count / taken, 1),
                "% of floor": round(100 * floor / taken),
                "floor GFLOP/s": round(rate / 1e9),
            }
        )
    return pd.DataFrame(rows)


def whole_runs(benchmark: str, options: Mapping[str, Any]) -> pd.DataFrame:
    """moe-released on an empty cache and then, if the trunk is most of the work, another seed on that cache."""
    (stream, settings), rows = prepare(benchmark, **options), []
    runs = {"from a cold cache": settings}
    if settings.depth == 1 and not settings.augment:
        runs["another seed"] = settings.model_copy(update={"seed": settings.seed + 1})
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, MOECL_CACHE=scratch):
        for name, own in runs.items():
            start, metrics = time.time(), run_stream(stream, own).metrics
            times = {"seconds": time.time() - start, "since start-up": time.time() - psutil.Process().create_time()}
            rows.append({"run": name, **times, **metrics})
    return pd.DataFrame(rows).round(1)

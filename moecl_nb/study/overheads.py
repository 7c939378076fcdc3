"""What the method costs beside its rivals: parameters (Table 6), and choosing an expert (Table 13)."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.method.expert import Expert, shared_work
from moecl_nb.method.weighting import Gaussians
from moecl_nb.settings import Settings

ALEXNET_FEATURES = 256 * 13 * 13


def parameter_counts(settings: Settings) -> pd.DataFrame:
    """Counted on real modules. Table 6 sets the number of experts to 22."""
    rows = []
    for method in ("moe-released", "moe"):
        for depth in sorted({settings.depth, 12}):
            recipe = Settings.resolve(method, settings.profile, backbone=settings.backbone, depth=depth)
            backbone = Backbone(recipe)
            count = sum(tensor.numel() for tensor in Expert(backbone, recipe).parameters())
            rows.append({"method": method, "depth": depth, "per expert": count, "million parameters": 22 * count / 1e6})
    whole = sum(tensor.numel() for tensor in backbone.model.parameters()) / 1e6
    rows += [{"method": method, "depth": 12, "million parameters": whole} for method in ("lwf", "lwf-vr", "zscl")]
    return pd.DataFrame(rows).astype({"per expert": "Int64"})


def seconds(work: Callable[[], Tensor], repeats: int) -> list[float]:
    """Wall times after one warm-up. Reading the result makes a GPU finish."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return times[1:]


@torch.no_grad()
def selection_costs(settings: Settings, tasks: int, batch: int = 32, repeats: int = 7) -> pd.DataFrame:
    """Time and weights to choose among `tasks` experts for one batch. Neither depends on the weights' values."""
    from torchvision.models import alexnet

    backbone = Backbone(settings)
    device, width = backbone.device, backbone.model.embed_dim
    features = alexnet().features[:-1].to(device)
    coders = nn.ModuleList(
        nn.Sequential(nn.Linear(ALEXNET_FEATURES, 100), nn.ReLU(), nn.Linear(100, ALEXNET_FEATURES), nn.Sigmoid())
        for _ in range(tasks + 1)  # one is the reference
    ).to(device)
    pixels, embeddings = torch.randn(batch, 3, 224, 224, device=device), torch.randn(batch, width, device=device)
    gaussians = [Gaussians.fit(embeddings, torch.zeros(batch), settings) for _ in range(tasks)]
    experts = [Expert(backbone, settings) for _ in range(tasks)]
    blank = [np.zeros((8, 8), np.uint8)] * batch
    (cut,) = Inputs(backbone, blank, share=shared_work(backbone, settings)).batches([np.arange(batch)])

    def route() -> Tensor:
        x = features(pixels).flatten(1).sigmoid()
        return torch.stack([(coder(x) - x).square().mean(1) for coder in coders])

    router_bytes = sum(tensor.nbytes for module in (features, coders) for tensor in module.parameters())
    gaussian_bytes = sum(tensor.nbytes for pair in gaussians for tensor in pair)
    ways = {
        "DDAS Router": (route, router_bytes),
        "MD": (lambda: torch.stack([g.distance(embeddings) for g in gaussians]), gaussian_bytes),
        "MD, with every expert's forward pass": (
            lambda: torch.stack([g.distance(e.embed_images(cut)) for g, e in zip(gaussians, experts, strict=True)]),
            gaussian_bytes,
        ),
    }
    rows = [(name, 1000 * t, size / 2**20) for name, (work, size) in ways.items() for t in seconds(work, repeats)]
    return pd.DataFrame(rows, columns=["selector", "ms", "MiB"])

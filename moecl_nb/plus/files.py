"""moe-plus's statistics as the parts of a stored model."""

import torch
from safetensors.torch import load, save
from scipy.linalg import lapack

from moecl_nb.learning import store
from moecl_nb.plus.statistics import Groups, Statistics


def write(statistics: Statistics) -> store.Parts:
    """The scatter is symmetric, so it is stored as its lower triangle, row by row."""
    triangle, _ = lapack.strttp(statistics.scatter.numpy().T)
    parts = {f"groups-{t}": task._asdict() for t, task in enumerate(statistics.tasks, 1)}
    parts["scatter"] = {"triangle": torch.from_numpy(triangle)}
    return {name: {"statistics.safetensors": save(tensors)} for name, tensors in parts.items()}


def read(parts: store.Parts) -> Statistics | None:
    if "scatter" not in parts:
        return None
    tasks = tuple(Groups(**load(own["statistics.safetensors"])) for name, own in parts.items() if "groups" in name)
    triangle = load(parts["scatter"]["statistics.safetensors"])["triangle"]
    scatter, _ = lapack.stpttr(tasks[0].means[0].numel(), triangle.numpy())
    return Statistics(tasks, torch.from_numpy(scatter.T))

"""Which images each training step sees, at what learning rate, and the one loop that takes the steps."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.pixels import to_device
from moecl_nb.backbone.tower import Cut
from moecl_nb.errors import TrainingError
from moecl_nb.progress import progress
from moecl_nb.settings import Settings


class Plan(NamedTuple):
    batches: list[np.ndarray]  # image indices for each step
    rates: list[float]  # each step's share of the peak learning rate


def cosine(steps: int, warmup: int) -> list[float]:
    warmup = max(1, min(warmup, steps - 1))
    decay = [(1 + math.cos(math.pi * k / (steps - warmup))) / 2 for k in range(steps - warmup)]
    return ([(k + 1) / warmup for k in range(warmup)] + decay)[:steps]


def shuffled(images: np.ndarray, size: int, steps: int | None, rng: np.random.Generator) -> list[np.ndarray]:
    """One epoch of batches or, given `steps`, that many full batches from as many epochs as it takes."""
    if not len(images) or steps == 0:
        return []
    if steps is None:
        return np.split(rng.permutation(images), range(size, len(images), size))
    needed = steps * min(size, len(images))
    epochs = [rng.permutation(images) for _ in range(math.ceil(needed / len(images)))]
    return np.split(np.concatenate(epochs)[:needed], steps)


def plan(flagged: np.ndarray, settings: Settings, rng: np.random.Generator) -> Plan:
    """Mixed batches, or the authors' two phases: unflagged images first, then the flagged ones."""
    size, steps = settings.batch_size, settings.iterations
    if settings.order == "mixed":
        batches = shuffled(np.arange(len(flagged)), size, steps, rng)
        return Plan(batches, cosine(len(batches), settings.warmup))
    late_steps = None if steps is None else math.ceil(steps * flagged.mean())
    early = shuffled(np.flatnonzero(~flagged), size, steps and steps - (late_steps or 0), rng)
    late = shuffled(np.flatnonzero(flagged), size, late_steps, rng)
    if settings.flagged_lr == "cosine":
        return Plan(early + late, cosine(len(early) + len(late), settings.warmup))
    return Plan(early + late, cosine(len(early), settings.warmup) + [1.0] * len(late))


def adamw(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, weight_decay=0, fused=True)


def descend(
    optimiser: torch.optim.Optimizer,
    inputs: Inputs,
    schedule: Plan,
    loss: Callable[[Cut, Tensor], Tensor],
    after_step: Callable[[int], None] = lambda step: None,
) -> None:
    """`loss` gets a batch and its indices. A GPU is asked for the loss only now and then, to keep it busy."""
    device, peak, last = inputs.backbone.device, optimiser.defaults["lr"], len(schedule.rates) - 1
    steps = zip(inputs.batches(schedule.batches), *schedule, strict=True)
    for step, (batch, index, rate) in enumerate(progress(steps, "Training", "step", total=last + 1)):
        for group in optimiser.param_groups:
            group["lr"] = peak * rate
        value = loss(batch, to_device(index, device))
        if (device.type == "cpu" or step % 50 == 49 or step == last) and not value.isfinite():
            raise TrainingError(f"the loss is {value.item()} at step {step + 1}.")
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        after_step(step)

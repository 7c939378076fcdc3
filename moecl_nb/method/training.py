"""Which images each training step sees, at what learning rate, and the one loop that takes the steps."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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


def shuffled(images: np.ndarray, steps: int | None, settings: Settings, rng: np.random.Generator) -> list[np.ndarray]:
    """Whole epochs or, given `steps`, that many full batches from as many epochs as it takes."""
    size = min(settings.batch_size, len(images))
    if not size or steps == 0:
        return []
    if steps is None:
        cuts = range(size, len(images), size)
        return [batch for _ in range(settings.epochs) for batch in np.split(rng.permutation(images), cuts)]
    epochs = [rng.permutation(images) for _ in range(math.ceil(steps * size / len(images)))]
    return np.split(np.concatenate(epochs)[: steps * size], steps)


def mixed(count: int, settings: Settings, rng: np.random.Generator) -> Plan:
    batches = shuffled(np.arange(count), settings.iterations, settings, rng)
    return Plan(batches, cosine(len(batches), settings.warmup))


def two_phase(flagged: np.ndarray, settings: Settings, rng: np.random.Generator) -> Plan:
    """The authors' order: unflagged images first, then the flagged ones. Steps are shared out by count."""
    early_steps = late_steps = None
    if settings.iterations:
        late_steps = math.ceil(settings.iterations * flagged.mean())
        early_steps = settings.iterations - late_steps
    early = shuffled(np.flatnonzero(~flagged), early_steps, settings, rng)
    late = shuffled(np.flatnonzero(flagged), late_steps, settings, rng)
    if settings.flagged_lr == "cosine":
        return Plan(early + late, cosine(len(early) + len(late), settings.warmup))
    return Plan(early + late, cosine(len(early), settings.warmup) + [1.0] * len(late))


def adamw(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, weight_decay=0, fused=True)


def descend(
    optimiser: torch.optim.Optimizer,
    rates: list[float],
    losses: Iterable[Tensor],
    after_step: Callable[[int], None] = lambda step: None,
) -> None:
    """One step for each loss that `losses` yields. A GPU is asked for the loss only now and then, to keep it busy."""
    steps = progress(zip(rates, losses, strict=True), "Training", "step", total=len(rates))
    peaks = [group["lr"] for group in optimiser.param_groups]
    for step, (rate, loss) in enumerate(steps, 1):
        if (loss.is_cpu or step % 50 == 0 or step == len(rates)) and not loss.isfinite():
            raise TrainingError(f"the loss is {loss.item()} at step {step}.")
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak * rate
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        after_step(step)
    optimiser.zero_grad()

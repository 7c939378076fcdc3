"""Which images each training step sees, at what learning rate, and the one loop that takes the steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.journal import next_page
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


def adamw(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, weight_decay=0, fused=True)


def descend(
    optimiser: torch.optim.Optimizer,
    rates: list[float],
    losses: Iterable[Tensor],
    after_step: Callable[[int], None] = lambda step: None,
    done: int = 0,
) -> None:
    """One step for each loss that `losses` yields. A GPU is asked for the loss only now and then, to keep it busy."""
    steps = progress(zip(rates[done:], losses, strict=True), "Training", "step", initial=done, total=len(rates))
    peaks = [group["lr"] for group in optimiser.param_groups]
    optimiser.zero_grad()
    for step, (rate, loss) in enumerate(steps, done + 1):
        if (loss.is_cpu or step % 50 == 0 or step == len(rates)) and not loss.isfinite():
            raise TrainingError(f"the loss is {loss.item()} at step {step}.")
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak * rate
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        after_step(step)


def fit(
    optimiser: torch.optim.Optimizer,
    plan: Plan,
    inputs: Inputs,
    loss: Callable[[Cut, Tensor, Tensor], Tensor],
    shared: Callable[[], Tensor],
    penalties: Callable[[int], Iterable[Tensor | int]] = lambda done: repeat(0),
    after_step: Callable[[int], None] = lambda step: None,
    state: Sequence[Tensor] = (),
) -> None:
    """`descend` through the encoder, in bounded memory, and from where the journal says that it had come to.

    `loss(images, their indices, shared())` is a mean over the images. `shared` runs once a step, as for the prompts.
    `penalties` yields what else each step adds, after those that are done. `state` is what else the steps change.
    """
    tensors = [tensor.detach() for group in optimiser.param_groups for tensor in group["params"]] + [*state]
    page, done, device = next_page(), 0, inputs.backbone.device
    generators = {device.type: torch.get_device_module(device), "cpu": torch.random}
    if saved := page.read(torch.device("cpu")):
        done = saved["done"]
        optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["optimiser"]})
        for kind in generators.keys() & saved["random"].keys():
            generators[kind].set_rng_state(saved["random"][kind])
        for tensor, value in zip(tensors, saved.pop("tensors"), strict=True):
            tensor.copy_(value)

    def noted(step: int) -> None:
        after_step(step)
        random = {kind: generator.get_rng_state() for kind, generator in generators.items()}
        page.note({"done": step, "tensors": tensors, "optimiser": optimiser.state_dict()["state"], "random": random})

    steps = [inputs.parts(batch) for batch in plan.batches[done:]]
    parts = inputs.indexed([part for step in steps for part in step])
    losses = (_accumulated(loss, islice(parts, len(step)), step, shared()) for step in steps)
    descend(optimiser, plan.rates, map(add, losses, penalties(done)), noted, done)


def _accumulated(
    loss: Callable[[Cut, Tensor, Tensor], Tensor],
    parts: Iterator[tuple[Cut, Tensor]],
    indices: list[np.ndarray],
    shared: Tensor,
) -> Tensor:
    """A batch's loss. Each part is taken backward at once, which frees its activations; only `shared` is left to do."""
    if len(indices) == 1:
        return loss(*next(parts), shared)
    held, total = shared.detach().requires_grad_(shared.requires_grad), shared.new_zeros((), dtype=torch.float32)
    for cut, index in parts:
        (share := loss(cut, index, held) * len(index) / sum(map(len, indices))).backward()
        total += share.detach()
    carried = total.new_zeros((), requires_grad=True) if held.grad is None else (shared * held.grad).sum()
    return total + (carried - carried.detach())

"""How long a run will take on this machine: its work, counted from its sizes, times a few measured batches."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.tower import Cut, Head, Tower
from moecl_nb.data.images import Source, content_digest
from moecl_nb.data.tasks import Stream
from moecl_nb.learning.learner import Learner
from moecl_nb.learning.training import adamw
from moecl_nb.method.expert import ADAPTERS
from moecl_nb.settings import RECIPES

# A run is not measured below both: tokens times blocks, and operations. Each is about two minutes on two cores.
LONG, LONG_ALGEBRA = 5e6, 2e13
TEACHERS = ("lwf", "lwf-vr", "icarl", "zscl")  # each step takes a second batch through student and teacher
HEADS = {"rapf": 3, "proof": 15, "clap4clip": 15}  # a step on embeddings, in units of one through the text tower
SUMMARIES = 7  # that moe-plus's statistics read
READING = 1e-4  # seconds to hash an image and read its cut from the cache


class Work(NamedTuple):
    """Counts, or seconds for each."""

    trunk: float  # images through the trunk
    frozen: float  # through the frozen top
    top: float  # through the adapted top
    training: float  # through that and back
    steps: float  # of the optimiser, with their prompts
    algebra: float  # float32 operations in large products on the CPU


def trained_part(learner: Learner) -> tuple[str | None, int]:
    """The kind and rank of adapter that stands for what it trains within the towers. None is the blocks themselves."""
    settings = learner.settings
    if RECIPES["methods"][settings.method].get("family") == "distiller":
        return None, 0
    if "depth" not in learner.reads:
        return "bottleneck", 64
    adapter = settings.adapter if "adapter" in learner.reads else "bottleneck"
    return adapter, settings.rank * (settings.experts if "experts" in learner.reads else 1)


def work(
    learner: Learner, backbone: Backbone, train: Sequence[int], test: Sequence[int], cil: bool, lacking: Sequence[float]
) -> Work:
    """For the tasks that are left. Each has so many `train` and `test` images, and the cache lacks a share of both."""
    settings, reads, done = learner.settings, learner.reads, len(learner.tasks_)
    tasks, images = np.arange(done, len(train)), np.array(train[done:])
    batch = images.clip(1, settings.batch_size)
    steps = np.full(len(tasks), settings.iterations or settings.epochs * np.ceil(images / batch))
    fresh = lacking[0] * images.sum(), lacking[1] * sum(test)
    augmented = settings.augment and "augment" in reads
    if "depth" not in reads:
        trunk, frozen = (images.sum() if augmented else fresh[0]) + fresh[1], images.sum() + 2 * sum(test)
        algebra = 8.0 * settings.rank**2 * images.sum() * (settings.method == "rail")  # two float64 products
        return Work(trunk, frozen, 0, 0, steps.sum() * HEADS.get(settings.method, 0), algebra)

    taught, plus, dia = settings.method in TEACHERS, "blocks" in reads, settings.method == "dia"
    trained = steps @ batch if settings.iterations else settings.epochs * images.sum()
    scored = np.cumsum(test)[tasks] if cil and not learner.votes_once else np.full(len(tasks), sum(test))
    votes = scored @ np.minimum(tasks + 1, (settings.consulted or len(train)) if plus else 1)
    # Earlier experts flag a task's images, and the new one looks back at them. DIA looks three times.
    looks = tasks * ("percentile" in reads) + ("adapter" in reads) + 3 * dia
    top = images @ looks + votes + trained * (taught or dia)
    trained *= 1 + taught
    cached = Inputs(backbone, []).cache is not None
    trunk = fresh[0] if cached and not augmented else images @ (np.minimum(looks, 2) + plus) + trained
    trunk += fresh[1] if cached else votes
    frozen = (images.sum() + sum(test)) * (plus or backbone.image.cut_tokens == 1)
    features = plus * backbone.image.width * (SUMMARIES if settings.blocks == "upper" else 1)
    algebra = 2.0 * features**2 * images.sum() + len(tasks) * features**3  # a scatter, and its factor after each task
    return Work(trunk, frozen, top, trained, steps.sum(), algebra)


def seconds(work: Callable[[], Tensor], repeats: int) -> list[float]:
    """Wall times after one warm-up. Reading the result makes a GPU finish."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return times[1:]


def unit_costs(learner: Learner, backbone: Backbone, images: Sequence[Source]) -> Work:
    """Measured on one pass of these images."""
    inputs, trained = Inputs(backbone, images, learner.settings.transform), trained_part(learner)
    images, device = images[: inputs.pass_size], backbone.device

    def pixels() -> Tensor:
        return inputs.transform(list(map(inputs.transform.decode, images)))

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        rows = learner.settings.batch_size if backbone.image.cut_tokens == 1 else len(images)
        trunk, frozen, top, training = _tower_costs(backbone.image, Cut(pixels()), rows, *trained)
        step = 0.0
        if backbone.reads_text:
            ids = backbone.tokenize("a photo of a small thing.").to(device).expand(10, -1)
            prompts = Cut(ids, torch.full([len(ids)], ids.shape[1] - 1, device=device))
            step = len(ids) * _tower_costs(backbone.text, prompts, len(ids), *trained)[-1]
        return Work(trunk + _typical(pixels) / len(images), frozen + READING, top, training, step, _operation())


def _tower_costs(tower: Tower, inputs: Cut, rows: int, adapter: str | None, rank: int) -> np.ndarray:
    """The first four of `Work`. Only the two ends of the tower are timed, and one block for all that lie between."""
    ends, count = replace(tower, below=[], blocks=tower.blocks[-2:]), len(inputs.tokens)
    cut = ends.trunk(inputs.tokens, inputs.end).take(torch.arange(rows) % count)
    if adapter and tower.cut_tokens == 1 and inputs.end is None:
        cut = cut._replace(shared=ADAPTERS[adapter].shared(ends.blocks[0], cut.tokens))
    trunk = _typical(lambda: ends.trunk(inputs.tokens, inputs.end).tokens) / count
    costs = np.array([trunk, *_top_costs(ends, cut, adapter, rank)])
    if len(blocks := tower.below + tower.blocks) > len(ends.blocks):
        middle = replace(ends, blocks=blocks[:1], head=Head(), whole_blocks=True)
        block = _top_costs(middle, Cut(tower.embed(inputs.tokens).requires_grad_(), inputs.end), adapter, rank)
        costs += [block[0] * len(tower.below), *block * (len(tower.blocks) - len(ends.blocks))]
    return costs


def _top_costs(tower: Tower, cut: Cut, adapter: str | None, rank: int) -> np.ndarray:
    """Seconds for each row: frozen, adapted, and in training."""
    student, adapters = tower, None
    if adapter:
        trained: Any = nn.ModuleList(ADAPTERS[adapter](block, tower.width, rank) for block in tower.blocks)
        adapters = trained.to(cut.tokens.device)
    else:
        student = replace(tower, blocks=[replace(b, layers=copy.deepcopy(b.layers)) for b in tower.blocks])
        trained = nn.ModuleList(b.layers or nn.Linear(1, 1) for b in student.blocks).requires_grad_()  # RN50 has none
    optimiser = adamw(trained.to(cut.tokens.device).parameters(), 0)

    @torch.enable_grad()
    def train() -> Tensor:
        if (loss := student.top(cut, adapters).square().mean()).requires_grad:
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    with torch.no_grad():
        frozen = _typical(lambda: tower.top(cut))
        adapted = frozen if cut.shared is None else _typical(lambda: student.top(cut, adapters))
    return np.array([frozen, adapted, _typical(train)]) / len(cut.tokens)


@cache
def _operation() -> float:
    square = torch.ones(1024, 1024)
    return _typical(lambda: square @ square) / (2 * len(square) ** 3)


def _typical(work: Callable[[], Tensor]) -> float:
    return float(np.mean(seconds(work, 2)))


def expected_time(learner: Learner, stream: Stream) -> str:
    """In words, or none for a short run."""
    backbone, tower = learner.encoder, learner.encoder.image
    train = [image for task in stream.tasks[len(learner.tasks_) :] for image in task.images]
    sizes = [len(task.images) for task in stream.tasks]
    tests = np.bincount(stream.test_tasks, minlength=len(stream.tasks)).tolist()
    lacking = [_lacking(learner.inputs(images)) for images in (train, stream.test.images)]
    left = work(learner, backbone, sizes, tests, stream.kind == "cil", lacking)
    above = tower.cut_tokens * len(tower.blocks) * (left.top + 2 * left.training)
    if tower.tokens * len(tower.below) * left.trunk + above < LONG and left.algebra < LONG_ALGEBRA:
        return ""
    return duration(np.dot(left, unit_costs(learner, backbone, stream.test.images)))


def _lacking(inputs: Inputs) -> float:
    """The share of these images that the cache lacks, judged from a sample."""
    if inputs.cache is None or not len(inputs):
        return 1
    sample = inputs.images[:: math.ceil(len(inputs) / 200)]
    return float(np.mean([content_digest(image) not in inputs.cache for image in sample]))


def duration(seconds: float) -> str:
    for size, unit in [(86400, "days"), (3600, "h"), (60, "min")]:
        if seconds >= 2 * size:
            return f"{seconds / size:.{seconds < 10 * size:d}f} {unit}"
    return f"{seconds:.0f} s"

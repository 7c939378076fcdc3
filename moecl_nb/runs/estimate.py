"""How long a long run will take on this machine: the passes that it has left, times a few measured batches."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.data.images import Source, content_digest
from moecl_nb.data.tasks import Stream
from moecl_nb.learning.learner import Learner
from moecl_nb.method.expert import Bottleneck
from moecl_nb.settings import RECIPES

LONG = 5e6  # tokens times blocks: two minutes at the least on two cores. Shorter runs are not measured
# A training step in units of an expert's, for methods that also take weight gradients or ask a teacher.
HEAVIER = {"fine-tune": 1.4, "lwf": 3.7, "lwf-vr": 3.7, "icarl": 3.7, "zscl": 3.7, "dia": 1.5}


class Work(NamedTuple):
    """Images, or seconds for each image."""

    trunk: float
    top: float
    training: float


def work_left(learner: Learner, stream: Stream) -> Work:
    """For the tasks of the stream that the learner has not learned."""
    settings, sizes, done = learner.settings, np.bincount(stream.test_tasks), len(learner.tasks_)
    fresh, tests, tops, trained = 0, 0, 0.0, 0
    for t, task in list(enumerate(stream.tasks))[done:]:
        images = len(task.images)
        scored = sizes[: t + 1].sum() if stream.kind == "cil" and not learner.votes_once else sizes.sum()
        steps = settings.iterations and settings.iterations * min(settings.batch_size, images)
        if "depth" in learner.reads:
            experts = min(t + 1, settings.consulted or t + 1) if settings.statistics else 1
            flagging = t if learner.votes_once else bool(settings.statistics)
            tunes = RECIPES["methods"][settings.method].get("family") == "distiller"
            tops += images * (flagging + (not tunes)) + scored * experts
            fresh, tests = fresh + images * (1 + bool(flagging)), tests + scored * experts
            trained += steps or settings.epochs * images
        else:
            fresh += images
    train = [image for task in stream.tasks[done:] for image in task.images]
    trunk = fresh + trained if settings.augment else _passes(learner.inputs(train), fresh + trained)
    trunk += _passes(learner.inputs(stream.test.images), tests)
    return Work(trunk, tops, trained * HEAVIER.get(settings.method, 1))


def _passes(inputs: Inputs, uncached: int) -> float:
    """Through the trunk. What the cache lacks is judged from a sample."""
    if inputs.cache is None or not len(inputs):
        return uncached
    sample = inputs.images[:: math.ceil(len(inputs) / 200)]
    return len(inputs) * float(np.mean([content_digest(image) not in inputs.cache for image in sample]))


def seconds(work: Callable[[], torch.Tensor], repeats: int) -> list[float]:
    """Wall times after one warm-up. Reading the result makes a GPU finish."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return times[1:]


def unit_costs(learner: Learner, images: list[Source]) -> Work:
    """Measured on one pass of these images, with a bottleneck in place of whatever the method trains."""
    backbone, inputs = learner.encoder, Inputs(learner.encoder, images, learner.settings.transform)
    count = min(inputs.pass_size, len(images))

    def each(work: Callable[[], Any]) -> float:
        return float(np.mean(seconds(work, 2))) / count

    def trunk() -> Any:
        return backbone.image.trunk(inputs.transform(list(map(inputs.transform.decode, images[:count]))))

    tower, cut = backbone.image, trunk()
    adapters: Any = torch.nn.ModuleList(Bottleneck(block, tower.width, 64) for block in tower.blocks).to(
        backbone.device
    )

    def train() -> Any:
        return torch.autograd.grad(tower.top(cut, adapters).sum(), list(adapters.parameters()))[0]

    with torch.no_grad():
        top = each(lambda: tower.top(cut, adapters))
    return Work(each(lambda: trunk().tokens), top, each(train))


def announcement(learner: Learner, stream: Stream) -> str:
    """One line, or none for a short run."""
    tower, work = learner.encoder.image, work_left(learner, stream)
    above = tower.cut_tokens * len(tower.blocks) * (work.top + 2 * work.training)
    if tower.tokens * len(tower.below) * work.trunk + above < LONG:
        return ""
    with torch.random.fork_rng([]):
        seconds = np.dot(work, unit_costs(learner, stream.test.images))
    return f"{learner.settings.method} on {stream.name} will take about {duration(seconds)}. It resumes if stopped."


def duration(seconds: float) -> str:
    for size, unit in [(86400, "days"), (3600, "h"), (60, "min")]:
        if seconds >= 2 * size:
            return f"{seconds / size:.{seconds < 10 * size:d}f} {unit}"
    return f"{seconds:.0f} s"

"""Fine-tuning, LwF, LwF-VR, iCaRL and ZSCL as Zheng et al. (2023) run them on CLIP.

One trainer fine-tunes the top blocks of both towers. The methods differ in their teacher, and in the
images and texts on which the student must agree with it.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.tower import Cut, Tower
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.replay import herd
from moecl_nb.baselines.schedule import full_warmup
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError
from moecl_nb.learning import training
from moecl_nb.learning.learner import ADAPTING

SOFTENING = 2  # the temperature of distillation
RANDOM_TEXTS = 1000  # LwF-VR's, at full scale; a shorter task draws one for every five images


class Tops(nn.Module):
    """A trainable copy of all that lies above the cut."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.image, self.text = self._copied(backbone.image), self._copied(backbone.text)
        self.requires_grad_()

    def _copied(self, tower: Tower) -> Tower:
        blocks = [replace(block, layers=copy.deepcopy(block.layers)) for block in tower.blocks]
        head = copy.deepcopy(tower.head)
        first = [] if blocks[0].layers is None else [blocks[0].layers.ln_2, blocks[0].layers.mlp]
        self.layers.extend([*first, *(block.layers for block in blocks[1:]), head])
        return replace(tower, blocks=blocks, head=head)

    def embed(self, images: Cut) -> Tensor:
        return self.image.top(images)


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Agreement on the logits of images over texts, and of texts over images."""
    rows = F.cross_entropy(student / SOFTENING, (teacher / SOFTENING).softmax(1))
    columns = F.cross_entropy(student.T / SOFTENING, (teacher.T / SOFTENING).softmax(1))
    return SOFTENING**2 * (rows + columns)


class Distiller(Baseline):
    methods = ("fine-tune", "lwf", "lwf-vr", "icarl", "zscl")

    @property
    def reads(self) -> set[str]:
        own = {"fine-tune": set(), "icarl": {"distillation", "memory"}}.get(self.settings.method, {"distillation"})
        return ADAPTING | {"smoothing", "consolidation"} | own

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        """Training a whole tower keeps five copies of its weights, which leaves less room for activations."""
        inputs = super().inputs(images, rng)
        if self.encoder.device.type == "cpu" and not self.encoder.image.below:
            inputs.pass_size = max(1, inputs.pass_size // 2)
        return inputs

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        settings, logits = self.settings, self.encoder.logits
        prompts, targets = self.prompts([self.labels_[c] for c in classes]), self.on_device(task.targets)
        student, inputs = self.restored(Tops(self.encoder)), self.inputs(task.images, rng)
        if settings.method == "icarl":  # before training, so that the teacher holds the first task too
            self._remember(task.images, self.inputs(task.images).apply(student.embed)[0])
        plan = full_warmup(len(inputs), settings, rng)
        distillation = self._distillation(student, task, prompts, len(plan.rates), rng)
        average = [tensor.detach().clone() for tensor in student.parameters() if settings.method == "zscl"]
        start = [
            self.state_.get(f"network.{name}", tensor.detach().clone()).to(tensor.device)
            for name, tensor in student.named_parameters()
            if settings.consolidation
        ]

        def loss(batch: Cut, index: Tensor, texts: Tensor) -> Tensor:
            scores = logits(student.embed(batch), texts)
            return F.cross_entropy(scores, targets[index], label_smoothing=settings.smoothing)

        def penalties(done: int) -> Iterator[Tensor | int]:
            for term in distillation(done):
                drift = (F.mse_loss(*pair, reduction="sum") for pair in zip(student.parameters(), start, strict=False))
                yield term + settings.consolidation * sum(drift)

        @torch.no_grad()
        def snapshot(step: int) -> None:
            """ZSCL's weight ensemble: the mean of the starting weights and of a few snapshots."""
            every = 100 if len(plan.rates) >= 1000 else min(10, max(1, len(plan.rates) // 4))
            if settings.method == "zscl" and step % every == 0:
                torch._foreach_lerp_(average, list(student.parameters()), 1 / (step // every + 1))

        optimiser = training.adamw(student.parameters(), settings.lr)
        training.fit(optimiser, plan, inputs, loss, lambda: student.text.top(prompts), penalties, snapshot, average)
        if settings.method == "zscl":
            for tensor, mean in zip(student.parameters(), average, strict=True):
                tensor.data = mean
        self.keep_network(student)

    def _distillation(
        self, student: Tops, task: Task, prompts: Cut, steps: int, rng: np.random.Generator
    ) -> Callable[[int], Iterator]:
        """Gives the term of each step after those that are done. The teacher cannot move with the student."""
        method, images = self.settings.method, task.images
        if method == "zscl":
            if self.reference_data is None:
                raise InputError("zscl needs reference images and captions. Set `reference_data` to a Task.")
            images, prompts = self.reference_data.images, self.prompts(self.reference_data.classes)
        elif method == "icarl":
            images = self.kept_images()[0]
        elif method == "lwf-vr":
            prompts = self._random_texts(min(RANDOM_TEXTS, len(images) // 5 + 2), *rng.spawn(1))
        if method == "fine-tune":
            return lambda done: repeat(0)
        teacher: Any = self.encoder if method == "zscl" else self.restored(Tops(self.encoder)).requires_grad_(False)
        texts, inputs = teacher.text.top(prompts), self.inputs(images, rng)
        plan = list(map(inputs.parts, training.shuffled(np.arange(len(images)), steps, self.settings, rng)))

        def terms(done: int) -> Iterator[Tensor]:
            """The term ties a batch's images together, so a batch in parts recomputes each on the way back."""
            parts = inputs.batches([part for step in plan[done:] for part in step])
            for step in plan[done:]:
                cuts = list(islice(parts, len(step)))
                ours = [
                    checkpoint(student.embed, c, use_reentrant=False) if cuts[1:] else student.embed(c) for c in cuts
                ]
                theirs = [teacher.image.top(cut) for cut in cuts]
                pair = (self.encoder.logits(torch.cat(embeddings), texts) for embeddings in (ours, theirs))
                yield self.settings.distillation * distillation_loss(*pair)

        return terms

    def _random_texts(self, count: int, rng: np.random.Generator) -> Cut:
        start, end = self.encoder.tokenize("").tolist()
        ids = np.pad(rng.integers(start, size=(count, 10)), [(0, 0), (1, 1)], constant_values=[(0, 0), (start, end)])
        return self.encoder.text.trunk(self.on_device(ids), self.on_device(np.full(count, 11)))

    def _remember(self, images: list[Source], features: Tensor) -> None:
        picked = herd(features, self.settings.memory // (len(self.tasks_) + 1))
        kept, tasks = self.kept_images()
        self.keep_memory(kept + [images[i] for i in picked], np.append(tasks, [len(self.tasks_)] * len(picked)))

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        network = self.restored(Tops(self.encoder))
        return self.encoder.logits(inputs.apply(network.embed)[0], network.text.top(self.prompts())).cpu().numpy()

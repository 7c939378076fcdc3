"""Mixing Expertise with Confidence: one isolated expert per task, trained and weighed by confidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load, save
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.pixels import to_device
from moecl_nb.backbone.tower import Cut
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Stream, Task
from moecl_nb.errors import InputError
from moecl_nb.method import store, temperature, training, weighting
from moecl_nb.method.expert import Expert, shared_work
from moecl_nb.method.gaussian import Gaussians, reach
from moecl_nb.method.learner import Learner
from moecl_nb.method.weighting import Vote


@dataclass(frozen=True, eq=False)
class Member:
    """A trained expert and what it remembers of its task. None of it ever changes."""

    expert: Expert
    classes: Tensor  # (own,) positions among the model's classes
    texts: Tensor  # (own, embedding) its own prompts, with which it flags later tasks
    gaussians: Gaussians
    reach: Tensor

    @cached_property
    def files(self) -> dict[str, bytes]:
        statistics = {
            "classes": self.classes,
            "texts": self.texts,
            "reach": self.reach,
            **self.gaussians._asdict(),
        }
        files = {
            "adapter_model.safetensors": save(dict(self.expert.tensors())),
            "task.safetensors": save(statistics),
        }
        return files | (
            {"adapter_config.json": self.expert.peft_config()} if self.expert.settings.adapter == "lora" else {}
        )

    @classmethod
    def from_files(cls, expert: Expert, files: dict[str, bytes]) -> "Member":
        expert.assign(load(files["adapter_model.safetensors"]))
        task = {name: tensor.to(expert.backbone.device) for name, tensor in load(files["task.safetensors"]).items()}
        gaussians = Gaussians(task["means"], task["whiteners"])
        return cls(expert.requires_grad_(False), task["classes"], task["texts"], gaussians, task["reach"])


class Flags(NamedTuple):
    """How the latest task's training images looked to the experts. For study; it is never saved with a model."""

    flags: np.ndarray  # (earlier experts, images) who flagged what
    earlier_confidence: np.ndarray  # (earlier experts, images)
    own_confidence: np.ndarray  # (images,) the new expert's, after training


class ExpertMixture(Learner):
    """Continual learning on a frozen CLIP. Settings are keyword arguments; see docs/settings.md.

    >>> model = ExpertMixture().partial_fit(images, labels)  # one call is one task
    >>> model.predict(images)
    """

    methods = ("moe", "moe-released")

    members_: tuple[Member, ...] = ()
    flags_: Flags

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        inputs = super().inputs(images, rng)
        inputs.share = shared_work(self.backbone, self.settings)
        return inputs

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        settings, device = self.settings, self.backbone.device
        batch_rng, crop_rng = rng.spawn(2)
        inputs, prompts = self.inputs(task.images, crop_rng), self.prompts([self.labels_[c] for c in classes])
        targets = to_device(task.targets, device)

        earlier = inputs.apply(*(member.expert.embed_images for member in self.members_)) if self.members_ else []
        flags, confidence = self._flag(earlier, classes[task.targets])
        tau = to_device(temperature.temperatures(flags.any(axis=0), settings), device)

        expert = Expert(self.backbone, settings)

        def loss(batch: Cut, index: Tensor) -> Tensor:
            return temperature.tempered_loss(expert(batch, prompts), targets[index], tau[index], settings)

        if len(classes) > 1:  # one class gives no gradient
            lr = settings.lr * (task.lr_scale if settings.domain_lr else 1)
            if settings.order == "mixed":
                plan = training.mixed(len(inputs), settings, batch_rng)
            else:
                plan = training.two_phase(flags.any(axis=0), settings, batch_rng)
            losses = (loss(*step) for step in inputs.indexed(plan.batches))
            training.descend(training.adamw(expert.train().parameters(), lr), plan.rates, losses)
        expert.eval().requires_grad_(False)

        (embeddings,), texts = inputs.apply(expert.embed_images), expert.embed_prompts(prompts)
        gaussians = Gaussians.fit(embeddings, targets, settings)
        may_fall_back = settings.fallback == "distance" or self.unlearned().sum() > len(classes)
        limit = torch.tensor(reach(embeddings, targets, settings) if may_fall_back else torch.inf)
        self.members_ = (*self.members_, Member(expert, to_device(classes, device), texts, gaussians, limit))
        self.flags_ = Flags(flags, confidence, self.backbone.logits(embeddings, texts).softmax(1).amax(1).cpu().numpy())

    def _flag(self, embeddings: list[Tensor], truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Eq. 3, where confidence is an expert's largest probability among its own classes."""
        confidence = np.empty((len(self.members_), len(truth)), np.float32)
        wrong = np.empty(confidence.shape, bool)
        for i, (member, embedded) in enumerate(zip(self.members_, embeddings, strict=True)):
            best = self.backbone.logits(embedded, member.texts).softmax(1).max(1)
            confidence[i], wrong[i] = (
                best.values.cpu().numpy(),
                member.classes[best.indices].cpu().numpy() != truth,
            )
        flags = temperature.flag(confidence, self.settings.percentile)
        return flags & wrong if self.settings.flag == "confident-wrong" else flags, confidence

    @torch.no_grad()
    def votes(self, inputs: Inputs, members: Sequence[Member], prompts: Cut, known: Sequence[int]) -> list[Vote]:
        """Each expert sees each image and prompt once. `known` lists how many prompts count at each step."""

        def voter(member: Member) -> Any:
            texts = member.expert.embed_prompts(prompts)
            last = to_device(np.array(known) - 1, self.backbone.device)

            def vote(batch: Cut) -> Tensor:
                embeddings = member.expert.embed_images(batch)
                logits = self.backbone.logits(embeddings, texts)
                distance = member.gaussians.distance(embeddings)[:, None]
                return torch.cat([logits[:, member.classes], logits.logcumsumexp(1)[:, last], distance], dim=1)

            return vote

        votes = []
        for member, columns in zip(members, inputs.apply(*map(voter, members)), strict=True):
            logits, normalisers, distance = np.split(columns.cpu().numpy(), [len(member.classes), -1], axis=1)
            votes.append(
                Vote(
                    member.classes.cpu().numpy(),
                    logits,
                    normalisers,
                    distance[:, 0],
                    member.reach.cpu().numpy(),
                )
            )
        return votes

    def _frozen(self, inputs: Inputs) -> np.ndarray:
        return self.zero_shot(inputs.frozen).cpu().numpy()

    def _scores(self, inputs: Inputs) -> np.ndarray:
        votes = self.votes(inputs, self.members_, self.prompts(), [len(self.labels_)])
        frozen = self._frozen(inputs) if self.unlearned().any() else None
        return weighting.mix(
            votes, len(self.labels_), self.settings.zeta, frozen=frozen, fallback=self.settings.fallback
        )

    def explain(self, images: Iterable[Any]) -> pd.DataFrame:
        """A row for each image and expert: its distance, its weight, its best class and that class's probability."""
        if not self.members_:
            raise InputError("The model has no experts yet. Call partial_fit first.")
        tables, start = [], 0
        for inputs in self._chunks(images):
            votes = self.votes(inputs, self.members_, self.prompts(), [len(self.labels_)])
            tables.append(weighting.explain(votes, self.classes_, self.settings.zeta, first_image=start))
            start += len(inputs)
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def observe(self, test: Inputs, stream: Stream) -> dict[str, np.ndarray]:
        """Only the newest expert votes: the others' votes are already on record, for every step."""
        (vote,) = self.votes(test, self.members_[-1:], self.prompts(stream.classes), stream.known)
        first_of_many_domains = len(self.members_) == 1 and self.unlearned().any()
        return (
            vote._asdict() | self.flags_._asdict() | ({"frozen": self._frozen(test)} if first_of_many_domains else {})
        )

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for member in self.members_ for tensor in member.expert.parameters())

    def parts(self) -> store.Parts:
        return {f"expert-{i}": member.files for i, member in enumerate(self.members_, 1)}

    def _restore(self, parts: store.Parts) -> None:
        files = [parts[f"expert-{i + 1}"] for i in range(len(self.tasks_))]
        self.members_ = tuple(Member.from_files(Expert(self.backbone, self.settings), own) for own in files)

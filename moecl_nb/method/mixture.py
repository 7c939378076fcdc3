"""Mixing Expertise with Confidence: one isolated expert per task, trained and weighed by confidence."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.pixels import to_device
from moecl_nb.backbone.tower import Cut
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Task
from moecl_nb.errors import checked
from moecl_nb.learning import store, training
from moecl_nb.learning.learner import Learner
from moecl_nb.method import temperature, weighting
from moecl_nb.method.expert import Expert, shared_work
from moecl_nb.method.weighting import Gaussians, Vote


class Member(NamedTuple):
    """A trained expert, with what it remembers of its task. None of it ever changes."""

    expert: Expert
    classes: Tensor  # (own,) positions among the model's classes
    texts: Tensor  # (own, embedding) its own prompts, with which it flags later tasks
    gaussians: Gaussians
    reach: Tensor


class Flags(NamedTuple):
    """How the latest task's training images looked to the experts. For study; it is never saved with a model."""

    flags: np.ndarray  # (earlier experts, images) who flagged what
    earlier_confidence: np.ndarray  # (earlier experts, images)
    own_confidence: np.ndarray  # (images,) the new expert's, after training


class Decision(NamedTuple):
    classes: np.ndarray  # (images, classes) log-scores
    groups: np.ndarray  # each expert's log-score for each of its classes, side by side
    deferred: np.ndarray | bool = False  # (images,) whether frozen CLIP answered alone


class Rule:
    """How the experts' votes become one answer. This one is the paper's Eq. 8, and learns nothing of its own."""

    def after(self, model: "Mixture", task: Task, classes: np.ndarray, inputs: Inputs) -> Self:
        """The rule once the model has learned this task."""
        return self

    def decide(self, model: "Mixture", inputs: Inputs) -> Decision:
        (cast, weights), fallback = self.shares(model, inputs), model.settings.fallback
        frozen = model.zero_shot(inputs.frozen).cpu().numpy() if model.unlearned().any() else None
        scores = weighting.mix(cast, len(model.labels_), weights, frozen=frozen, fallback=fallback)
        deferred = frozen is not None and fallback == "distance" and weighting.foreign(cast)
        return Decision(scores, np.hstack(weighting.weighted_votes(cast, weights)), deferred)

    def shares(self, model: "Mixture", inputs: Inputs) -> tuple[list[Vote], np.ndarray]:
        """The votes as the rule reads them, and each expert's log-weight (experts, images)."""
        cast = votes(model.members_, inputs, model.prompts(), [len(model.labels_)])
        distance = np.stack([vote.distance for vote in cast])
        confidence = np.exp([vote.log_probabilities().max(axis=1) for vote in cast])
        return cast, checked(model.weigh_experts, distance.shape, distance, confidence)

    def parts(self) -> store.Parts:
        return {}


class Mixture(Learner):
    """A subclass can replace `flag_images`, `loss` or `weigh_experts`."""

    members_: tuple[Member, ...] = ()
    flags_: Flags
    rule_ = Rule()

    def flag_images(self, confidence: np.ndarray, wrong: np.ndarray) -> np.ndarray:
        """Eq. 3: which of a new task's images each earlier expert flags. All three are (experts, images).

        `confidence` is an expert's largest probability among its own classes, and `wrong` whether that class is wrong.
        """
        flags, kind = temperature.flag(confidence, self.settings.percentile), self.settings.flag
        if kind == "random":  # a control: as many images, chosen blindly
            return np.random.default_rng([self.settings.seed, len(self.tasks_), 1]).permutation(flags, axis=1)
        return flags & wrong if kind == "confident-wrong" else flags

    def loss(self, logits: Tensor, targets: Tensor, tau: Tensor) -> Tensor:
        """Eq. 4: the mean over some images, from their logits (images, classes), classes and temperatures."""
        return temperature.tempered_loss(logits, targets, tau, self.settings)

    def weigh_experts(self, distance: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """Eq. 8: the logarithm of each expert's weight for each image. All three are (experts, images).

        `distance` is Eq. 7, and `confidence` the largest probability that an expert gives to a class of its own.
        """
        return weighting.log_weights(distance, self.settings.zeta)

    @property
    def uses_flags(self) -> bool:
        return True

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        inputs = super().inputs(images, rng)
        inputs.share = shared_work(self.encoder, self.settings)
        return inputs

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        settings, encoder, labels = self.settings, self.encoder, [self.labels_[c] for c in classes]
        batch_rng, crop_rng = rng.spawn(2)
        inputs, prompts = self.inputs(task.images, crop_rng), self.prompts(labels)
        targets = to_device(task.targets, encoder.device)

        # Earlier experts flag the images that they are surest of (Eq. 3).
        confidence, chosen = surest(self.members_ if self.uses_flags else (), inputs)
        flags = np.zeros(confidence.shape, bool)
        if len(confidence):
            flags = checked(self.flag_images, flags.shape, confidence, chosen != classes[task.targets]).astype(bool)

        # A new expert trains, with a lower temperature on those (Eq. 4). It needs two prompts to choose between.
        expert = Expert(encoder, settings)
        if len(labels) > 1 and all(label.prompt for label in labels):
            self._train(expert, inputs, prompts, targets, np.asarray(flags.any(axis=0)), task.lr_scale, batch_rng)
        expert.eval().requires_grad_(False)

        # It is frozen for good, and remembers where its images lie (Eq. 7).
        (embeddings,), texts = inputs.apply(expert.embed_images), expert.embed_prompts(prompts)
        gaussians, reach = Gaussians.fit(embeddings, targets, settings), torch.inf
        if not settings.statistics and (settings.fallback == "distance" or self.unlearned().sum() > len(classes)):
            reach = weighting.reach(embeddings, targets, settings)
        self.members_ += (Member(expert, to_device(classes, encoder.device), texts, gaussians, torch.tensor(reach)),)
        self.flags_ = Flags(flags, confidence, encoder.logits(embeddings, texts).softmax(1).amax(1).cpu().numpy())
        self.rule_ = self.rule_.after(self, task, classes, inputs)

    def _train(
        self,
        expert: Expert,
        inputs: Inputs,
        prompts: Cut,
        targets: Tensor,
        flagged: np.ndarray,
        lr_scale: float,
        rng: np.random.Generator,
    ) -> None:
        settings = self.settings
        tau, mixed = to_device(temperature.temperatures(flagged, settings), targets.device), settings.order == "mixed"
        plan = training.mixed(len(inputs), settings, rng) if mixed else temperature.two_phase(flagged, settings, rng)
        # Balanced softmax (Ren et al., 2020): with the classes' sizes in its logits, the expert need not learn them.
        sizes = targets.bincount(minlength=len(prompts.tokens)).clamp(min=1).log() * settings.balance

        def loss(batch: Cut, index: Tensor, texts: Tensor) -> Tensor:
            logits = self.encoder.logits(expert.embed_images(batch), texts) + sizes
            return checked(self.loss, (), logits, targets[index], tau[index])

        optimiser = training.adamw(expert.train().parameters(), settings.lr * (lr_scale if settings.domain_lr else 1))
        training.fit(optimiser, plan, inputs, loss, lambda: expert.embed_prompts(prompts))

    def _scores(self, inputs: Inputs) -> np.ndarray:
        return self.rule_.decide(self, inputs).classes


def surest(members: Sequence[Member], inputs: Inputs) -> np.ndarray:
    """(2, experts, images): each expert's largest probability among its own classes, and which class that is."""

    def answer(member: Member, batch: Cut) -> Tensor:
        best = inputs.backbone.logits(member.expert.embed_images(batch), member.texts).softmax(1).max(1)
        return torch.stack([best.values, member.classes[best.indices]], dim=1)

    answers = [own.cpu().numpy() for own in inputs.apply(*(partial(answer, member) for member in members))]
    return np.array(answers, np.float32).reshape(len(members), len(inputs), 2).transpose(2, 0, 1)


@torch.no_grad()
def votes(members: Sequence[Member], inputs: Inputs, prompts: Cut, known: Sequence[int]) -> list[Vote]:
    """Each expert sees each image and prompt once. `known` lists how many prompts count at each step."""
    last = to_device(np.array(known) - 1, inputs.backbone.device)

    def voter(member: Member) -> Any:
        texts = member.expert.embed_prompts(prompts)

        def vote(batch: Cut) -> Tensor:
            embeddings = member.expert.embed_images(batch)
            logits, distance = inputs.backbone.logits(embeddings, texts), member.gaussians.distance(embeddings)
            return torch.cat([logits[:, member.classes], logits.logcumsumexp(1)[:, last], distance[:, None]], dim=1)

        return vote

    cast = []
    for member, columns in zip(members, inputs.apply(*map(voter, members)), strict=True):
        logits, normalisers, distance = np.split(columns.cpu().numpy(), [len(member.classes), -1], axis=1)
        cast.append(Vote(member.classes.cpu().numpy(), logits, normalisers, distance[:, 0], member.reach.cpu().numpy()))
    return cast

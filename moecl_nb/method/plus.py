"""moe-plus: class statistics in frozen CLIP's space and in every expert's, joined with the experts' votes.

Each new task passes through all earlier experts, which gives its class means in their spaces. Older classes
reach a new expert's space by a ridge map from the frozen one. To predict, the frozen statistics pick the few
experts that can matter for an image, and only those are run. docs/method.md has the whole recipe.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.method.statistics import ClassStatistics

# Chosen on validation data, once for all datasets.
MAP_RIDGE = 0.3  # relative to the features' mean variance
SPREAD = 0.3  # the variance within a class of unit-length features, before any is observed
STATISTICS_WEIGHT, EXPERT_WEIGHT = 0.06, 0.6  # they also calibrate the probabilities
HALF_TRUST = 15  # a class with this many images leans half on them, and half on zero-shot CLIP


@dataclass(frozen=True, eq=False)
class Space:
    """Linear discriminant analysis over groups: one for each class of each task."""

    statistics: ClassStatistics

    def add(self, features: Tensor, groups: Tensor, total: int) -> "Space":
        return Space(self.statistics.add(F.normalize(features), groups, total).rounded())

    def carried(self, source: Tensor, target: Tensor) -> "Space":
        """These statistics in another space, by a map fitted to the same images in both."""
        source, target = (F.normalize(features).cpu().double() for features in (source, target))
        centre, shift, identity = source.mean(0), (target - source).mean(0), torch.eye(source.shape[1])
        gram = (source - centre).T @ (source - centre)
        ridge = MAP_RIDGE * (gram.trace() + SPREAD) / len(gram)
        change = torch.linalg.solve(gram + ridge * identity, (source - centre).T @ (target - source))
        counts, means, scatter = (part.double() for part in self.statistics)
        means = means + shift + (means - centre) @ change
        return Space(ClassStatistics(counts, means, (identity + change).T @ scatter @ (identity + change)))

    @cached_property
    def _discriminant(self) -> tuple[Tensor, Tensor]:
        """The covariance is shrunk towards a sphere that counts as one image for each dimension."""
        counts, _, scatter = (part.double() for part in self.statistics)
        width, freedom = len(scatter), (counts - 1).relu().sum()
        sphere = (scatter.trace() + SPREAD) / (freedom + 1) * torch.eye(width)
        weights, biases = self.statistics.discriminant((scatter + sphere) / (freedom + width))
        return weights.float(), biases.float()

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features).cpu(), *self._discriminant)


def extended(spaces: Sequence[Space], features: Sequence[Tensor], targets: Tensor, classes: int) -> tuple[Space, ...]:
    """The spaces after a task. `features` has its images in the frozen space, then in each expert's, if wanted."""
    spaces = [*spaces] or [Space(ClassStatistics.empty(features[0].shape[1]))]
    if len(features) > 1:
        spaces.append(spaces[0].carried(features[0], features[-1]))
    before = len(spaces[0].statistics.counts)
    return tuple(
        space.add(own, before + targets, before + classes) for space, own in zip(spaces, features, strict=True)
    )


def combine(statistics: Tensor, experts: Tensor, zero_shot: Tensor, counts: Tensor) -> Tensor:
    """One log-score from the statistics' logits and two log-probabilities, each (images, groups)."""
    trust = counts / (counts + HALF_TRUST)
    learned = (STATISTICS_WEIGHT * statistics).log_softmax(1) + EXPERT_WEIGHT * experts
    return torch.where(counts > 0, torch.lerp(zero_shot, learned, trust), -torch.inf)


def scores(
    spaces: Sequence[Space],
    owners: Tensor,
    frozen: Tensor,
    zero_shot: Tensor,
    consulted: int | None,
    ask: Callable[[int, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """(images, groups). `ask(expert, images)` gives that expert's features, and its log-probabilities by group."""
    counts, statistics = spaces[0].statistics.counts, spaces[0].logits(frozen)
    first_guess, experts = combine(statistics, zero_shot, zero_shot, counts), zero_shot.clone()
    by_expert = torch.stack([first_guess[:, owners == expert].amax(1) for expert in owners.unique()], dim=1)
    chosen = by_expert.topk(min(consulted or len(owners), by_expert.shape[1])).indices
    adapted = torch.zeros_like(statistics)
    for expert in chosen.unique().tolist():
        images, own = (chosen == expert).any(1).nonzero()[:, 0], (owners == expert).nonzero()[:, 0]
        features, log_probabilities = ask(expert, images)
        experts[images[:, None], own] = log_probabilities[:, own]
        if len(spaces) > 1:
            adapted[images] += spaces[expert + 1].logits(features) / chosen.shape[1]
    return combine(adapted if len(spaces) > 1 else statistics, experts, zero_shot, counts)

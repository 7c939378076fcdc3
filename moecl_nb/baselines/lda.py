"""Streaming linear discriminant analysis on frozen CLIP's image embeddings (after Hayes and Kanan, 2020)."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.data.tasks import Task
from moecl_nb.learning.learner import ENCODING


class ClassStatistics(NamedTuple):
    """Class means with one shared covariance, as running sums in float64 on the CPU."""

    counts: Tensor  # (groups,) images in each group
    means: Tensor  # (groups, width)
    scatter: Tensor  # (width, width) summed squared deviations from each group's mean

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in [(0,), (0, width), (width, width)]))

    def add(self, features: Tensor, groups: Tensor, total: int) -> "ClassStatistics":
        """The statistics of the old images and these together. A group may be new, old or empty; `total` counts all."""
        features, groups = features.cpu().double(), groups.cpu()
        extra = total - len(self.counts)
        old_counts, old_means = F.pad(self.counts.double(), (0, extra)), F.pad(self.means.double(), (0, 0, 0, extra))
        counts = old_counts + groups.bincount(minlength=len(old_counts))
        means = (old_means * old_counts[:, None]).index_add(0, groups, features) / counts.clamp(min=1)[:, None]
        moved = ((old_means - means) * old_counts.sqrt()[:, None])[groups.unique()]
        deviations = torch.cat([features - means[groups], moved])
        return ClassStatistics(counts, means, self.scatter + deviations.T @ deviations)

    def discriminant(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (groups, width) and biases of the Gaussians' log-densities, less what all groups share."""
        weights = torch.cholesky_solve(self.means.double().T, torch.linalg.cholesky(covariance)).T
        return weights, (-0.5 * (weights * self.means).sum(1)).masked_fill(self.counts == 0, -torch.inf)


class StreamingLda(Baseline):
    methods = ("lda",)

    @property
    def reads(self) -> set[str]:
        return ENCODING | {"shrinkage"}

    @property
    def needs_names(self) -> bool:
        return False

    def _statistics(self, width: int) -> ClassStatistics:
        return ClassStatistics(**self.state_) if self.state_ else ClassStatistics.empty(width)

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        features = F.normalize(self.inputs(task.images).frozen)
        self.keep(
            **self._statistics(features.shape[1])
            .add(features, torch.tensor(classes[task.targets]), len(self.labels_))
            ._asdict()
        )

    def _scores(self, inputs: Inputs) -> np.ndarray:
        features = F.normalize(inputs.frozen).cpu().double()
        statistics, width, shrinkage = self._statistics(features.shape[1]), features.shape[1], self.settings.shrinkage
        sample = statistics.scatter / statistics.counts.sum()
        spherical = max(float(sample.trace()) / width, 1e-6) * torch.eye(width)  # one image a class has no spread
        weights, biases = statistics.discriminant((1 - shrinkage) * sample + shrinkage * spherical)
        scores = F.pad(F.linear(features, weights, biases), (0, len(self.labels_) - len(biases)))  # later candidates
        return self.defer(scores, self.zero_shot(inputs.frozen))

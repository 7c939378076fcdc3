"""Class means with one shared covariance, kept as running sums: linear discriminant analysis without the images."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class ClassStatistics(NamedTuple):
    """On the CPU. Sums and solves are done in float64."""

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

    def rounded(self) -> "ClassStatistics":
        """Half the size."""
        return ClassStatistics(*(part.float().contiguous() for part in self))

    def discriminant(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (groups, width) and biases of the Gaussians' log-densities, less what all groups share."""
        weights = torch.cholesky_solve(self.means.double().T, torch.linalg.cholesky(covariance)).T
        return weights, (-0.5 * (weights * self.means).sum(1)).masked_fill(self.counts == 0, -torch.inf)

"""Mahalanobis weighting (section 3.3): a Gaussian for each expert (Eq. 7), and from their votes one answer (Eq. 8)."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import log_softmax
from threadpoolctl import ThreadpoolController
from torch import Tensor

from moecl_nb.errors import TrainingError
from moecl_nb.settings import Settings

# Ledoit-Wolf does not shrink one or two images, so n images get at least this share over n of the
# embedding's mean square as variance. It is roughly how much CLIP's embeddings vary within a task.
VARIANCE_FLOOR = 0.25

_thread_pools = cache(ThreadpoolController)


def covariance(embeddings: Tensor, settings: Settings) -> Tensor:
    """Regularised, because a task can have fewer images than dimensions."""
    count, width = embeddings.shape
    centred, identity = embeddings - embeddings.mean(0), torch.eye(width, dtype=embeddings.dtype)
    if settings.covariance == "ridge":
        return centred.T @ centred / max(count - 1, 1) + settings.ridge * identity
    sample = centred.T @ centred / count
    shrinkage = _shrinkage(centred) if count > 2 else 0.0
    floor = VARIANCE_FLOOR * embeddings.square().mean() / count
    return (1 - shrinkage) * sample + torch.maximum(shrinkage * sample.trace() / width, floor) * identity


def _shrinkage(centred: Tensor) -> float:
    from sklearn.covariance import ledoit_wolf_shrinkage

    with _thread_pools().limit(limits=1, user_api="blas"):  # NumPy's idle threads would spin against torch's
        return float(ledoit_wolf_shrinkage(centred.numpy(), assume_centered=True))


class Gaussians(NamedTuple):
    """One for the task or, in the ablation of Table 12, one for each class."""

    means: Tensor  # (gaussians, embedding)
    whiteners: Tensor  # (gaussians, embedding, embedding): W W' is the inverse covariance

    @classmethod
    def fit(cls, embeddings: Tensor, targets: Tensor, settings: Settings) -> Self:
        if not embeddings.isfinite().all():
            raise TrainingError("the expert's embeddings are not finite.")
        exact, targets = embeddings.cpu().double(), targets.cpu()
        groups = [exact] if settings.gaussians == "task" else [exact[targets == c] for c in targets.unique()]
        identity = torch.eye(exact.shape[1], dtype=exact.dtype)
        factors = [torch.linalg.cholesky(covariance(group, settings), upper=True) for group in groups]
        whiteners = [torch.linalg.solve_triangular(factor, identity, upper=True) for factor in factors]
        means = [group.mean(0) for group in groups]
        return cls(*(torch.stack(part).float().contiguous().to(embeddings.device) for part in (means, whiteners)))

    def distance(self, embeddings: Tensor) -> Tensor:
        """Eq. 7, to the nearest Gaussian."""
        distances = [((embeddings - mean) @ whitener).norm(dim=1) for mean, whitener in zip(*self, strict=True)]
        return torch.stack(distances).amin(0)


def reach(embeddings: Tensor, targets: Tensor, settings: Settings, folds: int = 5) -> float:
    """Appendix G's 99th-percentile distance, from held-out folds: a fit's own images lie too near it."""
    if len(embeddings) < 2:
        return 0.0
    held_out = []
    for fold in range(min(folds, len(embeddings))):
        held = torch.arange(len(embeddings), device=embeddings.device) % folds == fold
        held_out.append(Gaussians.fit(embeddings[~held], targets[~held], settings).distance(embeddings[held]))
    return float(torch.cat(held_out).quantile(0.99))


class Vote(NamedTuple):
    """What one expert says of some images."""

    classes: np.ndarray  # (own,) the classes that it was trained on
    logits: np.ndarray  # (images, own)
    normalisers: np.ndarray  # (images, steps): log-sum-exp of its logits over all classes known at each step
    distance: np.ndarray  # (images,) Eq. 7
    reach: np.ndarray  # () the distance within which images look like its task

    def log_probabilities(self, step: int = -1) -> np.ndarray:
        """Its own columns of a softmax over all known classes. The rest is dropped: that is how it abstains."""
        return self.logits - self.normalisers[:, step, None]


def log_weights(distances: np.ndarray, zeta: float | None) -> np.ndarray:
    """The log of Eq. 8's weights, from (experts, images) distances."""
    closeness = np.zeros_like(distances) if zeta is None else 1 / (zeta * (distances.astype(np.float64) + 1e-6))
    return log_softmax(closeness, axis=0)


def weighted_votes(votes: Sequence[Vote], weights: np.ndarray, step: int = -1) -> list[np.ndarray]:
    return [vote.log_probabilities(step) + weight[:, None] for vote, weight in zip(votes, weights, strict=True)]


def mix(
    votes: Sequence[Vote],
    known: int,
    weights: np.ndarray,
    step: int = -1,
    frozen: np.ndarray | None = None,
    fallback: str = "softmax",
) -> np.ndarray:
    """Eq. 8 as log-scores (images, known), from `log_weights`. A class that several experts know takes its best score.

    `frozen` is frozen CLIP's log-softmax, which answers for the classes that no expert has learned.
    """
    scores = np.full((len(votes[0].distance), known), -np.inf, np.float32)
    unlearned = np.ones(known, bool)
    for vote, weighted in zip(votes, weighted_votes(votes, weights, step), strict=True):
        scores[:, vote.classes] = np.maximum(scores[:, vote.classes], weighted)
        unlearned[vote.classes] = False
    if frozen is None or not unlearned.any():
        return scores
    if fallback == "softmax":
        return np.where(unlearned, frozen, scores)
    return np.where(foreign(votes)[:, None], frozen, scores)


def foreign(votes: Sequence[Vote]) -> np.ndarray:
    """Appendix G: which images lie beyond the reach of every expert."""
    return np.all([vote.distance > vote.reach for vote in votes], axis=0)

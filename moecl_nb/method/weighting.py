"""From the experts' votes to one answer (section 3.3, Eq. 8). Plain arithmetic, so stored runs can redo it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_softmax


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


def weighted_votes(votes: Sequence[Vote], zeta: float | None, step: int = -1) -> list[np.ndarray]:
    weights = log_weights(np.stack([vote.distance for vote in votes]), zeta)
    return [vote.log_probabilities(step) + weight[:, None] for vote, weight in zip(votes, weights, strict=True)]


def mix(
    votes: Sequence[Vote],
    known: int,
    zeta: float | None,
    step: int = -1,
    frozen: np.ndarray | None = None,
    fallback: str = "softmax",
) -> np.ndarray:
    """Eq. 8 as log-scores (images, known). A class that several experts know takes its best score.

    `frozen` is frozen CLIP's log-softmax, which answers for the classes that no expert has learned.
    """
    scores = np.full((len(votes[0].distance), known), -np.inf, np.float32)
    unlearned = np.ones(known, bool)
    for vote, weighted in zip(votes, weighted_votes(votes, zeta, step), strict=True):
        scores[:, vote.classes] = np.maximum(scores[:, vote.classes], weighted)
        unlearned[vote.classes] = False
    if frozen is None or not unlearned.any():
        return scores
    if fallback == "softmax":
        return np.where(unlearned, frozen, scores)
    foreign = np.all([vote.distance > vote.reach for vote in votes], axis=0)
    return np.where(foreign[:, None], frozen, scores)


def explain(votes: Sequence[Vote], names: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
    """Each image's path through the experts, who are numbered from 1. `weights` are logarithms."""
    distances = np.stack([vote.distance for vote in votes])
    columns = {
        "distance": distances,
        "weight": np.exp(weights),
        "best_class": np.stack([names[vote.classes[vote.logits.argmax(axis=1)]] for vote in votes]),
        "probability": np.exp([vote.log_probabilities().max(axis=1) for vote in votes]),
    }
    expert, image = np.indices(distances.shape)
    columns = {"image": image, "expert": expert + 1, **columns}
    table = pd.DataFrame({name: column.T.ravel() for name, column in columns.items()})
    return table.assign(score=table.weight * table.probability)

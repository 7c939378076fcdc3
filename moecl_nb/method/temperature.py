"""Confidence-guided temperature (section 3.2): earlier experts flag images, and the new one weighs them more."""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.learning.training import Plan, cosine, shuffled
from moecl_nb.settings import Settings


def flag(confidence: np.ndarray, percentile: float) -> np.ndarray:
    """Eq. 3. From (experts, images) confidences, which images each expert is most sure of."""
    return confidence >= np.percentile(confidence, percentile, axis=1, keepdims=True)


def temperatures(flagged: np.ndarray, settings: Settings) -> np.ndarray:
    """The tau of Eq. 4 for each image."""
    return np.where(flagged, settings.tau_lb, settings.tau_ub).astype(np.float32)


def tempered_loss(logits: Tensor, targets: Tensor, tau: Tensor, settings: Settings) -> Tensor:
    """Eq. 4 divides each image's loss by its tau; the authors' code divides its logits."""
    if settings.temperature == "logit":
        return F.cross_entropy(logits / tau[:, None], targets, label_smoothing=settings.smoothing)
    return (F.cross_entropy(logits, targets, label_smoothing=settings.smoothing, reduction="none") / tau).mean()


def two_phase(flagged: np.ndarray, settings: Settings, rng: np.random.Generator) -> Plan:
    """The authors' order: unflagged images first, then the flagged ones. Steps are shared out by count."""
    early_steps = late_steps = None
    if settings.iterations:
        late_steps = math.ceil(settings.iterations * flagged.mean())
        early_steps = settings.iterations - late_steps
    early = shuffled(np.flatnonzero(~flagged), early_steps, settings, rng)
    late = shuffled(np.flatnonzero(flagged), late_steps, settings, rng)
    if settings.flagged_lr == "cosine":
        return Plan(early + late, cosine(len(early) + len(late), settings.warmup))
    return Plan(early + late, cosine(len(early), settings.warmup) + [1.0] * len(late))

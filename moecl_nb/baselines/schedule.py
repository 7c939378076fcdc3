"""The schedule of ZSCL's code, which MoE-Adapters inherits."""

import numpy as np

from moecl_nb.learning import training
from moecl_nb.settings import Settings


def full_warmup(count: int, settings: Settings, rng: np.random.Generator) -> training.Plan:
    """The warm-up is never shortened, so a short task ends before the rate has reached its peak."""
    batches = training.mixed(count, settings, rng).batches
    rates = training.cosine(max(len(batches), settings.warmup + 1), settings.warmup)
    return training.Plan(batches, rates[: len(batches)])

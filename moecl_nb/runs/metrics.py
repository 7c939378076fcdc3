"""The benchmarks' metrics, from a matrix: A[t, j] is the accuracy on task j's test images after step t.

Leading axes are kept, so that one call scores a whole bootstrap.
"""

import numpy as np

from moecl_nb.errors import InputError

HEADLINES = {"cil": "last", "subpopulation": "all", "cross-domain": "average"}


def curves(matrix: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """For each step: accuracy pooled over the images seen so far, and plain means over seen and unseen tasks."""
    seen = np.tri(matrix.shape[-1], dtype=bool)
    past, future = np.where(seen, matrix, 0), np.where(seen, 0, matrix)
    return {
        "pooled": past @ sizes / np.cumsum(sizes),
        "seen": past.sum(-1) / seen.sum(-1),
        "unseen": future.sum(-1)[..., :-1] / (~seen).sum(-1)[:-1],
    }


def per_domain(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """X-TAIL's three rows. The first domain has no Transfer."""
    before = np.triu(matrix, 1).sum(-2)[..., 1:] / np.arange(1, matrix.shape[-1])
    return {"transfer": before, "average": matrix.mean(-2), "last": matrix[..., -1, :]}


def summarise(kind: str, matrix: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    needed = np.tril(matrix) if kind == "cil" else matrix
    if matrix.shape[-2] != matrix.shape[-1] or np.isnan(needed).any():
        raise InputError("The accuracy matrix is incomplete, so its metrics would be wrong. Finish the run.")
    steps = curves(matrix, sizes)
    if kind == "cil":
        return {"avg": steps["pooled"].mean(-1), "last": steps["pooled"][..., -1]}
    subpopulations = {"seen": steps["seen"], "unseen": steps["unseen"], "all": matrix.mean(-1)}
    rows = per_domain(matrix) if kind == "cross-domain" else subpopulations
    return {name: row.mean(-1) for name, row in rows.items() if row.size}  # a lone task has no Transfer or Unseen


def retention(matrix: np.ndarray) -> dict[str, float]:
    """Means over all tasks but the last, in points. A lone task has neither.

    Forgetting (Chaudhry et al., 2018) is the fall to the end from a task's best accuracy since it was learned.
    Backward transfer (Lopez-Paz and Ranzato, 2017) is the change since just after it was learned.
    """
    if len(matrix) < 2:
        return {}
    earlier, final = np.tril(matrix)[:-1, :-1], matrix[-1, :-1]
    return {"forgetting": float(np.mean(earlier.max(0) - final)), "bwt": float(np.mean(final - earlier.diagonal()))}


def reliability(confidence: np.ndarray, correct: np.ndarray, bins: int = 15) -> np.ndarray:
    """Rows of (mean confidence, accuracy, share of images) for the non-empty, equally wide bins."""
    which = np.minimum((confidence * bins).astype(int), bins - 1)
    return np.array(
        [[confidence[which == b].mean(), correct[which == b].mean(), np.mean(which == b)] for b in np.unique(which)]
    )


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """ECE, in percent."""
    mean_confidence, accuracy, share = reliability(confidence, correct).T
    return float(100 * share @ np.abs(mean_confidence - accuracy))

"""What the experts' stored votes say beyond accuracy: task identity, confidence and calibration."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import softmax

from moecl_nb.runs import metrics
from moecl_nb.runs.record import Record

Runs = Sequence[Record]


def class_tasks(record: Record) -> np.ndarray:
    """The task that brought each class."""
    return np.searchsorted(record.stream.known, np.arange(len(record.stream.classes)), side="right")


def chosen_task(record: Record) -> np.ndarray:
    """For each test image, the task of the class that is predicted after the last step."""
    return class_tasks(record)[record.predicted[-1]]


def nearest_task(record: Record) -> np.ndarray:
    """The task that the Mahalanobis distance would choose alone."""
    return np.argmin([vote.distance for vote in record.votes], axis=0)


def task_confusion(record: Record, chosen: np.ndarray) -> np.ndarray:
    """(true task, chosen task) in percent of each true task's images."""
    return record.by_task(chosen == np.arange(len(record.steps))[:, None]).T


def task_choices(zero_shot: Runs, plain: Runs, tempered: Runs) -> dict[str, np.ndarray]:
    """(seeds, images) task choices with each part of the method on or off (Figures 7 and 10)."""
    variants = {
        "zero-shot CLIP": map(chosen_task, zero_shot),
        "experts alone": (chosen_task(record.reweighted(zeta=None)) for record in plain),
        "experts + temperature": (chosen_task(record.reweighted(zeta=None)) for record in tempered),
        "distance alone": map(nearest_task, plain),
        "experts + weights": map(chosen_task, plain),
        "experts + both": map(chosen_task, tempered),
    }
    return {name: np.array(list(choices)) for name, choices in variants.items()}


def correct_given_task(record: Record) -> np.ndarray:
    """TIL: the weighted scores of the true task's classes alone."""
    own = class_tasks(record) == record.stream.test_tasks[:, None]
    return np.where(own, record.scores(), -np.inf).argmax(axis=1) == record.stream.test.targets


def per_task(record: Record, correct: np.ndarray | None = None) -> Mapping[str, float]:
    """Each task's accuracy after the last step, and their mean."""
    values = record.by_task(record.correct[-1] if correct is None else correct)
    return {**{f"task {t}": value for t, value in enumerate(values, 1)}, "mean": values.mean()}


def own_confidence(record: Record) -> np.ndarray:
    """(experts, images): Eq. 3's confidence, the largest probability among an expert's own classes."""
    return np.array([softmax(vote.logits, axis=1).max(axis=1) for vote in record.votes])


def out_of_task_auroc(record: Record) -> Mapping[str, float]:
    """How well each expert's confidence tells its own test images from the rest, in percent."""
    from sklearn.metrics import roc_auc_score

    pairs = enumerate(own_confidence(record))
    areas = [100 * roc_auc_score(record.stream.test_tasks == t, confidence) for t, confidence in pairs]
    return {**{f"expert {t}": area for t, area in enumerate(areas, 1)}, "mean": float(np.mean(areas))}


def confidence_gaps(record: Record) -> np.ndarray:
    """Eq. 6 in percent: the new expert's confidence less the previous one's, on the training images that the
    previous one flagged. Other images are NaN."""
    gaps = [
        np.where(s["flags"][-1], s["own_confidence"] - s["earlier_confidence"][-1], np.nan) for s in record.steps[1:]
    ]
    return 100 * np.concatenate(gaps)


def summary(record: Record) -> Mapping[str, float]:
    """Accuracy, and the quantities through which temperature is meant to raise it."""
    return {
        **record.metrics,
        "flagged %": 100 * np.concatenate([step["flags"].any(axis=0) for step in record.steps[1:]]).mean(),
        "Eq. 6 gap": float(np.nanmean(confidence_gaps(record))),
        "AUROC": out_of_task_auroc(record)["mean"],
        "ECE": metrics.calibration_error(record.confidence, record.correct[-1]),
    }


def shortfalls(compared: Mapping[str, Mapping[str, Runs]]) -> pd.DataFrame:
    """Where each CIL method that ends below zero-shot loses its points."""
    rows = []
    for stream, methods in compared.items():
        for method, records in methods.items() if "zero-shot" in methods else ():
            frozen, last_task = methods["zero-shot"][0], len(records[0].steps) - 1
            lead = np.mean([record.matrix for record in records], axis=0) - frozen.matrix
            if (gap := _last(records) - frozen.metrics["last"]) < -1e-9:
                crowding = np.mean([chosen_task(record) == last_task for record in records])
                crowding -= np.mean(chosen_task(frozen) == last_task)
                rows.append([stream, method, gap, lead[0, 0], np.diag(lead).mean(), 100 * crowding])
    columns = ["stream", "method", "last", "first task", "when just learned", "answers in the last task"]
    return pd.DataFrame(rows, columns=columns)


def controls(compared: Mapping[str, Mapping[str, Runs]], changed: Mapping[tuple[str, str, str], Runs]) -> pd.DataFrame:
    """Last accuracy under the recipe and under a (stream, method, control), on the same seeds."""
    rows = []
    for (stream, method, control), runs in changed.items():
        recipe, frozen = compared[stream][method][: len(runs)], compared[stream].get("zero-shot")
        rows.append([stream, method, control, _last(recipe), _last(runs), _last(frozen) if frozen else np.nan])
    return pd.DataFrame(rows, columns=["stream", "method", "control", "recipe", "controlled", "zero-shot"])


def _last(records: Runs) -> float:
    return float(np.mean([record.metrics["last"] for record in records]))

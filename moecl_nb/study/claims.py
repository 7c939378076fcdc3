"""The paper's empirical claims, and how an effect and its interval are measured. `verdicts` judges them."""

import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from moecl_nb.runs import metrics
from moecl_nb.study.published import NUMBERS

if TYPE_CHECKING:
    from moecl_nb.runs.record import Record


class Effect(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


class Claim(NamedTuple):
    question: str
    text: str
    short: str
    published: str
    notebook: str
    rule: Literal["gain", "no gain", "alike"] = "gain"
    unit: str = "points"


def quoted_lead(table: str, first: str, second: str, metric: str = "last") -> float | None:
    """By how much the paper has one row above another, if it prints both."""
    rows = NUMBERS.get(table, {})
    return round(rows[first][metric] - rows[second][metric], 2) if {first, second} <= rows.keys() else None


def _against_rivals(kind: str, title: str, benchmarks: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
    metric, leads = metrics.HEADLINES[kind], dict[str, list[Any]]()
    for stream, rows in NUMBERS.items():
        for rival in rows if stream.startswith(tuple(benchmarks)) else []:
            if rival not in ("moe-released", "UCIR", "DyTox"):  # the last two do not use CLIP, and are not rerun
                leads.setdefault(rival, []).append(quoted_lead(stream, "moe-released", rival, metric))
    for rival, values in leads.items():
        published = " to ".join(dict.fromkeys(f"{lead:+.1f}" for lead in (min(values), max(values))))
        text = f"Beats {rival} on {title} ({metric.title()})"
        yield f"{kind} {rival}", {"text": text, "short": rival, "published": published}


def _claims() -> Iterator[tuple[str, Claim]]:
    for question, claims in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).items():
        for name, fields in claims.items():
            rivals = fields.pop("rivals", None)
            for key, words in _against_rivals(name, **rivals) if rivals else [(name, {})]:
                yield key, Claim(question, **fields | words)


CLAIMS = dict(_claims())


def bootstrap(*values: Any, statistic: Callable[..., Any] = np.nanmean, draws: int = 1000) -> Effect:
    """Resample each axis of (seeds, images) or (class orders, seeds, images) arrays, all arrays in the same way."""
    arrays, rng = np.broadcast_arrays(*map(np.atleast_2d, values)), np.random.default_rng(0)
    resampled = []
    for _ in range(draws):
        drawn = np.ix_(*(rng.integers(length, size=length) for length in arrays[0].shape))
        resampled.append(statistic(*(array[drawn] for array in arrays)))
    return Effect(float(statistic(*arrays)), *map(float, np.nanpercentile(resampled, [2.5, 97.5])))


def paired(differences: Any) -> Effect:
    """The mean of (seeds, images) differences in points of accuracy.

    A bootstrap sees only the images on which two runs differed. If none of n did, 3 in n still might (the rule of
    three), so no interval is narrower than that.
    """
    (value, low, high), least = bootstrap(differences), 300 / np.shape(differences)[-1]
    return Effect(value, min(low, value - least), max(high, value + least))


def contributions(record: "Record", metric: str | None = None) -> np.ndarray:
    """A number for each test image, whose mean is the metric. Every metric is linear in the accuracy matrix."""
    kind, steps, tasks = record.stream.kind, len(record.steps), record.stream.test_tasks
    unit_matrices = np.eye(steps * steps, dtype=np.float32).reshape(-1, steps, steps)
    weights = metrics.summarise(kind, unit_matrices, record.sizes)[metric or metrics.HEADLINES[kind]]
    return 100 * len(tasks) * ((weights.reshape(steps, steps) / record.sizes)[:, tasks] * record.correct).sum(axis=0)


def gain(
    ours: Sequence["Record"], theirs: Sequence["Record"], measure: Callable[["Record"], Any] = contributions
) -> Effect:
    """How far the first runs are above the second, seed by seed and image by image."""
    first, second = (np.array([measure(record) for record in side], float) for side in (ours, theirs))
    return paired(first - (second if len(first) == len(second) else second.mean(axis=0)))

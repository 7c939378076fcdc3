"""A finished run. Every table and figure is arithmetic on records."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from moecl_nb.data.tasks import Stream
from moecl_nb.errors import InputError
from moecl_nb.method.weighting import Vote, log_weights, mix
from moecl_nb.runs import metrics
from moecl_nb.runs.loop import Arrays, read_step, summary_file
from moecl_nb.settings import Settings

BY_TEST_IMAGE = {"predicted", "confidence", "logits", "normalisers", "distance", "frozen"}


def finished(folder: Path, whole: Stream, settings: Settings) -> Path:
    """The summary of the nearest stop at or past `stop_after`. It exists once the run has come that far."""
    stops = range(len(whole.first(settings.stop_after).tasks), len(whole.tasks) + 1)
    files = [summary_file(folder, whole, settings.model_copy(update={"stop_after": stop})) for stop in stops]
    return next((file for file in files if file.exists()), files[0])


@dataclass(frozen=True, eq=False)
class Record:
    stream: Stream
    settings: Settings
    steps: list[Arrays]  # what `observe` returned after each task, and the seconds it took
    summary: dict[str, Any]  # costs, versions and hardware
    method: str = ""  # its name in tables
    changed: tuple[str, ...] = ()  # the settings that were given, in place of the recipe's

    @classmethod
    def read(cls, folder: Path, whole: Stream, settings: Settings, method: str, changed: tuple[str, ...]) -> Self:
        """A run that went past `stop_after` serves too, but the size of its model at that step is not known."""
        stream, summary = whole.first(settings.stop_after), json.loads(finished(folder, whole, settings).read_bytes())
        tasks, images = len(stream.tasks), len(stream.test.images)
        if summary["tasks"] > tasks:
            summary |= {"tasks": tasks, "trainable_parameters": None, "stored_bytes": None}
        steps = [read_step(folder, step) for step in range(tasks)]
        for step in steps:
            step |= {name: step[name][:images] for name in BY_TEST_IMAGE & step.keys()}
            step |= {name: step[name][:, :tasks] for name in {"normalisers"} & step.keys()}
        return cls(stream, settings, steps, summary, method, changed)

    def reweighted(self, **settings: Any) -> Self:
        """The same experts under another `zeta` or `fallback`. Nothing is run."""
        if others := sorted(settings.keys() - {"zeta", "fallback"}):
            raise InputError(f"reweighted changes zeta or fallback, not {others[0]!r}. Any other setting needs a run.")
        if not self.votes:
            raise InputError(f"A run of {self.method} holds no votes to weigh again; moe's and moe-released's do.")
        checked = Settings.resolve("moe", "demo", **settings).model_dump(include=set(settings))
        return replace(self, settings=self.settings.model_copy(update=checked), changed=(*self.changed, *settings))

    @cached_property
    def votes(self) -> list[Vote]:
        """Each expert's one look at the test images; empty for learners that do not vote."""
        return [Vote(*(step[field] for field in Vote._fields)) for step in self.steps if "logits" in step]

    def scores(self, step: int = -1) -> np.ndarray:
        """Eq. 8 after a step, from the experts and classes of that step alone."""
        step, settings = step % len(self.steps), self.settings
        votes, frozen = self.votes[: step + 1], self.steps[0].get("frozen")
        weights = log_weights(np.stack([vote.distance for vote in votes]), settings.zeta)
        return mix(votes, self.stream.known[step], weights, step, frozen, settings.fallback)

    @cached_property
    def predicted(self) -> np.ndarray:
        """(steps, test images) classes; -1 where an image was not scored."""
        predicted = np.full((len(self.steps), len(self.stream.test_tasks)), -1)
        for t, step in enumerate(self.steps):
            row = self.scores(t).argmax(axis=1) if self.votes else step["predicted"]
            predicted[t, : len(row)] = row
        return predicted

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.stream.test.targets

    @property
    def confidence(self) -> np.ndarray:
        """The largest entry of `predict_proba` after the last step."""
        return softmax(self.scores(), axis=1).max(axis=1) if self.votes else self.steps[-1]["confidence"]

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.stream.test_tasks)

    @property
    def class_tasks(self) -> np.ndarray:
        """The task that brought each class."""
        return np.searchsorted(self.stream.known, np.arange(len(self.stream.classes)), side="right")

    def by_task(self, values: np.ndarray) -> np.ndarray:
        """Percent means over each task's test images, along the last axis."""
        return 100 * np.add.reduceat(values.astype(float), np.cumsum(self.sizes) - self.sizes, axis=-1) / self.sizes

    @property
    def matrix(self) -> np.ndarray:
        return self.by_task(self.correct)

    @property
    def accuracies(self) -> dict[str, float]:
        """The benchmark's own metrics."""
        summary = metrics.summarise(self.stream.kind, self.matrix, self.sizes)
        return {name: float(value) for name, value in summary.items()}

    @property
    def metrics(self) -> dict[str, float]:
        return self.accuracies | metrics.retention(self.matrix)

    @property
    def costs(self) -> dict[str, float]:
        """Seconds leave out the shared trunk where it is cached. `predict_seconds` is one pass over the test set."""
        train, observe = np.array([step["seconds"] for step in self.steps]).T
        return {"train_seconds": train.sum(), "predict_seconds": observe.sum() if self.votes else observe[-1]}

    def describe(self) -> dict[str, Any]:
        """What `moecl-nb run --json` prints."""
        stream = self.stream
        return {
            **self.metrics,
            "method": self.method,
            "benchmark": stream.name,
            "tasks": len(stream.tasks),
            "data": stream.origin,
            **({"reference": stream.reference.name} if stream.reference else {}),
            "full_data": stream.complete,
            "train_images": sum(len(task.images) for task in stream.tasks),
            "test_images": len(stream.test.images),
            **self.costs,
            **self.summary,
            "settings": self.settings.model_dump(),
            "matrix": [row[: t + 1 if stream.kind == "cil" else None] for t, row in enumerate(self.matrix.tolist())],
        }

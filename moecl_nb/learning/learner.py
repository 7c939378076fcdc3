"""The interface that every learner shares: a scikit-learn classifier whose `partial_fit` learns one task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.tower import Cut
from moecl_nb.data.held import as_sources, own_labels
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Label, Task, folded
from moecl_nb.errors import InputError, TrainingError
from moecl_nb.learning.labels import HOW_TO_NAME, Value, classes_of, plain
from moecl_nb.learning.parameters import Names
from moecl_nb.learning.saving import FIXED, LearnedTask, Saved
from moecl_nb.settings import Settings

MAX_CLASSES, MAX_TASKS = 20_000, 1_000
CHUNK = 8192  # images scored at a time, so that memory does not grow with their number

# Groups of settings, for `reads`.
ENCODING = {"method", "backbone", "precision", "transform"}
TRAINING = ENCODING | {"seed", "lr", "batch_size", "iterations", "epochs", "warmup"}
ADAPTING = TRAINING | {"depth", "text_depth", "augment"}


class Unfitted(InputError, NotFittedError):
    def __init__(self, message: str = "The model has learned nothing yet. Call fit or partial_fit first.") -> None:
        super().__init__(message)


class Learner(ClassifierMixin, Saved, ABC):
    reference_data: Task | None = None  # images and captions from outside the tasks, for a learner that needs them
    _encoder: Backbone | None = None

    @property
    def reads(self) -> set[str]:
        """The settings that can change what it learns and says. Only these are in the key of its runs."""
        return ENCODING

    @property
    def needs_names(self) -> bool:
        """Whether it cannot do without prompts."""
        return True

    @property
    def votes_once(self) -> bool:
        """Whether every answer, at every step, is Eq. 8 on each expert's one look at an image."""
        return False

    @property
    def encoder(self) -> Backbone:
        if self._encoder is None:
            self._encoder = self._new_encoder(self.settings)
        return self._encoder

    def _new_encoder(self, settings: Settings) -> Backbone:
        """A learner that trains nothing within the towers takes the cut that is cached."""
        return Backbone(
            settings if "depth" in self.reads else settings.model_copy(update={"depth": 1, "text_depth": 1})
        )

    def _accept(self, settings: Settings) -> None:
        if not self.tasks_:
            self._encoder = None
        for name in FIXED | {"backbone", "device", "precision"} if self.tasks_ else ():
            if getattr(settings, name) != (old := getattr(self._settings, name)):
                raise InputError(f"The model learned with {name}={old}. Set that back, or call fit to start again.")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True  # images, or their paths
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.labels_)

    @property
    def values(self) -> np.ndarray:
        """What `predict` says for each of `labels_`."""
        if self.numbers_:
            return np.array(sorted(self.numbers_, key=self.numbers_.__getitem__))
        return np.array([str(label) for label in self.labels_], dtype=object)

    @property
    def classes_(self) -> np.ndarray:
        """The columns of `predict_proba`, sorted."""
        if not self.labels_:
            raise Unfitted
        return np.sort(self.values)

    @property
    def _columns(self) -> np.ndarray:
        """Each of `classes_` as a position in `labels_`."""
        return np.argsort(self.values, kind="stable")

    def fit(self, images: Iterable[Any], labels: Any = None, *, class_names: Names = None) -> Self:
        """Forget everything, then learn one task."""
        with self._all_or_nothing():
            for name in [name for name in vars(self) if name.endswith("_") or name == "_encoder"]:
                delattr(self, name)
            return self.partial_fit(images, labels, class_names=class_names)

    def partial_fit(
        self,
        images: Iterable[Any],
        labels: Any = None,
        classes: Any = None,
        *,
        class_names: Names = None,
        template: str | None = None,
        domain: str = "",
    ) -> Self:
        """Learn one task. `classes` adds those that the task should tell apart but has no images of.

        A dataset needs no `labels`, since it has its own.
        """
        values, others = (
            plain(own_labels(images) if labels is None else labels),
            plain(() if classes is None else classes),
        )
        with self._all_or_nothing():
            named = self._meet(values + others, class_names, template, domain)
            return self.learn(Task.of(images, map(named.__getitem__, values), map(named.__getitem__, others)))

    def add_candidates(
        self, names: Any, *, class_names: Names = None, template: str | None = None, domain: str = ""
    ) -> Self:
        """Offer classes that have not been learned; frozen CLIP answers for them."""
        with self._all_or_nothing():
            named = self._meet(plain(names), class_names, template, domain, in_order=True)
            if not all(label.prompt for label in named.values()):
                raise InputError(f"Frozen CLIP knows a class only by its name. {HOW_TO_NAME}")
        return self

    def _meet(
        self, values: list[Value], names: Names, template: str | None, domain: str, in_order: bool = False
    ) -> dict[Value, Label]:
        """Each label's class, which the model knows from now on."""
        known = dict(zip(self.values.tolist(), self.labels_, strict=True))
        template, names = template or self.settings.template, self.class_names if names is None else names
        named = classes_of(values, names, known, template, domain)
        numbered = {value: label for value, label in named.items() if not isinstance(value, str)}
        self._add(list(named.values()) if in_order else sorted(named.values()))
        self.numbers_ = self.numbers_ | dict(zip(numbered, self._add(list(numbered.values())), strict=True))
        return named

    def know(self, labels: Sequence[Label]) -> list[int]:
        """Each class's position in `labels_`, where new ones are added. A class keeps its first name and prompt."""
        positions = self._add(labels)
        if self.numbers_ and len(self.numbers_) < len(self.labels_):
            raise InputError("This model's labels are integers. Give a new class its number, through partial_fit.")
        return positions

    def _add(self, labels: Sequence[Label]) -> list[int]:
        position, new = {label.identity: i for i, label in enumerate(self.labels_)}, list[Label]()
        for label in labels:
            if position.setdefault(label.identity, len(self.labels_) + len(new)) == len(self.labels_) + len(new):
                new.append(label)
        if (count := len(self.labels_) + len(new)) > MAX_CLASSES:
            raise InputError(f"That makes {count:,} classes, and a model holds at most {MAX_CLASSES:,}.")
        if self.needs_names and not all(label.prompt for label in new):
            raise InputError(f"{self.settings.method} reads the classes' names. {HOW_TO_NAME}")
        for label in new if self.encoder.reads_text else ():
            self.encoder.tokenize(label.prompt)
        exact = {(label.domain, label.name): i for i, label in enumerate(self.labels_)}  # old models may hold twins
        self.labels_ = [*self.labels_, *new]
        return [exact.get((label.domain, label.name), position[label.identity]) for label in labels]

    def learn(self, task: Task) -> Self:
        """`partial_fit` for a ready task. The result depends on the seed and the tasks so far, and nothing else."""
        if len(self.tasks_) >= MAX_TASKS:
            raise InputError(f"A model holds at most {MAX_TASKS:,} tasks. Start another, or learn larger tasks.")
        rng, device = np.random.default_rng([self.settings.seed, len(self.tasks_)]), self.encoder.device
        with self._all_or_nothing(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            learned = LearnedTask(task.name, self.know(task.classes), len(task.images), task.fingerprint)
            torch.manual_seed(int(rng.integers(2**63)))
            try:
                self._learn(task, np.array(learned.classes), rng)
            except TrainingError as error:
                raise TrainingError(f"Task {len(self.tasks_) + 1}: {error} Lower lr, or raise tau.") from None
        self.tasks_ = [*self.tasks_, learned]
        return self

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A call that fails leaves no trace."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def predict_proba(self, images: Iterable[Any]) -> np.ndarray:
        """(images, classes_); each row sums to 1."""
        rows = [softmax(self.scores(inputs).astype(np.float64), axis=1) for inputs in self.chunks(images)]
        return np.concatenate([np.empty((0, len(self.labels_))), *rows])[:, self._columns]

    def predict(self, images: Iterable[Any]) -> np.ndarray:
        return self.values[self._best(images)]

    def _best(self, images: Iterable[Any]) -> np.ndarray:
        """Positions in `labels_`. A tie goes to the first of `classes_`."""
        order = self._columns
        best = [self.scores(inputs)[:, order].argmax(axis=1) for inputs in self.chunks(images)]
        return order[np.concatenate([np.empty(0, int), *best])]

    def score(self, images: Iterable[Any], labels: Any = None, sample_weight: Any = None) -> float:
        """The accuracy. A class may be given by its number, or by its name in any spelling, with or without domain."""
        truth, best = plain(own_labels(images) if labels is None else labels), self._best(images)
        if len(truth) != len(best):
            raise InputError(f"There are {len(best)} images and {len(truth)} labels. Give one label for each image.")
        if not self.numbers_ and not all(isinstance(value, str) for value in truth):
            if self.class_names is None and not all(label.name.isdigit() for label in self.labels_):
                raise InputError(f"The model learned class names, and these labels are integers. {HOW_TO_NAME}")
            named = classes_of(truth, self.class_names, {}, None, "")
            truth = [named[value].name for value in truth]
        spellings = [{folded(label.name), folded(str(label))} for label in self.labels_]
        right = [
            folded(value) in spellings[c] if isinstance(value, str) else self.numbers_.get(value) == c
            for value, c in zip(truth, best, strict=True)
        ]
        return float(np.average(right, weights=sample_weight))

    def scores(self, inputs: Inputs) -> np.ndarray:
        """(images, labels_) log-probabilities, up to a constant per image. Before any task, frozen CLIP's."""
        with torch.no_grad(), torch.random.fork_rng([]):
            return self._scores(inputs) if self.tasks_ else self.zero_shot(inputs.frozen).cpu().numpy()

    def chunks(self, images: Iterable[Any], trained: bool = False) -> Iterator[Inputs]:
        if not (self.tasks_ if trained else self.labels_):
            raise Unfitted
        return self.in_chunks(images)

    def in_chunks(self, images: Iterable[Any]) -> Iterator[Inputs]:
        """`chunks`, for a caller that needs no classes."""
        sources = as_sources(images)
        return (self.inputs(sources[start : start + CHUNK]) for start in range(0, len(sources), CHUNK))

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        """Images at this learner's cut. Training passes its `rng`, for augmentation where that is on."""
        settings = self.settings
        return Inputs(self.encoder, images, settings.transform, rng if settings.augment else None)

    def prompts(self, labels: Sequence[Label] | None = None) -> Cut:
        return self.encoder.prompts([label.prompt for label in labels or self.labels_])

    def frozen_texts(self, labels: Sequence[Label] | None = None) -> torch.Tensor:
        return self.encoder.text.top(self.prompts(labels))

    def zero_shot(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Frozen CLIP's log-probabilities over all known classes."""
        return self.encoder.logits(embeddings, self.frozen_texts()).log_softmax(1)

    def defer(self, scores: torch.Tensor, frozen: torch.Tensor) -> np.ndarray:
        """Let `frozen`, from `zero_shot`, choose between learned and unlearned classes, and `scores` among the learned.

        The best learned class gets the odds that frozen CLIP gives to its own best. No threshold is needed.
        """
        if not (unlearned := torch.from_numpy(self.unlearned())).any():
            return scores.cpu().numpy()
        frozen, scores = frozen.cpu(), scores.cpu()
        best, frozen_best = (x[:, ~unlearned].amax(1, keepdim=True) for x in (scores, frozen))
        return torch.where(unlearned, frozen, scores - best + frozen_best).numpy()

    def unlearned(self) -> np.ndarray:
        """Which classes are only candidates."""
        return ~np.isin(np.arange(len(self.labels_)), [c for task in self.tasks_ for c in task.classes])

    @abstractmethod
    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        """Rebind attributes rather than change them in place. `classes` places the task's in `labels_`."""

    @abstractmethod
    def _scores(self, inputs: Inputs) -> np.ndarray:
        """`scores`, once there is a task."""

    def costs(self) -> dict[str, Any]:
        """How many numbers gradient descent has fitted, the size of `parts`, and whether those hold images."""
        stored = sum(len(content) for files in self.parts().values() for content in files.values())
        return {"trainable_parameters": 0, "stored_bytes": stored, "keeps_images": False}

"""What learners consume: classes, tasks, and streams of tasks."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from moecl_nb.data.held import as_sources
from moecl_nb.data.images import Source, content_digest
from moecl_nb.errors import InputError
from moecl_nb.files import digest

Kind = Literal["cil", "subpopulation", "cross-domain"]
DEFAULT_TEMPLATE = "a photo of a {}."


def folded(name: str) -> str:
    """A name as CLIP reads it: `Beet_Salad` and `beet salad` are the same."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").lower().split())


class Label(NamedTuple):
    """A class. Equal names from two domains are two classes. An integer label with no name has no prompt."""

    name: str
    prompt: str
    domain: str = ""

    @classmethod
    def named(cls, name: Any, template: str | None = None, domain: str = "") -> Self:
        if isinstance(name, cls):
            return name
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"Labels must be class names that CLIP can read, such as 'tabby cat', not {name!r}.")
        if "{}" not in (template := template or DEFAULT_TEMPLATE):
            raise InputError(f"The template {template!r} needs {{}} where the class name goes.")
        name = unicodedata.normalize("NFC", str(name))
        return cls(name, template.replace("{}", name.replace("_", " ")), domain)

    @property
    def identity(self) -> tuple[str, str]:
        return self.domain, folded(self.name)

    def __str__(self) -> str:
        return f"{self.domain}/{self.name}" if self.domain else self.name


@dataclass(frozen=True, eq=False)
class Task:
    """Training images. `targets` index `classes`, which may hold classes that have no image here."""

    images: list[Source]
    targets: np.ndarray
    classes: list[Label]
    name: str = ""
    lr_scale: float = 1.0

    @classmethod
    def of(
        cls,
        images: Iterable[Any],
        labels: Iterable[str | Label],
        classes: Iterable[str | Label] = (),
        template: str | None = None,
        domain: str = "",
        name: str = "",
    ) -> Self:
        """From a user's images and class names."""
        sources, given = as_sources(images), [Label.named(label, template, domain) for label in labels]
        if not sources or len(sources) != len(given) or isinstance(labels, str):
            raise InputError(f"A task needs images and a list of one label each: got {len(sources)} and {len(given)}.")
        spelt = sorted({*given, *(Label.named(label, template, domain) for label in classes)}, reverse=True)
        known = sorted({label.identity: label for label in spelt}.values())
        position = {label.identity: i for i, label in enumerate(known)}
        return cls(sources, np.array([position[label.identity] for label in given]), known, name)

    @cached_property
    def fingerprint(self) -> str:
        return digest(
            repr([list(map(content_digest, self.images)), self.targets.tolist(), self.classes, self.lr_scale])
        )


@dataclass(frozen=True, eq=False)
class Stream:
    """Tasks in order, and the test images of all of them."""

    name: str
    kind: Kind
    tasks: list[Task]
    test: Task  # its classes are the whole stream's, in the order that they become known
    test_tasks: np.ndarray  # the task that each test image belongs to
    origin: str  # where the data came from
    complete: bool  # whether this is the published benchmark in full
    reference: Task | None = None  # outside data, for a method that needs some

    @property
    def classes(self) -> list[Label]:
        return self.test.classes

    def first(self, count: int | None) -> "Stream":
        """The first tasks, with their test images alone."""
        if count is None or count >= len(self.tasks):
            return self
        images = np.searchsorted(self.test_tasks, count)
        classes = self.classes[: self.known[count - 1]]
        test = Task(self.test.images[:images], self.test.targets[:images], classes)
        return replace(self, tasks=self.tasks[:count], test=test, test_tasks=self.test_tasks[:images])

    @cached_property
    def known(self) -> list[int]:
        """How many classes are candidates at each step. Cross-domain streams offer all from the start."""
        if self.kind == "cross-domain":
            return [len(self.classes)] * len(self.tasks)
        return [len({c for task in self.tasks[: t + 1] for c in task.classes}) for t in range(len(self.tasks))]

    @cached_property
    def fingerprint(self) -> str:
        parts = [task.fingerprint for task in [*self.tasks, self.test, self.reference] if task]
        return digest(repr([self.kind, parts, self.test_tasks.tolist()]))

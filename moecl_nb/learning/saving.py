"""What a learner has learned, as a description and parts. A model folder and a pickle both hold just that."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch

from moecl_nb.backbone.weights import as_stored, backbone_id, hub_file
from moecl_nb.data.tasks import Label
from moecl_nb.errors import InputError
from moecl_nb.learning import store
from moecl_nb.learning.labels import Value
from moecl_nb.learning.parameters import Parameters

# What is learned makes sense only under these settings.
FIXED = {"method", "depth", "text_depth", "transform", "adapter", "rank", "statistics", "blocks", "fallback"}
FIXED |= {"experts", "placement"}


class LearnedTask(NamedTuple):
    name: str
    classes: list[int]  # positions in `labels_`
    images: int
    fingerprint: str


class Saved(Parameters):
    migrations: ClassVar[tuple[Callable[..., Any], ...]] = ()  # each takes a stored model up from one format
    in_parts: ClassVar[tuple[str, ...]] = ()  # the attributes that `parts` holds

    # These are replaced, and never changed in place.
    labels_: list[Label] = []  # in order of arrival
    numbers_: dict[Value, int] = {}  # where labels are integers, each one's position in `labels_`
    tasks_: list[LearnedTask] = []

    def parts(self) -> store.Parts:
        """All that was learned, as files."""
        return {}

    def _restore(self, parts: store.Parts) -> None:
        """The inverse of `parts`."""

    def save(self, folder: str | Path, *, durable: bool = True) -> None:
        """Safetensors and JSON; no pickle and no backbone weights. A `durable` save waits for the disk."""
        store.write(Path(folder), self._description(), self.parts(), durable)

    @classmethod
    def load(cls, folder: str | Path, **settings: Any) -> Self:
        """`settings` may move the model or change how it goes on, but not what is FIXED."""
        manifest, parts = cls._migrated(*store.read(Path(folder)))
        stored = manifest["settings"] | {"order_seed": None}  # 0.2.0 wrote 1993 for none
        backbone = as_stored(str(settings.get("backbone", stored["backbone"])), manifest["weights"])
        model, before = cls(**stored | settings | {"backbone": backbone}), cls(**stored).settings
        for name in FIXED & settings.keys():
            if getattr(model.settings, name) != getattr(before, name):
                raise InputError(f"{folder} was made with {name}={getattr(before, name)}, which cannot change.")
        return model._recall(manifest, parts, str(folder))

    def __getstate__(self) -> dict[str, Any]:
        left_out = {"_encoder", "_settings", "_given", *self.in_parts}
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        if not self.tasks_:
            return state
        return state | {"_stored": ({"format": store.FORMAT, **self._description()}, self.parts())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, tasks_=[])
        if stored := self.__dict__.pop("_stored", None):
            self._recall(*self._migrated(*stored), "The pickled model")

    @classmethod
    def _migrated(cls, manifest: dict[str, Any], parts: store.Parts) -> tuple[dict[str, Any], store.Parts]:
        for migrate in cls.migrations:
            manifest, parts = migrate(manifest, parts)
        return manifest, parts

    def _description(self) -> dict[str, Any]:
        settings = self.settings.model_dump(exclude={"device", "order_seed"})
        if hub_file(self.settings.backbone) is None:
            settings["backbone"] = str(Path(self.settings.backbone).resolve())
        return {
            "settings": settings,
            "weights": backbone_id(self.settings.backbone),
            "classes": [label._asdict() for label in self.labels_],
            "tasks": [task._asdict() for task in self.tasks_],
        } | ({"numbers": list(map(list, self.numbers_.items()))} if self.numbers_ else {})

    def _recall(self, manifest: dict[str, Any], parts: store.Parts, what: str) -> Self:
        if backbone_id(self.settings.backbone) != manifest["weights"]:
            raise InputError(f"{what} was made on other weights ({manifest['weights']}). Name those as backbone.")
        self.labels_ = [Label(**label) for label in manifest["classes"]]
        self.numbers_ = dict(manifest.get("numbers", []))
        self.tasks_ = [LearnedTask(**task) for task in manifest["tasks"]]
        with torch.random.fork_rng([]):
            self._restore(parts)
        return self

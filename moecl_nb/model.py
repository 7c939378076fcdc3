"""The class that users meet: the paper's mixture, with the decision rule that its settings name, and its files."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load, save
from scipy.special import softmax

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError, located
from moecl_nb.learning import store
from moecl_nb.learning.learner import ADAPTING
from moecl_nb.method.expert import Expert
from moecl_nb.method.mixture import Member, Mixture, Rule
from moecl_nb.method.weighting import Gaussians
from moecl_nb.plus import files
from moecl_nb.plus.migration import from_format_1
from moecl_nb.plus.rule import StatisticsRule

EXPERTS = ADAPTING | {"adapter", "rank", "domain_lr", "smoothing", "balance", "tau_ub", "temperature", "statistics"}
EXPERTS |= {"order", "tau_lb", "covariance", "gaussians"}


class ExpertMixture(Mixture):
    """Continual learning on a frozen CLIP. Settings are keyword arguments; see docs/settings.md.

    >>> model = ExpertMixture().partial_fit(images, labels)  # one call is one task
    >>> model.predict(images)
    """

    methods = ("moe-plus", "moe", "moe-released")
    migrations = (from_format_1,)
    in_parts = ("members_", "rule_")

    @property
    def reads(self) -> set[str]:
        """Eq. 8's `zeta` and `fallback` are not among them: a record holds the votes, and weighs them when read."""
        settings = self.settings
        when = [
            (self.uses_flags, {"percentile", "flag"}),
            (settings.order == "two-phase", {"flagged_lr"}),
            (settings.covariance == "ridge", {"ridge"}),
            (settings.statistics, {"blocks", "consulted"}),
        ]
        return EXPERTS.union(*(names for condition, names in when if condition))

    @property
    def needs_names(self) -> bool:
        return not self.settings.statistics

    @property
    def uses_flags(self) -> bool:
        settings = self.settings
        return not settings.statistics or settings.tau_lb != settings.tau_ub or settings.order != "mixed"

    @property
    def votes_once(self) -> bool:
        return not (self.settings.statistics or self._replaces("weigh_experts"))

    def _replaces(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Mixture, name)

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        inputs = super().inputs(images, rng)
        inputs.keeps_summaries = bool(self.settings.statistics)
        return inputs

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        for name, used in {"flag_images": self.uses_flags, "weigh_experts": not self.settings.statistics}.items():
            if self._replaces(name) and not used:
                raise InputError(
                    f"{located(getattr(self, name))}: moe-plus never calls {name}, so it would change nothing. "
                    'Add recipe = "moe-released" to the class, to start from the paper\'s method.'
                )
        if not self.members_:
            self.rule_ = StatisticsRule() if self.settings.statistics else Rule()
        super()._learn(task, classes, rng)

    @torch.no_grad()
    def decide(self, images: Iterable[Any], top: int = 1) -> pd.DataFrame:
        """Each image's label and confidence, and the expert that gave it. Expert 0 is frozen CLIP.

        `top` adds the next best, as label_2, confidence_2 and so on. A pandas column's index is kept.
        """
        if top < 1:
            raise InputError(f"top counts the classes to show, so it must be at least 1, not {top}.")
        chunks, tables, order = self.chunks(images, trained=True), [], self._columns
        owners, classes = np.array([(t, c) for t, task in enumerate(self.tasks_, 1) for c in task.classes]).T
        for inputs in chunks:
            scores, groups, deferred = self.rule_.decide(self, inputs)
            ranked = order[np.argsort(-scores[:, order], axis=1, kind="stable")[:, :top]]
            confidence = np.take_along_axis(softmax(scores.astype(float), axis=1), ranked, axis=1)
            knows = (classes == ranked[:, :1]) & ~np.reshape(deferred, (-1, 1))
            expert = owners[np.where(knows, groups, -np.inf).argmax(axis=1)] * knows.any(axis=1)
            columns = {"label": self.values[ranked[:, 0]], "confidence": confidence[:, 0], "expert": expert}
            for k in range(1, ranked.shape[1]):
                columns |= {f"label_{k + 1}": self.values[ranked[:, k]], f"confidence_{k + 1}": confidence[:, k]}
            tables.append(pd.DataFrame(columns))
        table = pd.concat(tables or [pd.DataFrame(columns=["label", "confidence", "expert"])], ignore_index=True)
        return table.set_axis(_index(images, len(table)))

    @torch.no_grad()
    def explain(self, images: Iterable[Any]) -> pd.DataFrame:
        """A row for each image and expert: its distance, its weight, its best class and that class's probability."""
        tables = []
        for inputs in self.chunks(images, trained=True):
            cast, weights = self.rule_.shares(self, inputs)
            columns = {
                "expert": np.indices(weights.shape)[0] + 1,
                "distance": [vote.distance for vote in cast],
                "weight": np.exp(weights),
                "best_class": [self.values[vote.classes[vote.logits.argmax(axis=1)]] for vote in cast],
                "probability": np.exp([vote.log_probabilities().max(axis=1) for vote in cast]),
            }
            tables.append(pd.DataFrame({name: np.ravel(column, "F") for name, column in columns.items()}))
        if not tables:
            return pd.DataFrame()
        table, experts = pd.concat(tables, ignore_index=True), len(self.members_)
        table.insert(0, "image", _index(images, len(table) // experts).repeat(experts))
        return table.assign(score=table.weight * table.probability)

    def costs(self) -> dict[str, Any]:
        trained = sum(tensor.numel() for member in self.members_ for tensor in member.expert.parameters())
        return super().costs() | {"trainable_parameters": trained}

    def parts(self) -> store.Parts:
        return {f"expert-{t}": _files(member) for t, member in enumerate(self.members_, 1)} | self.rule_.parts()

    def _restore(self, parts: store.Parts) -> None:
        experts = (own for name, own in parts.items() if name.startswith("expert"))
        self.members_ = tuple(_member(Expert(self.encoder, self.settings), own) for own in experts)
        self.rule_ = StatisticsRule(files.read(parts)) if self.settings.statistics else Rule()


def _index(images: Any, count: int) -> pd.Index:
    return images.index if isinstance(images, pd.Series | pd.DataFrame) else pd.RangeIndex(count)


def _files(member: Member) -> dict[str, bytes]:
    expert, classes, texts, gaussians, reach = member
    task = {"classes": classes, "texts": texts, "reach": reach, **gaussians._asdict()}
    own = {"adapter_model.safetensors": save(dict(expert.tensors())), "task.safetensors": save(task)}
    return own | ({"adapter_config.json": expert.peft_config()} if expert.settings.adapter == "lora" else {})


def _member(expert: Expert, own: dict[str, bytes]) -> Member:
    expert.assign(load(own["adapter_model.safetensors"]))
    task = {name: tensor.to(expert.backbone.device) for name, tensor in load(own["task.safetensors"]).items()}
    gaussians = Gaussians(task["means"], task["whiteners"])
    return Member(expert.requires_grad_(False), task["classes"], task["texts"], gaussians, task["reach"])

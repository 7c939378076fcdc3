"""moe-plus's decision rule: a weighted sum of five votes. docs/method.md has the recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import log_softmax, logsumexp
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.tower import Cut
from moecl_nb.data.tasks import Task
from moecl_nb.learning import store
from moecl_nb.method.mixture import Decision, Mixture, Rule
from moecl_nb.method.weighting import Vote
from moecl_nb.plus import files
from moecl_nb.plus.statistics import Statistics

# By depth below the last block. The first two are also what distances read.
SUMMARIES = [("class", 0), ("patches", 2), ("class", 2), ("class", 4), ("patches", 0), ("patches", 4), ("patches", 6)]

# Chosen on validation data, once for all datasets. They also calibrate the probabilities.
HALF_TRUST = 10  # images to a class that earn half the trust, if the prompts name every class's mean rightly
HALF_PLENTY = 50  # experts and a class's own directions need more
ZERO_SHOT = 1.3, 0.43  # its weight at no trust, and at full trust
RIDGE, ANGLE, EXPERTS = 5.3, 11, 0.3
DISTANCE = 4.5, 7  # its weight grows by the first with trust, and by the second with plenty
HANDICAP, HALF_HANDICAP = 10.5, 6.5  # a mean of few images seems far from everything, and is given this back
CENTRING = 0.33  # of a prompt's mean logit, which says how much it likes any image
LEVELLING = 0.3  # of its logit for its own class's mean, at full trust: CLIP knows some names better than others
SHARPNESS = 0.82, 0.16  # of the scores, at no entropy and for each nat: raw, they overstate both certainty and doubt


@dataclass(frozen=True, eq=False)
class StatisticsRule(Rule):
    statistics: Statistics | None = None

    def after(self, model: Mixture, task: Task, classes: np.ndarray, inputs: Inputs) -> Self:
        """Statistics are of the centre crop, which is what predictions see."""
        features, _ = self.features(model, model.inputs(task.images) if model.settings.augment else inputs)
        statistics = self.statistics or Statistics.empty(features[0].numel())
        return replace(self, statistics=statistics.after(features, torch.tensor(task.targets), torch.tensor(classes)))

    def features(self, model: Mixture, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """From one frozen pass: summaries (images, summaries, width) of unit length, and CLIP's embeddings."""
        tower, count = model.encoder.image, 1 if model.settings.blocks == "last" else None
        names, last = tower.summary_names, len(tower.below + tower.blocks)
        wanted = [f"{kind} {last - below}" for kind, below in SUMMARIES[:count]]
        columns = [names.index(name) for name in wanted if name in names]

        def summarise(cut: Cut) -> tuple[Tensor, Tensor]:
            summaries = tower.summaries(cut)
            return F.normalize(summaries[:, columns], dim=2).half(), tower.head.project(summaries[:, -1])

        features, embeddings = inputs.embedded("summaries", summarise)
        return features.cpu(), embeddings

    def decide(self, model: Mixture, inputs: Inputs) -> Decision:
        assert self.statistics is not None
        votes, classes = self.votes(model, inputs), self.statistics.groups.classes
        zero_shot = model.zero_shot(self.features(model, inputs)[1]).cpu()
        groups = torch.stack(list(votes.values())).sum(0).masked_fill(self.statistics.groups.counts == 0, -torch.inf)
        best = torch.full_like(zero_shot, -torch.inf).scatter_reduce(1, classes.expand_as(groups), groups, "amax")
        sharpness = SHARPNESS[0] + SHARPNESS[1] * torch.special.entr(best.softmax(1)).sum(1, keepdim=True)
        best = sharpness * (best - best.amax(1, keepdim=True)) + zero_shot[:, classes].amax(1, keepdim=True)
        best = best.where(best.isfinite() | torch.tensor([not label.prompt for label in model.labels_]), zero_shot)
        return Decision(model.defer(best, zero_shot), (sharpness * groups).numpy())

    def votes(self, model: Mixture, inputs: Inputs) -> dict[str, Tensor]:
        """Weighted log-scores (images, groups), which add up to the decision."""
        statistics = self.statistics
        assert statistics is not None
        texts, (features, embeddings), groups = model.frozen_texts(), self.features(model, inputs), statistics.groups
        projection = model.encoder.image.head.project(torch.eye(features.shape[2], device=texts.device)).cpu()
        means = (statistics.classes.means[:, 0] @ projection).to(texts.device)
        of_means, zero_shot = (model.encoder.logits(x, texts).cpu() for x in (means, embeddings))
        named, has_names = of_means[:, statistics.classes.classes], all(label.prompt for label in model.labels_)
        agreement = _agreement(named) * has_names
        typical = 1 / float(statistics.classes.counts.reciprocal().mean())  # images in a class; small ones count most
        trust, plenty = typical / (typical + HALF_TRUST * agreement), typical / (typical + HALF_PLENTY)
        handicap = HANDICAP / (1 + statistics.classes.counts[statistics.of_group] / HALF_HANDICAP)
        offsets = (CENTRING * named.mean(0) + trust * LEVELLING * named.diagonal())[statistics.of_group]

        def of(vote: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.cat(list(map(vote, features.split(1024))))

        votes = {
            "zero-shot": float(np.interp(trust, [0, 1], ZERO_SHOT)) * (zero_shot[:, groups.classes] - offsets),
            "ridge": trust * (RIDGE * of(statistics.ridge) + handicap),
            "distance": -(trust * DISTANCE[0] + plenty * DISTANCE[1]) * of(statistics.distances).log1p(),
            "angle": trust * (1 - plenty) * (1 - agreement) * ANGLE * statistics.cosines(features, projection),
        }
        if not has_names:
            del votes["zero-shot"]
        elif model.settings.statistics == "experts":
            so_far = sum(votes.values(), torch.zeros(())).masked_fill(groups.counts == 0, -torch.inf)
            votes["experts"] = plenty * agreement * EXPERTS * _consult(model, inputs, so_far, zero_shot.log_softmax(1))
        return votes

    def shares(self, model: Mixture, inputs: Inputs) -> tuple[list[Vote], np.ndarray]:
        """An expert's weight is the share of the final probability that its classes get."""
        cast, _ = super().shares(model, inputs)
        ends = np.cumsum([len(vote.classes) for vote in cast])
        logits = np.split(log_softmax(self.decide(model, inputs).groups, axis=1), ends[:-1], axis=1)
        weights = np.stack([logsumexp(own, axis=1) for own in logits])
        parts = zip(cast, logits, weights, strict=True)
        return [vote._replace(logits=own, normalisers=weight[:, None]) for vote, own, weight in parts], weights

    def parts(self) -> store.Parts:
        return files.write(self.statistics) if self.statistics else {}


def _agreement(logits: Tensor) -> float:
    """How well the prompts name the classes' means: 0 by chance, and 1 always. Few classes get the benefit of doubt."""
    return float(((logits.softmax(1).trace() - 1).relu() + 1) / len(logits))


def _consult(model: Mixture, inputs: Inputs, scores: Tensor, zero_shot: Tensor) -> Tensor:
    """What the few experts that can matter for an image add to zero-shot's log-probabilities for their own classes."""
    sizes, prompts = [len(member.classes) for member in model.members_], model.prompts()
    by_expert = torch.stack([own.amax(1) for own in scores.split(sizes, dim=1)], dim=1)
    chosen = by_expert.topk(min(model.settings.consulted or len(sizes), len(sizes))).indices
    gains = [torch.zeros(len(scores), size) for size in sizes]
    for t in chosen.unique().tolist():
        images, expert, own = (chosen == t).any(1).nonzero()[:, 0], model.members_[t].expert, model.tasks_[t].classes
        (embeddings,) = inputs.apply(expert.embed_images, index=images.numpy())
        logits = model.encoder.logits(embeddings, expert.embed_prompts(prompts)).log_softmax(1).cpu()
        gains[t][images] = (logits - zero_shot[images])[:, own]
    return torch.cat(gains, dim=1)

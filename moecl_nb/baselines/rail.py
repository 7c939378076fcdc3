"""RAIL, primal form (Xu et al., 2024): recursive ridge regression on random features of frozen CLIP."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.data.tasks import Task
from moecl_nb.learning.learner import ENCODING

FUSION = 0.8  # the ridge head's share of the answer; zero-shot CLIP has the rest


class Rail(Baseline):
    methods = ("rail",)

    @property
    def reads(self) -> set[str]:
        return ENCODING | {"seed", "augment", "rank", "ridge"}

    def features(self, embeddings: Tensor) -> Tensor:
        """(images, rank) in float64: the recursion loses its precision in less."""
        return F.linear(F.normalize(embeddings).cpu(), self.state_["projection"]).relu().double()

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        embeddings, rank = self.inputs(task.images, rng).frozen, self.settings.rank
        if not self.state_:
            projection = (2 * torch.rand(rank, embeddings.shape[1]) - 1) / embeddings.shape[1] ** 0.5
            inverse = torch.eye(rank).double() / self.settings.ridge
            self.keep(projection=projection, inverse=inverse, weights=torch.zeros(rank, 0).double())
        inverse, weights = self.state_["inverse"].clone(), self._weights()
        for batch, targets in zip(embeddings.split(512), torch.tensor(classes[task.targets]).split(512), strict=True):
            phi = self.features(batch)
            spread = phi @ inverse
            gain = torch.linalg.solve(torch.eye(len(phi)) + spread @ phi.T, spread).T  # Woodbury's identity
            inverse.addmm_(gain, spread, alpha=-1)
            weights = weights + gain @ (F.one_hot(targets, len(self.labels_)) - phi @ weights)
        self.keep(inverse=inverse, weights=weights)

    def _weights(self) -> Tensor:
        return F.pad(self.state_["weights"], (0, len(self.labels_) - self.state_["weights"].shape[1]))

    def _scores(self, inputs: Inputs) -> np.ndarray:
        ridge = torch.cat([self.features(batch) @ self._weights() for batch in inputs.frozen.split(1024)])
        frozen = self.zero_shot(inputs.frozen).cpu()
        return self.defer(((1 - FUSION) * frozen.exp() + FUSION * ridge).clamp(min=1e-9).log(), frozen)

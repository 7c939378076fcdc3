"""RAPF (Huang et al., 2024; "CIL-CLIP" in Table 3): one linear map on frozen features, replayed from Gaussians."""

from bisect import bisect

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.replay import fast_products
from moecl_nb.data.tasks import Task
from moecl_nb.learning import training
from moecl_nb.learning.learner import TRAINING

# Its settings for CIFAR-100.
REPLAYED_CLASSES, REPLAYED_DRAWS = 2, 20  # added to each batch
HARD_DISTANCE, HARD_DRAWS, MARGIN = 0.55, 40, 0.1  # for old and new classes whose names lie close
FUSION_BIAS = 0.6


def fuse(old: Tensor, new: Tensor) -> Tensor:
    """In the old map's singular basis, keep the new value most where it moved most."""
    basis = torch.linalg.svd(old).U
    before, after = basis.T @ old, basis.T @ new
    change = (after - before).abs()
    return basis @ torch.lerp(before, after, (change / change.max().clamp(min=1e-12) + FUSION_BIAS).clamp(max=1))


class Rapf(Baseline):
    methods = ("rapf",)

    @property
    def reads(self) -> set[str]:
        return TRAINING - {"warmup"}

    def _map(self) -> nn.Linear:
        width = self.encoder.model.embed_dim
        return self.restored(nn.Linear(width, width, bias=False))

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        features, targets = self.inputs(task.images).frozen, self.on_device(classes[task.targets])
        texts, mapping = F.normalize(self.frozen_texts()), self._map()
        before = mapping.weight.detach().clone()
        old = rng.permutation(
            [c for c in range(len(texts)) if f"mean.{c}" in self.state_ and c not in classes]
        ).tolist()
        new = texts[self.on_device(classes)]
        near = torch.cdist(texts, new) < HARD_DISTANCE
        hard = [c for c in old if near[c].any()]

        def loss(step: int, index: np.ndarray) -> Tensor:
            replayed = [old[(step * REPLAYED_CLASSES + i) % len(old)] for i in range(REPLAYED_CLASSES if old else 0)]
            truth = torch.cat([targets[index], targets.new_tensor(replayed).repeat_interleave(REPLAYED_DRAWS)])
            draws = [self.draws(c, REPLAYED_DRAWS) for c in replayed] + [self.draws(c, HARD_DRAWS) for c in hard]
            with fast_products(self.encoder):
                mapped = mapping(torch.cat([features[index], *draws]))
            batch, edges = F.normalize(mapped.float()).tensor_split([len(truth)])
            value = F.cross_entropy(self.encoder.scale * batch @ texts.T, truth)
            if not hard:
                return value
            gaps = (new - texts[hard, None]) @ edges.unflatten(0, (-1, HARD_DRAWS)).mT  # (hard, new, draws)
            return value + (gaps[near[hard]] + MARGIN).relu().mean()

        batches = training.mixed(len(features), self.settings, rng).batches
        rates = [0.1 ** bisect([4 / 15, 10 / 15], k / len(batches)) for k in range(len(batches))]
        losses = (loss(*step) for step in enumerate(batches))
        training.descend(training.adamw(mapping.parameters(), self.settings.lr), rates, losses)
        if self.tasks_:
            mapping.weight.data = fuse(before, mapping.weight.data)
        self.keep_network(mapping)
        self.keep_gaussians(features, targets)

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        return self.encoder.logits(self._map()(inputs.frozen), self.frozen_texts()).cpu().numpy()

"""PROOF (Zhou et al., 2025): a projection per task on each frozen tower, fused by one self-attention layer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.replay import fast_products, herd
from moecl_nb.data.tasks import Task
from moecl_nb.learning import training
from moecl_nb.learning.learner import TRAINING

Products = Callable[[], AbstractContextManager]  # within which large products are done


class Fusion(nn.Module):
    """Single-head self-attention over an image and a context that is the same for every image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        nn.init.normal_(self.qkv.weight, std=width**-0.5)
        nn.init.xavier_normal_(self.out.weight)

    def forward(self, images: Tensor, context: Tensor, products: Products = nullcontext) -> Tensor:
        """(batch, tokens) each fused image times the fused context. The context's own part is done once."""
        with products():
            (query, key, value), (queries, keys, values) = (self.qkv(x).chunk(3, -1) for x in (images, context))
            scale = images.shape[1] ** -0.5
            weights = (torch.cat([(query * key).sum(1, keepdim=True), query @ keys.T], 1).float() * scale).softmax(1)
            attended = self.out(weights[:, :1] * value + weights[:, 1:] @ values).float()
            among = (queries @ keys.T).float() * scale
            on_image = ((key @ queries.T).float() * scale - among.logsumexp(1)).sigmoid()
            of_context, of_image = self.out(among.softmax(1) @ values).float(), self.out(value).float()
        return self._against(self.norm(images + self.dropout(attended)), context, of_context, of_image, on_image)

    def _against(self, fused: Tensor, context: Tensor, of_context: Tensor, of_image: Tensor, share: Tensor) -> Tensor:
        """For image i, token j becomes norm(a_j + share_ij (v_i - o_j)). Expanded, that takes only matrices.

        In training the tokens are averaged over the batch. The released code does so at test time too, which makes
        an answer depend on its batch.
        """
        a, v, o = (x - x.mean(1, keepdim=True) for x in (context + of_context, of_image, of_context))
        along, apart = v @ a.T - (o * a).sum(1), v.square().sum(1, keepdim=True) - 2 * v @ o.T + o.square().sum(1)
        variance = (a.square().sum(1) + 2 * share * along + share.square() * apart) / a.shape[1]
        of_a = (variance + self.norm.eps).rsqrt()
        of_v, scaled = of_a * share, fused * self.norm.weight
        if self.training:
            scores = scaled @ (of_a.mean(0)[:, None] * a - of_v.mean(0)[:, None] * o + of_v.T @ v / len(v)).T
        else:
            scores = of_a * (scaled @ a.T) + of_v * ((scaled * v).sum(1, keepdim=True) - scaled @ o.T)
        return scores + (fused @ self.norm.bias)[:, None]


class Network(nn.Module):
    def __init__(self, width: int, tasks: int) -> None:
        super().__init__()
        self.image = nn.ModuleList(nn.Linear(width, width) for _ in range(tasks))
        self.text = nn.ModuleList(nn.Linear(width, width) for _ in range(tasks))
        self.contexts = nn.ParameterList(torch.randn(3, width) for _ in range(tasks))
        self.fusion = Fusion(width)

    def forward(
        self, images: Tensor, texts: Tensor, prototypes: Tensor, products: Products = nullcontext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each image against the fused texts, against the fused prototypes, and against the texts before fusion."""
        both, texts = (
            _project(self.image, torch.cat([images, prototypes]), products),
            _project(self.text, texts, products),
        )
        images, prototypes, texts = both[: len(images)], F.normalize(both[len(images) :]), F.normalize(texts)
        if self.training:  # the released code leaves a test image its length
            images = F.normalize(images)
        scores = self.fusion(images, torch.cat([texts, prototypes, *self.contexts]), products)
        by_text, by_prototype = scores[:, : 2 * len(texts)].chunk(2, dim=1)
        return by_text, by_prototype, images @ texts.T


def _project(layers: nn.ModuleList, x: Tensor, products: Products) -> Tensor:
    """The sum of all tasks' layers, which is one layer."""
    weight, bias = (reduce(torch.add, [getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
    with products():
        return F.linear(x, weight, bias).float()


class Proof(Baseline):
    methods = ("proof",)

    @property
    def reads(self) -> set[str]:
        return TRAINING | {"memory"}

    def _context(self) -> tuple[Tensor, Tensor]:
        texts = self.frozen_texts()
        prototypes = [self.state_.get(f"prototype.{c}", 0 * text.cpu()) for c, text in enumerate(texts)]
        return texts, torch.stack(prototypes).to(texts.device)

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        images, truth = self.with_memory(task, classes)
        features, targets = self.inputs(images).frozen, self.on_device(truth)
        for c in np.unique(classes[task.targets]):
            self.keep(**{f"prototype.{c}": F.normalize(features[targets == c]).mean(0)})
        network, context = self.restored(Network(features.shape[1], len(self.tasks_) + 1)), self._context()
        for old in [*network.image[:-1], *list(network.contexts)[:-1]]:
            old.requires_grad_(False)

        def loss(index: np.ndarray) -> Tensor:
            by_text, by_prototype, plain = network(features[index], *context, partial(fast_products, self.encoder))
            pairs, diagonal = self.encoder.scale * plain[:, targets[index]], self.on_device(np.arange(len(index)))
            contrastive = (F.cross_entropy(pairs, diagonal) + F.cross_entropy(pairs.T, diagonal)) / 2
            return (
                F.cross_entropy(by_text, targets[index]) + F.cross_entropy(by_prototype, targets[index]) + contrastive
            )

        plan = training.mixed(len(images), self.settings, rng)
        optimiser = torch.optim.SGD(network.parameters(), self.settings.lr, momentum=0.9, weight_decay=0.05, fused=True)
        training.descend(optimiser, plan.rates, map(loss, plan.batches))
        self.keep_network(network)
        order = list(range(len(images) - len(task.images)))  # the exemplars so far, then each new class by herding
        for c in np.unique(task.targets):
            own = len(images) - len(task.images) + np.flatnonzero(task.targets == c)
            order += own[herd(features[own], self.settings.memory // len(np.unique(truth)))].tolist()
        self.keep_memory([images[i] for i in order], truth[order])

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        network, context = self.restored(Network(inputs.frozen.shape[1], len(self.tasks_))).eval(), self._context()
        return (
            torch.cat([torch.stack(network(batch, *context)).sum(0) for batch in inputs.frozen.split(512)])
            .cpu()
            .numpy()
        )

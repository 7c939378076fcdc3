"""PROOF (Zhou et al., 2025): a projection per task on each frozen tower, fused by one self-attention layer."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.data.tasks import Task
from moecl_nb.learning import training
from moecl_nb.learning.learner import TRAINING


class Fusion(nn.Module):
    """Single-head self-attention over an image and a context that is the same for every image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        nn.init.normal_(self.qkv.weight, std=width**-0.5)
        nn.init.xavier_normal_(self.out.weight)

    def forward(self, images: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The fused images (batch, width) and context (batch, tokens, width). The context's own part is done once."""
        (query, key, value), (queries, keys, values) = (self.qkv(x).chunk(3, -1) for x in (images, context))
        scale = images.shape[1] ** -0.5
        weights = (torch.cat([(query * key).sum(1, keepdim=True), query @ keys.T], 1) * scale).softmax(1)
        fused_images = self.out(weights[:, :1] * value + weights[:, 1:] @ values)
        among = queries @ keys.T * scale
        on_image = (key @ queries.T * scale - among.logsumexp(1)).sigmoid()[..., None]
        fused_context = torch.lerp(self.out(among.softmax(1) @ values), self.out(value)[:, None], on_image)
        return self.norm(images + self.dropout(fused_images)), self.norm(context + fused_context)


class Network(nn.Module):
    def __init__(self, width: int, tasks: int) -> None:
        super().__init__()
        self.image = nn.ModuleList(nn.Linear(width, width) for _ in range(tasks))
        self.text = nn.ModuleList(nn.Linear(width, width) for _ in range(tasks))
        self.contexts = nn.ParameterList(torch.randn(3, width) for _ in range(tasks))
        self.fusion = Fusion(width)

    def forward(self, images: Tensor, texts: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image against the fused texts, against the fused prototypes, and against the texts before fusion."""
        images, prototypes = _project(self.image, torch.cat([images, prototypes])).split([len(images), len(texts)])
        texts = _project(self.text, texts)
        fused, context = self.fusion(images, torch.cat([texts, prototypes, *self.contexts]))
        if self.training:  # the released code averages at test time too, which makes an answer depend on its batch
            context = context.mean(0, keepdim=True)
        by_text, by_prototype = (context[:, : 2 * len(texts)] @ fused[..., None])[..., 0].chunk(2, dim=1)
        return by_text, by_prototype, images @ texts.T


def _project(layers: nn.ModuleList, x: Tensor) -> Tensor:
    """The sum of all tasks' layers, which is one layer."""
    weight, bias = (torch.stack([getattr(layer, name) for layer in layers]).sum(0) for name in ("weight", "bias"))
    return F.normalize(F.linear(x, weight, bias))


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
            by_text, by_prototype, plain = network(features[index], *context)
            pairs, diagonal = self.encoder.scale * plain[:, targets[index]], self.on_device(np.arange(len(index)))
            contrastive = (F.cross_entropy(pairs, diagonal) + F.cross_entropy(pairs.T, diagonal)) / 2
            return (
                F.cross_entropy(by_text, targets[index]) + F.cross_entropy(by_prototype, targets[index]) + contrastive
            )

        plan = training.mixed(len(images), self.settings, rng)
        optimiser = torch.optim.SGD(network.parameters(), self.settings.lr, momentum=0.9, weight_decay=0.05, fused=True)
        training.descend(optimiser, plan.rates, map(loss, plan.batches))
        self.keep_network(network)
        self.keep_memory(images, truth)

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        network, context = self.restored(Network(inputs.frozen.shape[1], len(self.tasks_))).eval(), self._context()
        return (
            torch.cat([torch.stack(network(batch, *context)).sum(0) for batch in inputs.frozen.split(64)]).cpu().numpy()
        )

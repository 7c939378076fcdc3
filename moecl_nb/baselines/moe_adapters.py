"""MoE-Adapters (Yu et al., 2024): a shared pool of adapters in each block, of which a router picks two.

With two experts there is one router and nothing freezes, as in the released CIL code. With more, each task has
its own router, its two busiest experts then freeze, and an auto-encoder per task picks the router for each image.
The auto-encoders read frozen CLIP's embeddings in place of AlexNet's features.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.tower import Block, Cut
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.schedule import full_warmup
from moecl_nb.data.tasks import Task
from moecl_nb.learning import training
from moecl_nb.learning.learner import ADAPTING


class Pool(nn.Module):
    """One block's bottleneck adapters, stacked, and a router for each task."""

    def __init__(self, block: Block, width: int, rank: int, experts: int, routers: int) -> None:
        super().__init__()
        self.block = block
        self.picks: Tensor = nn.Buffer(torch.zeros(experts))
        self.down = nn.Parameter((2 * torch.rand(experts, rank, width) - 1) / width**0.5)
        self.down_bias = nn.Parameter(torch.zeros(experts, rank))
        self.up, self.up_bias = (
            nn.Parameter(torch.zeros(experts, rank, width)),
            nn.Parameter(torch.zeros(experts, width)),
        )
        self.routers = nn.ParameterList(torch.zeros(2, width, experts) for _ in range(routers))

    def forward(self, router: int, led: bool, h: Tensor, shared: Tensor | None) -> Tensor:
        """The router reads each row's first token or, in a batch that is `led`, the first row's."""
        logits, noise = (h[:1] if led else h)[:, 0].expand(len(h), -1) @ self.routers[router]
        if self.training:
            logits = logits + torch.randn_like(logits) * (F.softplus(noise) + 0.01)
        top = logits.topk(2)
        gates = torch.zeros_like(logits).scatter(1, top.indices, top.values.softmax(1))[:, None]
        self.picks += (gates > 0).sum((0, 1))
        linear = self.block.arithmetic.linear
        hidden = linear(h, self.down.flatten(0, 1), self.down_bias.flatten()).unflatten(-1, self.down_bias.shape)
        hidden = (F.dropout(hidden.relu(), 0.1, self.training) * gates[..., None]).flatten(2)
        update = linear(hidden, self.up.flatten(0, 1).T) + gates @ self.up_bias
        return (self.block.feed(h) if shared is None else shared) + 0.1 * update

    def freeze(self, frozen: Tensor) -> None:
        for tensor in (self.down, self.down_bias, self.up, self.up_bias):
            keep = (~frozen).to(tensor).view(-1, *[1] * (tensor.ndim - 1))
            tensor.register_hook(partial(torch.mul, keep))


def autoencoder(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 100), nn.ReLU(), nn.Linear(100, width), nn.Sigmoid())


def error(coder: nn.Module, embeddings: Tensor) -> Tensor:
    return (coder(embeddings.sigmoid()) - embeddings.sigmoid()).square().mean(1)


class MoeAdapters(Baseline):
    methods = ("moe-adapters",)

    @property
    def reads(self) -> set[str]:
        return ADAPTING | {"rank", "experts", "smoothing", "domain_lr"}

    def inputs(self, images: Any, rng: np.random.Generator | None = None) -> Inputs:
        inputs = super().inputs(images, rng)
        inputs.share = self.encoder.image.blocks[0].feed
        return inputs

    def network(self, tasks: int) -> Any:
        settings, backbone = self.settings, self.encoder
        coders = tasks if settings.experts > 2 else 0
        parts = {
            name: nn.ModuleList(
                Pool(b, tower.width, settings.rank, settings.experts, coders or 1) for b in tower.blocks
            )
            for name, tower in [("image", backbone.image), ("text", backbone.text)]
        }
        parts["coders"] = nn.ModuleList(autoencoder(backbone.model.embed_dim) for _ in range(coders))
        return self.restored(nn.ModuleDict(parts))

    def _embed(self, network: Any, side: str, router: int, cut: Cut) -> Tensor:
        return getattr(self.encoder, side).top(cut, [partial(pool, router, False) for pool in network[side]])

    def _texts(self, network: Any, router: int, prompts: Cut) -> Tensor:
        """The router reads the start token, which is alike for all prompts. The last block has dropped it, so it
        leads the batch as a prompt of its own.
        """
        if self.tasks_ and "start" not in self.state_:  # a model from 0.2.0, whose routers read the end token
            return self._embed(network, "text", router, prompts)
        start, end = self.state_["start"].to(prompts.tokens).expand_as(prompts.tokens[:1]), prompts.end
        assert end is not None
        led = Cut(torch.cat([start, prompts.tokens]), F.pad(end, (1, 0)))
        return self.encoder.text.top(led, [partial(pool, router, True) for pool in network.text])[1:]

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        settings, network, inputs = self.settings, self.network(len(self.tasks_) + 1), self.inputs(task.images, rng)
        prompts, targets = self.prompts([self.labels_[c] for c in classes]), self.on_device(task.targets)
        if not self.tasks_:
            start = self.encoder.tokenize("")[None, :1].to(self.encoder.device)
            self.keep(start=self.encoder.text.trunk(start, start.new_zeros(1)).tokens)
        pools = [*network.image, *network.text]
        frozen = self.state_.get("frozen", torch.zeros(len(pools), settings.experts, dtype=torch.bool))
        for pool, row in zip(pools, frozen, strict=True):
            pool.freeze(row)

        def loss(batch: Cut, index: Tensor, texts: Tensor) -> Tensor:
            logits = self.encoder.logits(self._embed(network, "image", -1, batch), texts)
            return F.cross_entropy(logits, targets[index], label_smoothing=settings.smoothing)

        plan = full_warmup(len(inputs), settings, rng)
        optimiser = training.adamw(network.parameters(), settings.lr * (task.lr_scale if settings.domain_lr else 1))
        texts = partial(self._texts, network, -1, prompts)
        training.fit(optimiser, plan, inputs, loss, texts, state=[pool.picks for pool in pools])
        if network.coders:
            busiest = torch.stack([pool.picks.cpu() for pool in pools]).topk(2).indices
            limit = self._train_selector(network.coders[-1], inputs.frozen, rng)
            limits = torch.cat([self.state_.get("limits", torch.empty(0)), limit[None].cpu()])
            self.keep(frozen=frozen.scatter(1, busiest, True), limits=limits)
        self.keep_network(network)

    def _train_selector(self, coder: nn.Module, embeddings: Tensor, rng: np.random.Generator) -> Tensor:
        """Returns the error above which an image is not this task's: the 99th percentile on a held-out fifth."""
        held = np.arange(len(embeddings)) % 5 == 4
        batches = training.shuffled(np.flatnonzero(~held), 300, self.settings, rng)
        losses = (error(coder, embeddings[index]).mean() for index in batches)
        training.descend(training.adamw(coder.parameters(), 0.01), training.cosine(300, 1), losses)
        return error(coder, embeddings[held] if held.any() else embeddings).quantile(0.99)

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        network, prompts = self.network(len(self.tasks_)).eval(), self.prompts()
        chosen = torch.zeros(len(inputs), dtype=torch.long)
        if network.coders:
            least = torch.stack([error(coder, inputs.frozen) for coder in network.coders]).cpu().min(0)
            foreign = (least.values > self.state_["limits"][least.indices]) & bool(self.unlearned().any())
            chosen = least.indices.masked_fill(foreign, -1)
        scores = np.empty((len(inputs), len(self.labels_)), np.float32)
        for router in chosen.unique().tolist():
            index = np.flatnonzero(chosen == router)
            if router < 0:
                logits = self.zero_shot(inputs.frozen[index])
            else:
                (images,) = inputs.apply(partial(self._embed, network, "image", router), index=index)
                logits = self.encoder.logits(images, self._texts(network, router, prompts))
            scores[index] = logits.cpu().numpy()
        return scores

"""DIA's network: every task's adapters in each block, mixed token by token (its TSAI module)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.tower import Block, Cut, Tower
from moecl_nb.method.expert import Bottleneck
from moecl_nb.settings import Settings

SITES = {"mlp": ["mlp"], "mhsa": ["query", "key", "value"], "mix": ["query", "key", "value", "mlp"], "off": []}
CLASS_TOKEN, EVERY_TOKEN = slice(1), slice(None)


class Integration(nn.Module):
    """sum_i softmax_i(cos(p, g_i)) A_i(p), for each token p. A lone task is weighted by its raw cosine."""

    def __init__(self, block: Block, width: int, rank: int, tasks: int) -> None:
        super().__init__()
        self.linear = block.arithmetic.linear
        self.adapters: Any = nn.ModuleList(Bottleneck(block, width, rank) for _ in range(tasks))
        self.signatures = nn.ParameterList(torch.randn(width) / width**0.5 for _ in range(tasks))

    def forward(self, p: Tensor, tasks: int) -> Tensor:
        """The first `tasks` adapters, side by side in one pair of products."""
        parts = [(a.down.weight, a.down.bias, a.up.weight, a.up.bias) for a in self.adapters[:tasks]]
        down, down_bias, up, up_bias = (torch.stack(part) for part in zip(*parts, strict=True))
        signatures = F.normalize(torch.stack(list(self.signatures)[:tasks]))
        cosines = p @ signatures.T / p.norm(dim=-1, keepdim=True)
        weights = 0.1 * (cosines.softmax(-1) if tasks > 1 else cosines)  # the bottleneck's scale
        hidden = F.dropout(self.linear(p, down.flatten(0, 1), down_bias.flatten()).relu(), 0.1, self.training)
        hidden = (hidden.unflatten(-1, (tasks, -1)) * weights[..., None]).flatten(-2)
        return self.linear(torch.cat([hidden, weights], -1), torch.cat([up.mT.flatten(0, 1), up_bias]).T)


def projections(block: Block, x: Tensor) -> Tensor:
    """Frozen Q, K and V, side by side. In the first adapted block they are the same at every step."""
    return block.project(block.layers.ln_1(x))


class Network(nn.Module):
    def __init__(self, tower: Tower, settings: Settings, tasks: int) -> None:
        super().__init__()
        self.tower, self.tasks = tower, tasks
        self.levels: Any = nn.ModuleList(
            nn.ModuleDict(
                {at: Integration(block, tower.width, settings.rank, tasks) for at in SITES[settings.placement]}
            )
            for block in tower.blocks
        )

    def newest(self) -> list[nn.Parameter]:
        sites = [site for level in self.levels for site in level.values()]
        return [tensor for site in sites for tensor in (*site.adapters[-1].parameters(), site.signatures[-1])]

    def forward(self, cut: Cut, wanted: Tensor | slice = CLASS_TOKEN, previous: bool = False) -> Tensor:
        """The `wanted` tokens (batch, tokens, width) after the last LayerNorm; the last block computes no others.

        Old adapters never change, so the `previous` model is this one without its newest task.
        """
        x, shared, tasks = cut.tokens, cut.shared, self.tasks - previous
        for block, sites in zip(self.tower.blocks, self.levels, strict=True):
            kept = wanted if block.last else EVERY_TOKEN
            query, key, value = (projections(block, x) if shared is None else shared).chunk(3, -1)
            query, shared = query[:, kept], None
            if "query" in sites:
                normed = block.layers.ln_1(x)
                query = query + sites["query"](normed[:, kept], tasks)
                key, value = key + sites["key"](normed, tasks), value + sites["value"](normed, tasks)
            h = x[:, kept] + block.mix(query, key, value)
            x = block.feed(h) + sites["mlp"](h, tasks) if "mlp" in sites else block.feed(h)
        return self.tower.head.norm(x)

    def features(self, cut: Cut, previous: bool = False) -> Tensor:
        return self(cut, previous=previous)[:, 0]

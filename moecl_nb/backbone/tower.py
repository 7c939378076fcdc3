"""One of CLIP's two towers, cut just before the MLP of the first adapted block.

The weights are open_clip's. The forward pass is rewritten for three exact savings: all experts share
the trunk, the last block computes only the token that is read out, and prompts end at their end token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GAIN = 1.702  # QuickGELU(z) = z sigmoid(GAIN z) = SiLU(GAIN z) / GAIN


class Cut(NamedTuple):
    """A batch at the end of the trunk."""

    tokens: Tensor  # (batch, tokens, width); a single token at depth 1
    end: Tensor | None = None  # (batch,) each prompt's end token; images read out token 0
    shared: Tensor | None = None  # frozen work past the cut, which experts of one kind share

    def take(self, index: Tensor | slice) -> "Cut":
        return Cut(self.tokens[index], *(None if part is None else part[index] for part in self[1:]))


@dataclass(frozen=True)
class Block:
    """A residual block as two halves, so that adapters can sit on or beside the second."""

    layers: Any  # open_clip's ResidualAttentionBlock
    name: str  # its path in open_clip's model
    last: bool

    def attend(self, x: Tensor, end: Tensor | None) -> Tensor:
        """x + Attention(LN(x)), causal for text; the last block returns the read-out token alone."""
        attention, width = self.layers.attn, x.shape[-1]
        weight, bias, normed = attention.in_proj_weight, attention.in_proj_bias, self.layers.ln_1(x)
        mask = None
        if self.last:
            x = _read_out(x, end)
            query = F.linear(_read_out(normed, end), weight[:width], bias[:width])
            key, value = F.linear(normed, weight[width:], bias[width:]).chunk(2, -1)
            if end is not None:
                mask = torch.arange(key.shape[1], device=x.device) <= end[:, None, None, None]
        else:
            query, key, value = F.linear(normed, weight, bias).chunk(3, -1)
        return x + self.mix(query, key, value, mask, causal=end is not None and not self.last)

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Attention's output for each query."""
        attention = self.layers.attn
        query, key, value = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (query, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        return attention.out_proj(mixed.transpose(1, 2).flatten(2))

    def feed(self, h: Tensor) -> Tensor:
        """h + MLP(LN(h)). Folding GAIN into the small vectors makes QuickGELU one pass instead of three."""
        norm, up, down = self.layers.ln_2, self.layers.mlp.c_fc, self.layers.mlp.c_proj
        normed = F.layer_norm(h, norm.normalized_shape, norm.weight * GAIN, norm.bias * GAIN, norm.eps)
        hidden = F.silu(F.linear(normed, up.weight, up.bias * GAIN), inplace=not torch.is_grad_enabled())
        return torch.add(h, F.linear(hidden, down.weight, down.bias * GAIN), alpha=1 / GAIN)


class Pooled(Block):
    """Stands for a block in a ResNet, where the adapter sits on the pooled feature (Appendix D.7)."""

    def attend(self, x: Tensor, end: Tensor | None) -> Tensor:
        return x

    def feed(self, h: Tensor) -> Tensor:
        return h


class GeluBlock(Block):
    """A block of a plain ViT, whose activation is not CLIP's."""

    def feed(self, h: Tensor) -> Tensor:
        return h + self.layers.mlp(self.layers.ln_2(h))


def _read_out(x: Tensor, end: Tensor | None) -> Tensor:
    return x[:, :1] if end is None else x.take_along_dim(end[:, None, None], dim=1)


Feed = Callable[[Tensor, Tensor | None], Tensor]  # an adapted Block.feed: (h, shared work if done) -> output


class Head(nn.Module):
    """The last LayerNorm, and the projection into the space that both towers share. A ResNet needs neither."""

    def __init__(self, norm: nn.Module | None = None, projection: nn.Parameter | None = None) -> None:
        super().__init__()
        self.norm, self.projection = norm or nn.Identity(), projection

    def project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else features @ self.projection


@dataclass(frozen=True)
class Tower:
    embed: Callable[[Tensor], Tensor]  # pixels or token ids -> (batch, tokens, width)
    below: list[Block]  # frozen for everyone
    blocks: list[Block]  # the top `depth`, which experts adapt
    head: Head
    width: int
    dtype: torch.dtype
    tokens: int = 1  # that an image has below the last attention
    whole_blocks: bool = False  # cut before the attention instead, for a learner that needs every token

    @property
    def cut_tokens(self) -> int:
        """How many tokens an image has at the cut."""
        return self.tokens if self.whole_blocks or len(self.blocks) > 1 else 1

    @torch.no_grad()
    def trunk(self, inputs: Tensor, end: Tensor | None = None) -> Cut:
        x = self.embed(inputs)
        for block in self.below:
            x = block.feed(block.attend(x, end))
        return Cut(x if self.whole_blocks else self.blocks[0].attend(x, end), end)

    def top(self, cut: Cut, adapters: Sequence[Feed] | None = None) -> Tensor:
        """Embeddings (batch, embedding) in float32, not normalised. Without adapters, frozen CLIP's."""
        return self.head.project(self.features(cut, adapters))

    def features(self, cut: Cut, adapters: Sequence[Feed] | None = None) -> Tensor:
        """The read-out token (batch, width), just before the projection."""
        x, shared = cut.tokens, cut.shared
        for level, block in enumerate(self.blocks):
            if level or self.whole_blocks:
                x, shared = block.attend(x, cut.end), None
            x = block.feed(x) if adapters is None else adapters[level](x, shared)
        return self.head.norm(x[:, 0].float())

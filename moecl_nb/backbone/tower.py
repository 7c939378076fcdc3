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

from moecl_nb.backbone.arithmetic import Arithmetic

GAIN = 1.702  # QuickGELU(z) = z sigmoid(GAIN z) = SiLU(GAIN z) / GAIN


class Cut(NamedTuple):
    """A batch at the end of the trunk."""

    tokens: Tensor  # (batch, tokens, width); a single token at depth 1
    end: Tensor | None = None  # (batch,) each prompt's end token; images read out token 0
    shared: Tensor | None = None  # frozen work past the cut, which experts of one kind share
    summaries: Tensor | None = None  # (batch, summaries, width) of the trunk's upper blocks; see Tower.summary_names

    def take(self, index: Tensor | slice) -> "Cut":
        return Cut(self.tokens[index], *(None if part is None else part[index] for part in self[1:]))


@dataclass(frozen=True)
class Block:
    """A residual block as two halves, so that adapters can sit on or beside the second."""

    layers: Any  # open_clip's ResidualAttentionBlock
    name: str  # its path in open_clip's model
    last: bool
    arithmetic: Arithmetic = Arithmetic()
    gain: float = 1  # GAIN if its activation is QuickGELU

    def linear(self, layer: Any, x: Tensor, bias_gain: float = 1) -> Tensor:
        return self.arithmetic.linear(x, self.arithmetic.weight(layer.weight), layer.bias * bias_gain)

    def project(self, normed: Tensor, rows: slice = slice(None)) -> Tensor:
        """Q, K and V side by side, or some `rows` of them."""
        attention = self.layers.attn
        weight = self.arithmetic.weight(attention.in_proj_weight)
        return self.arithmetic.linear(normed, weight[rows], attention.in_proj_bias[rows])

    def attend(self, x: Tensor, end: Tensor | None) -> Tensor:
        """x + Attention(LN(x)), causal for text; the last block returns the read-out token alone."""
        normed, width, mask = self.layers.ln_1(x), x.shape[-1], None
        if self.last:
            x = _read_out(x, end)
            query = self.project(_read_out(normed, end), slice(width))
            key, value = self.project(normed, slice(width, None)).chunk(2, -1)
            if end is not None:
                mask = torch.arange(key.shape[1], device=x.device) <= end[:, None, None, None]
        else:
            query, key, value = self.project(normed).chunk(3, -1)
        return x + self.mix(query, key, value, mask, causal=end is not None and not self.last)

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Attention's output for each query."""
        attention = self.layers.attn
        query, key, value = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (query, key, value))
        mixed = self.arithmetic.attention(query, key, value, mask, causal)
        return self.linear(attention.out_proj, mixed.transpose(1, 2).flatten(2))

    def activate(self, hidden: Tensor) -> Tensor:
        """`gain` times the activation, of `gain` times its input. That makes QuickGELU one pass instead of three."""
        return (
            F.silu(hidden, inplace=not torch.is_grad_enabled()) if self.gain == GAIN else self.layers.mlp.gelu(hidden)
        )

    def feed(self, h: Tensor) -> Tensor:
        """h + MLP(LN(h)), with `gain` folded into the small vectors."""
        norm, mlp, gain = self.layers.ln_2, self.layers.mlp, self.gain
        normed = F.layer_norm(h, norm.normalized_shape, norm.weight * gain, norm.bias * gain, norm.eps)
        hidden = self.activate(self.linear(mlp.c_fc, normed, gain))
        return torch.add(h, self.linear(mlp.c_proj, hidden, gain), alpha=1 / gain)


class Pooled(Block):
    """Stands for a block in a ResNet, where the adapter sits on the pooled feature (Appendix D.7)."""

    def attend(self, x: Tensor, end: Tensor | None) -> Tensor:
        return x

    def feed(self, h: Tensor) -> Tensor:
        return h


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
    tokens: int = 1  # that an image has below the last attention
    whole_blocks: bool = False  # cut before the attention instead, for a learner that needs every token

    @property
    def arithmetic(self) -> Arithmetic:
        return self.blocks[0].arithmetic

    @property
    def cut_tokens(self) -> int:
        """How many tokens an image has at the cut."""
        return self.tokens if self.whole_blocks or len(self.blocks) > 1 else 1

    @property
    def summary_names(self) -> list[str]:
        """Two summaries of each block in the upper half of an image tower. Blocks count from 1.

        "patches" is the mean patch token after the block's first LayerNorm. "class" is the class token that the
        block puts out, after the tower's last LayerNorm.
        """
        count, kinds = len(self.below) + len(self.blocks), ["patches", "class"] if self.tokens > 1 else ["class"]
        return [f"{kind} {level}" for level in range(max(1, count // 2), count + 1) for kind in kinds]

    @property
    def cut_summaries(self) -> int:
        """How many of them the trunk makes."""
        return sum(self._summary(half) in self.summary_names for half in range(self._cut))

    @torch.no_grad()
    def trunk(self, inputs: Tensor, end: Tensor | None = None) -> Cut:
        x, summaries = self.embed(inputs), list[Tensor]()
        for half in range(self._cut):
            x = self._advance(half, x, end, summaries)
        stacked = torch.stack(summaries, dim=1) if summaries else x.new_empty(len(x), 0, self.width)
        return Cut(x, end, summaries=stacked.half())

    @torch.no_grad()
    def summaries(self, cut: Cut) -> Tensor:
        """(batch, summary_names, width) the trunk's, then the frozen top's. `top` is the last one, projected."""
        assert cut.summaries is not None
        x, summaries = cut.tokens, list(cut.summaries.float().unbind(1))
        for half in range(self._cut, 2 * len(self.below + self.blocks)):
            x = self._advance(half, x, None, summaries)
        return torch.stack(summaries, dim=1)

    @property
    def _cut(self) -> int:
        """How many half blocks, attention or MLP, the trunk has."""
        return 2 * len(self.below) + (not self.whole_blocks)

    def _summary(self, half: int) -> str:
        return f"{['patches', 'class'][half % 2]} {half // 2 + 1}"

    def _advance(self, half: int, x: Tensor, end: Tensor | None, summaries: list[Tensor]) -> Tensor:
        """Take x through one half block, and append its summary if it has one."""
        block, wanted = (self.below + self.blocks)[half // 2], end is None and self._summary(half) in self.summary_names
        after = block.feed(x) if half % 2 else block.attend(x, end)
        if wanted:
            summaries.append(self.head.norm(after[:, 0]) if half % 2 else block.layers.ln_1(x)[:, 1:].mean(1))
        return after

    def top(self, cut: Cut, adapters: Sequence[Feed] | None = None) -> Tensor:
        """Embeddings (batch, embedding), not normalised. Without adapters, frozen CLIP's."""
        x, shared = cut.tokens, cut.shared
        for level, block in enumerate(self.blocks):
            if level or self.whole_blocks:
                x, shared = block.attend(x, cut.end), None
            x = block.feed(x) if adapters is None else adapters[level](x, shared)
        return self.head.project(self.head.norm(x[:, 0]))

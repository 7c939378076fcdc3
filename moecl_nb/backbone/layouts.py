"""Where open_clip's models and timm's keep each part of a tower."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moecl_nb.backbone.arithmetic import Arithmetic
from moecl_nb.backbone.tower import GAIN, Block, Head, Pooled, Tower


def image_tower(model: Any, depth: int, arithmetic: Arithmetic) -> Tower:
    if not hasattr(model, "visual"):
        return _timm_tower(model, depth, arithmetic)
    if not hasattr(visual := model.visual, "transformer"):
        pooled: list[Block] = [Pooled(None, "visual.pooled", last=True)]
        return Tower(lambda x: visual(x)[:, None], [], pooled, Head(), visual.output_dim)
    below, blocks = _split(visual.transformer.resblocks, "visual.transformer.resblocks", depth, arithmetic)
    head, (tokens, width) = Head(visual.ln_post, visual.proj), visual.positional_embedding.shape
    embed = partial(_embed_patches, arithmetic, visual.conv1, visual.class_embedding, visual.positional_embedding)
    return Tower(lambda x: visual.ln_pre(embed(x)), below, blocks, head, width, tokens)


def text_tower(model: Any, depth: int, arithmetic: Arithmetic) -> Tower:
    def embed(ids: Tensor) -> Tensor:
        return model.token_embedding(ids) + model.positional_embedding[: ids.shape[1]]

    below, blocks = _split(model.transformer.resblocks, "transformer.resblocks", depth, arithmetic)
    head = Head(model.ln_final, model.text_projection)
    return Tower(embed, below, blocks, head, len(model.text_projection))


def _timm_tower(model: Any, depth: int, arithmetic: Arithmetic) -> Tower:
    def renamed(block: Any) -> SimpleNamespace:
        own = block.attn
        attention = SimpleNamespace(
            in_proj_weight=own.qkv.weight, in_proj_bias=own.qkv.bias, num_heads=own.num_heads, out_proj=own.proj
        )
        mlp = SimpleNamespace(c_fc=block.mlp.fc1, gelu=block.mlp.act, c_proj=block.mlp.fc2)
        return SimpleNamespace(ln_1=block.norm1, attn=attention, ln_2=block.norm2, mlp=mlp)

    below, blocks = _split(list(map(renamed, model.blocks)), "blocks", depth, arithmetic)
    convolution, (_, tokens, width) = model.patch_embed.proj, model.pos_embed.shape
    embed = partial(_embed_patches, arithmetic, convolution, model.cls_token, model.pos_embed)
    return Tower(embed, below, blocks, Head(model.norm), width, tokens)


def _split(layers: Any, path: str, depth: int, arithmetic: Arithmetic) -> tuple[list[Block], list[Block]]:
    """A tower of fewer blocks than `depth` has them all adapted."""
    gain = GAIN if type(layers[0].mlp.gelu).__name__ == "QuickGELU" else 1
    blocks = [Block(layer, f"{path}.{i}", i == len(layers) - 1, arithmetic, gain) for i, layer in enumerate(layers)]
    return blocks[:-depth], blocks[-depth:]


def _embed_patches(
    arithmetic: Arithmetic, convolution: Any, class_token: Tensor, positions: Tensor, pixels: Tensor
) -> Tensor:
    """The patch convolution as the single matrix product that it is.

    It stays in float32: rounding here alone takes some embeddings to a cosine of 0.995, against 0.9998 without.
    """
    weight, exact = convolution.weight, replace(arithmetic, dtype=torch.float32)
    size = weight.shape[-1]
    patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
    tokens = exact.linear(patches.flatten(3).flatten(1, 2), weight.flatten(1), convolution.bias)
    return torch.cat([class_token.expand(len(tokens), 1, -1), tokens], dim=1) + positions

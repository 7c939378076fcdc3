"""A frozen CLIP as two cut towers, on one device."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moecl_nb.backbone.cache import TrunkCache
from moecl_nb.backbone.tower import Block, Cut, Head, Pooled, Tower
from moecl_nb.backbone.weights import backbone_id, load_clip, pick_device
from moecl_nb.errors import InputError
from moecl_nb.files import digest
from moecl_nb.settings import Settings

TRUNK_VERSION = 1  # part of every cache key: raise it when decoding, resizing or the trunk changes its output


class Backbone:
    """Cheap to make: every backbone with the same weights and device shares one copy of them."""

    def __init__(self, settings: Settings) -> None:
        self.id = backbone_id(settings.backbone)
        self.device = pick_device(settings.device)
        self.model = _shared_model(settings.backbone, self.id, self.device)
        self.scale = float(self.model.logit_scale.exp())  # L in Eq. 1
        self.resolution = int(np.ravel(self.model.visual.image_size)[0])
        self.image = _image_tower(self.model.visual, settings.depth)
        self.text = _text_tower(self.model, settings.text_depth or settings.depth)

    def cache(self, tower: Tower, inputs: str, dtype: type) -> TrunkCache:
        cut = f"{TRUNK_VERSION} {self.id} {inputs} {len(tower.blocks)} {tower.dtype}"
        return TrunkCache(cut, tower.width, dtype)

    def tokenize(self, prompt: str) -> Tensor:
        """Token ids up to the end token. What follows it cannot reach it through causal attention."""
        tokenizer = _tokenizer()
        ids = [tokenizer.sot_token_id, *tokenizer.encode(prompt), tokenizer.eot_token_id]
        if len(ids) > self.model.context_length:
            raise InputError(
                f"The prompt {prompt!r} has {len(ids)} tokens, and CLIP reads at most "
                f"{self.model.context_length}. Shorten the class name."
            )
        return torch.tensor(ids)

    def prompts(self, prompts: Sequence[str]) -> Cut:
        """Prompts at the text tower's cut."""

        def compute(missing: list[int]) -> list[np.ndarray]:
            rows = []
            for start in range(0, len(missing), 128):
                ids = [self.tokenize(prompts[i]) for i in missing[start : start + 128]]
                cut = self.text.trunk(*self._padded(ids))
                rows += [row[: len(own)] for row, own in zip(cut.tokens.cpu().numpy(), ids, strict=True)]
            return rows

        rows = self.cache(self.text, "text", np.float32).get([digest(prompt) for prompt in prompts], compute)
        return Cut(*self._padded([torch.tensor(row) for row in rows]))

    def _padded(self, rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        end = torch.tensor([len(row) - 1 for row in rows])
        return pad_sequence(rows, batch_first=True).to(self.device), end.to(self.device)

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """L times the cosine of each image and text embedding (Eq. 1): (images, texts)."""
        return self.scale * F.normalize(images, dim=-1) @ F.normalize(texts, dim=-1).T


@cache
def _tokenizer() -> Any:
    from open_clip import SimpleTokenizer

    return SimpleTokenizer()


@cache
def _shared_model(backbone: str, _id: str, device: torch.device) -> Any:
    model = load_clip(backbone)
    model.attn_mask = torch.full_like(model.attn_mask, -torch.inf, device="cpu").triu(1)  # not among the weights
    model.to(device)
    if device.type == "cuda" and hasattr(model.visual, "transformer") and torch.cuda.is_bf16_supported(False):
        torch.backends.cuda.enable_cudnn_sdp(
            False
        )  # it builds a plan for each new batch size, which costs more than it saves
        for part in (model.visual.conv1, model.visual.ln_pre, model.visual.transformer):
            part.bfloat16()  # the head and the small text tower stay in float32
    return model


def _split(layers: Any, path: str, depth: int) -> tuple[list[Block], list[Block]]:
    if depth > len(layers):
        raise InputError(f"This backbone has {len(layers)} blocks, so depth cannot be {depth}.")
    blocks = [Block(layer, f"{path}.{i}", last=i == len(layers) - 1) for i, layer in enumerate(layers)]
    return blocks[:-depth], blocks[-depth:]


def _image_tower(visual: Any, depth: int) -> Tower:
    if not hasattr(visual, "transformer"):
        pooled: list[Block] = [Pooled(None, "visual.pooled", last=True)]
        return Tower(lambda x: visual(x)[:, None], [], pooled, Head(), visual.output_dim, torch.float32)
    below, blocks = _split(visual.transformer.resblocks, "visual.transformer.resblocks", depth)
    width, dtype = len(visual.proj), visual.conv1.weight.dtype
    return Tower(
        partial(_embed_patches, visual),
        below,
        blocks,
        Head(visual.ln_post, visual.proj),
        width,
        dtype,
    )


def _embed_patches(visual: Any, pixels: Tensor) -> Tensor:
    """The patch convolution as the single matrix product that it is."""
    weight = visual.conv1.weight
    size = weight.shape[-1]
    patches = pixels.to(weight.dtype).unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
    tokens = F.linear(patches.flatten(3).flatten(1, 2), weight.flatten(1))
    tokens = torch.cat([visual.class_embedding.to(weight.dtype).expand(len(tokens), 1, -1), tokens], dim=1)
    return visual.ln_pre(tokens + visual.positional_embedding.to(weight.dtype))


def _text_tower(model: Any, depth: int) -> Tower:
    def embed(ids: Tensor) -> Tensor:
        return model.token_embedding(ids) + model.positional_embedding[: ids.shape[1]]

    below, blocks = _split(model.transformer.resblocks, "transformer.resblocks", depth)
    return Tower(
        embed, below, blocks, Head(model.ln_final, model.text_projection), len(model.text_projection), torch.float32
    )

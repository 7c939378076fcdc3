"""A frozen CLIP as two cut towers, on one device. A plain ViT has the image tower alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moecl_nb.backbone.arithmetic import Arithmetic
from moecl_nb.backbone.cache import TrunkCache
from moecl_nb.backbone.devices import pick_device
from moecl_nb.backbone.layouts import image_tower, text_tower
from moecl_nb.backbone.pixels import STYLES, Transform, own_style
from moecl_nb.backbone.tower import Cut, Tower
from moecl_nb.backbone.weights import Weights, find_weights
from moecl_nb.errors import InputError
from moecl_nb.files import digest
from moecl_nb.settings import Settings

TRUNK_VERSION = 2  # part of every cache key: raise it when decoding, resizing or the trunk changes its output


class Backbone:
    """Cheap to make: every backbone with the same weights and device shares one copy of them.

    A `stand_in` has the same shapes and random weights, so it can be timed with no download.
    """

    def __init__(self, settings: Settings, whole_blocks: bool = False, stand_in: bool = False) -> None:
        self.weights = find_weights(settings.backbone)
        _check_depths(self.weights, settings)
        self.id, self.device = self.weights.id + " stand-in" * stand_in, pick_device(settings.device)
        self.model = _shared_model(self.weights, self.device, stand_in)
        self.reads_text, self._text_depth = self.weights.reads_text, settings.text_depth or settings.depth
        size = self.model.visual.image_size if self.reads_text else self.model.patch_embed.img_size
        self.resolution = int(np.ravel(size)[0])
        arithmetic = Arithmetic.fastest(settings.precision, self.device)
        self.image = replace(image_tower(self.model, settings.depth, arithmetic), whole_blocks=whole_blocks)

    @cached_property
    def text(self) -> Tower:
        """It is a small share of the work, and its errors would reach every image, so it stays in float32."""
        if not self.reads_text:
            raise InputError(f"{self.id} has no text tower, and this method reads prompts. Choose a CLIP backbone.")
        return text_tower(self.model, self._text_depth, Arithmetic.fastest("float32", self.device))

    @cached_property
    def scale(self) -> float:
        """L in Eq. 1."""
        return float(self.model.logit_scale.exp())

    def transform(self, name: str = "clip", rng: np.random.Generator | None = None) -> Transform:
        """`clip` is the preprocessing that these weights were trained for."""
        own = name == "clip" and self.weights.preprocess
        return Transform(self.resolution, self.device, own_style(self.resolution, own) if own else STYLES[name], rng)

    def cache(self, tower: Tower, inputs: str, row: np.dtype) -> TrunkCache:
        cut = f"{TRUNK_VERSION} {self.id} {inputs} {len(tower.blocks)} {tower.arithmetic.precision}"
        return TrunkCache(cut + " whole" * tower.whole_blocks, row)

    def tokenize(self, prompt: str) -> Tensor:
        """Token ids up to the end token. What follows it cannot reach it through causal attention."""
        tokenizer = _tokenizer(**self.weights.cleaning)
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

        token = np.dtype((np.float32, self.text.width))
        rows = self.cache(self.text, "text", token).get([digest(prompt) for prompt in prompts], compute)
        return Cut(*self._padded([torch.tensor(row) for row in rows]))

    def _padded(self, rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        end = torch.tensor([len(row) - 1 for row in rows])
        return pad_sequence(rows, batch_first=True).to(self.device), end.to(self.device)

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """L times the cosine of each image and text embedding (Eq. 1): (images, texts)."""
        return self.scale * F.normalize(images, dim=-1) @ F.normalize(texts, dim=-1).T


def _check_depths(weights: Weights, settings: Settings) -> None:
    """A ResNet has one adapter at any depth, so there `depth` counts the text tower's blocks."""
    image, text = (weights.config.get(tower, {}).get("layers", 12) for tower in ("vision_cfg", "text_cfg"))
    for name, blocks in {"depth": text if isinstance(image, list) else image, "text_depth": text}.items():
        if (depth := getattr(settings, name) or 1) > blocks:
            raise InputError(f"{name}={depth} is too deep for {settings.backbone}: that tower has {blocks} blocks.")


@cache
def _tokenizer(clean: str = "lower") -> Any:
    from open_clip import SimpleTokenizer

    return SimpleTokenizer(clean=clean)


@cache
def _shared_model(weights: Weights, device: torch.device, stand_in: bool) -> Any:
    if device.type == "cuda":  # cuDNN's attention builds a plan for each new batch size, which costs more than it saves
        torch.backends.cuda.enable_cudnn_sdp(False)
    model = weights.stand_in() if stand_in else weights.load()
    return model.float().eval().requires_grad_(False).to(device)

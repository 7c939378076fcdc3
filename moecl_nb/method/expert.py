"""An expert: one task's adapters in both towers of a frozen CLIP (section 3.1, Eq. 2)."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.tower import Block, Cut, Pooled
from moecl_nb.errors import InputError
from moecl_nb.settings import Settings


class Bottleneck(nn.Module):
    """The authors' adapter, beside the MLP: 0.1 W_up Dropout(ReLU(W_down h)). It starts at zero."""

    def __init__(self, block: Block, width: int, rank: int) -> None:
        super().__init__()
        self.block = block
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        for tensor in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(tensor)

    @staticmethod
    def shared(block: Block, h: Tensor) -> Tensor:
        return block.feed(h)

    def update(self, h: Tensor) -> Tensor:
        linear = self.block.arithmetic.linear
        hidden = F.dropout(linear(h, self.down.weight, self.down.bias).relu(), 0.1, self.training)
        return linear(hidden, self.up.weight, self.up.bias)

    def forward(self, h: Tensor, shared: Tensor | None) -> Tensor:
        return torch.add(self.block.feed(h) if shared is None else shared, self.update(h), alpha=0.1)

    def tensors(self) -> dict[str, nn.Parameter]:
        return {f"{self.block.name}.adapter.{name}": tensor for name, tensor in self.named_parameters()}


class Lora(nn.Module):
    """LoRA on both layers of the MLP, started and named as in peft. The shared model is never touched."""

    def __init__(self, block: Block, width: int, rank: int) -> None:
        if isinstance(block, Pooled):
            raise InputError("A ResNet has no MLP for LoRA to adapt. Set adapter=bottleneck.")
        super().__init__()
        self.block, self.mlp = block, nn.ModuleDict()
        for name in ("c_fc", "c_proj"):
            outputs, inputs = getattr(block.layers.mlp, name).weight.shape
            down, up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
            nn.init.zeros_(up.weight)
            self.mlp[name] = nn.ModuleDict({"lora_A": down, "lora_B": up})

    @staticmethod
    def shared(block: Block, h: Tensor) -> Tensor:
        return block.linear(block.layers.mlp.c_fc, block.layers.ln_2(h))

    def _adapted(self, name: str, x: Tensor, frozen: Tensor, scale: float) -> Tensor:
        """scale (frozen + B A x), in one pass."""
        pair: Any = self.mlp[name]
        low, up = F.linear(x, pair.lora_A.weight.to(x.dtype)).flatten(0, 1), pair.lora_B.weight.to(x.dtype).T
        return torch.addmm(frozen.flatten(0, 1), low, up, beta=scale, alpha=scale).view_as(frozen)

    def forward(self, h: Tensor, shared: Tensor | None) -> Tensor:
        """As in Block.feed, the hidden layer is `gain` times its true value."""
        block, mlp, gain = self.block, self.block.layers.mlp, self.block.gain
        normed = block.layers.ln_2(h).to(block.arithmetic.dtype)
        hidden = self._adapted("c_fc", normed, block.linear(mlp.c_fc, normed) if shared is None else shared, gain)
        hidden = block.activate(hidden)
        return h + self._adapted("c_proj", hidden, block.linear(mlp.c_proj, hidden, gain), 1 / gain)

    def tensors(self) -> dict[str, nn.Parameter]:
        """Named as peft names them in open_clip's model."""
        return {f"base_model.model.{self.block.name}.{name}": tensor for name, tensor in self.named_parameters()}


ADAPTERS: dict[str, Any] = {"bottleneck": Bottleneck, "lora": Lora}


def shared_work(backbone: Backbone, settings: Settings) -> Callable[[Tensor], Tensor]:
    """The frozen part of the first adapted MLP, which is the same for every expert."""
    return partial(ADAPTERS[settings.adapter].shared, backbone.image.blocks[0])


class Expert(nn.Module):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        kind = ADAPTERS[settings.adapter]
        self.image: Any = nn.ModuleList(kind(b, backbone.image.width, settings.rank) for b in backbone.image.blocks)
        self.text: Any = nn.ModuleList(kind(b, backbone.text.width, settings.rank) for b in backbone.text.blocks)
        self.to(backbone.device).eval()

    def embed_images(self, images: Cut) -> Tensor:
        return self.backbone.image.top(images, self.image)

    def embed_prompts(self, prompts: Cut) -> Tensor:
        return self.backbone.text.top(prompts, self.text)

    def forward(self, images: Cut, prompts: Cut) -> Tensor:
        """Logits (images, prompts)."""
        return self.backbone.logits(self.embed_images(images), self.embed_prompts(prompts))

    def tensors(self) -> dict[str, nn.Parameter]:
        return {name: tensor for adapter in [*self.image, *self.text] for name, tensor in adapter.tensors().items()}

    @torch.no_grad()
    def assign(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])

    def peft_config(self) -> bytes:
        """adapter_config.json, with which plain peft loads a LoRA expert into open_clip's model."""
        targets = [f"{adapter.block.name}.mlp.{name}" for adapter in [*self.image, *self.text] for name in adapter.mlp]
        rank = self.settings.rank
        return json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}).encode()

"""A trained expert, with what it remembers of its task: its vote, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.pixels import to_device
from moecl_nb.backbone.tower import Cut
from moecl_nb.method.expert import Expert
from moecl_nb.method.gaussian import Gaussians
from moecl_nb.method.weighting import Vote


@dataclass(frozen=True, eq=False)
class Member:
    """None of it ever changes."""

    expert: Expert
    classes: Tensor  # (own,) positions among the model's classes
    texts: Tensor  # (own, embedding) its own prompts, with which it flags later tasks
    gaussians: Gaussians
    reach: Tensor

    @property
    def files(self) -> dict[str, bytes]:
        statistics = {
            "classes": self.classes,
            "texts": self.texts,
            "reach": self.reach,
            **self.gaussians._asdict(),
        }
        files = {
            "adapter_model.safetensors": save(dict(self.expert.tensors())),
            "task.safetensors": save(statistics),
        }
        return files | (
            {"adapter_config.json": self.expert.peft_config()} if self.expert.settings.adapter == "lora" else {}
        )

    @classmethod
    def from_files(cls, expert: Expert, files: dict[str, bytes]) -> "Member":
        expert.assign(load(files["adapter_model.safetensors"]))
        task = {name: tensor.to(expert.backbone.device) for name, tensor in load(files["task.safetensors"]).items()}
        gaussians = Gaussians(task["means"], task["whiteners"])
        return cls(expert.requires_grad_(False), task["classes"], task["texts"], gaussians, task["reach"])


@torch.no_grad()
def votes(members: Sequence[Member], inputs: Inputs, prompts: Cut, known: Sequence[int]) -> list[Vote]:
    """Each expert sees each image and prompt once. `known` lists how many prompts count at each step."""
    last = to_device(np.array(known) - 1, inputs.backbone.device)

    def voter(member: Member) -> Any:
        texts = member.expert.embed_prompts(prompts)

        def vote(batch: Cut) -> Tensor:
            embeddings = member.expert.embed_images(batch)
            logits, distance = inputs.backbone.logits(embeddings, texts), member.gaussians.distance(embeddings)
            return torch.cat([logits[:, member.classes], logits.logcumsumexp(1)[:, last], distance[:, None]], dim=1)

        return vote

    cast = []
    for member, columns in zip(members, inputs.apply(*map(voter, members)), strict=True):
        logits, normalisers, distance = np.split(columns.cpu().numpy(), [len(member.classes), -1], axis=1)
        cast.append(Vote(member.classes.cpu().numpy(), logits, normalisers, distance[:, 0], member.reach.cpu().numpy()))
    return cast

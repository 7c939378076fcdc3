"""What the rivals share: their state as named tensors, and the Gaussians or images that some replay."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from moecl_nb.backbone.pixels import to_device
from moecl_nb.data.images import Source, open_image
from moecl_nb.data.tasks import Task
from moecl_nb.learning import store
from moecl_nb.learning.learner import Learner

Network = TypeVar("Network", bound=nn.Module)


class Baseline(Learner):
    in_parts = ("state_",)
    trained: ClassVar[tuple[str, ...]] = ("network.",)  # how the names of tensors that gradient descent fits begin
    state_: dict[str, Tensor] = {}  # on the CPU; replaced after each task, never changed in place

    def keep(self, **tensors: Tensor) -> None:
        self.state_ = self.state_ | {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def keep_network(self, network: nn.Module) -> None:
        self.keep(**{f"network.{name}": tensor for name, tensor in network.named_parameters()})

    @torch.no_grad()
    def restored(self, network: Network) -> Network:
        """The network, with every weight that has been kept so far."""
        for name, tensor in network.named_parameters():
            tensor.copy_(self.state_.get(f"network.{name}", tensor))
        return network.to(self.encoder.device)

    def on_device(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.encoder.device)

    def keep_gaussians(self, features: Tensor, targets: Tensor) -> None:
        """Each class's mean, and an R whose R'R is its covariance. R has no more rows than there were images."""
        for c in targets.unique().tolist():
            own = features[targets == c].cpu()
            deviations = (own - own.mean(0)) / max(len(own) - 1, 1) ** 0.5
            self.keep(**{f"mean.{c}": own.mean(0), f"factor.{c}": torch.linalg.qr(deviations, mode="r").R})

    def draws(self, c: int, count: int) -> Tensor:
        """From a class's kept Gaussian."""
        factor = self.state_[f"factor.{c}"]
        return (self.state_[f"mean.{c}"] + torch.randn(count, len(factor)) @ factor).to(self.encoder.device)

    def kept_images(self) -> tuple[list[Source], np.ndarray]:
        """The images that are kept, and the group that each was filed under."""
        if "memory" not in self.state_:
            return [], np.empty(0, int)
        files = self.state_["memory"].split(self.state_["memory_sizes"].tolist())
        return [file.numpy().tobytes() for file in files], self.state_["memory_groups"].numpy()

    def keep_memory(self, images: Sequence[Source], groups: np.ndarray) -> None:
        """An equal share of the `memory` setting for each group, from the front of its images."""
        share = max(1, self.settings.memory // len(np.unique(groups)))
        chosen = np.concatenate([np.flatnonzero(groups == group)[:share] for group in np.unique(groups)])
        files = [_encoded(images[i]) for i in chosen]
        content, sizes = torch.frombuffer(bytearray().join(files), dtype=torch.uint8), list(map(len, files))
        self.keep(memory=content, memory_sizes=torch.tensor(sizes), memory_groups=torch.tensor(groups[chosen]))

    def with_memory(self, task: Task, classes: np.ndarray) -> tuple[list[Source], np.ndarray]:
        """The kept images, then the task's, with each one's class among all known."""
        images, targets = self.kept_images()
        return images + task.images, np.concatenate([targets, classes[task.targets]])

    def costs(self) -> dict[str, Any]:
        trained = sum(tensor.numel() for name, tensor in self.state_.items() if name.startswith(self.trained))
        return super().costs() | {"trainable_parameters": trained, "keeps_images": "memory" in self.state_}

    def parts(self) -> store.Parts:
        return {"state": {"state.safetensors": save(self.state_)}}

    def _restore(self, parts: store.Parts) -> None:
        self.state_ = load(parts["state"]["state.safetensors"])


def _encoded(image: Source) -> bytes:
    if isinstance(image, Path | bytes | memoryview):
        return image.read_bytes() if isinstance(image, Path) else bytes(image)
    open_image(image).save(file := io.BytesIO(), "png")
    return file.getvalue()

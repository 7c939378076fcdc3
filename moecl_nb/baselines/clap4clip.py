"""CLAP4CLIP (Jha et al., 2024): a Gaussian adapter per task over visually guided text features, with exemplars."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.data.tasks import Label, Task
from moecl_nb.learning import training
from moecl_nb.learning.learner import TRAINING

TEMPLATES = ["a photo of a {}.", "a bad photo of a {}.", "a good photo of a {}.", "a blurry photo of the {}."]
SAMPLES, PRIOR_WEIGHT, LANGUAGE_WEIGHT = 20, 1e-3, 15


class Network(nn.Module):
    def __init__(self, texts: Tensor, owners: Tensor, tasks: int) -> None:
        """`texts` is (classes, templates, width); `owners` gives each class's task."""
        super().__init__()
        width, self.texts, self.owners = texts.shape[-1], texts, owners
        self.decoder = nn.TransformerDecoderLayer(width, 1, activation="gelu", batch_first=True)
        self.heads = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(tasks))
        own = texts[owners == tasks - 1].cpu()
        self.heads[-1].weight.data = torch.cat([spread.T @ spread / width for spread in (own.mean(1), own.var(1))])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's guided feature, and the mean and deviation of what its task's adapter adds."""
        classes = F.normalize(self.texts.mean(1))
        guided = classes + self.decoder(classes, images, tgt_mask=self.owners[:, None] != self.owners)
        outputs = guided.new_zeros(len(guided), 2 * guided.shape[1])
        for task, head in enumerate(self.heads):
            outputs[self.owners == task] = head(guided[self.owners == task])
        mean, spread = outputs.chunk(2, dim=1)
        return guided, mean, 0.999 * F.softplus(spread) + 0.001


class Clap4Clip(Baseline):
    methods = ("clap4clip",)

    @property
    def reads(self) -> set[str]:
        return TRAINING | {"memory"}

    def _network(self, tasks: list[list[int]]) -> Network:
        variants = [[Label.named(label.name, template) for label in self.labels_] for template in TEMPLATES]
        texts = torch.stack([F.normalize(self.frozen_texts(labels)) for labels in variants], dim=1)
        owners = np.full(len(texts), len(tasks) - 1)
        for task, classes in enumerate(tasks):
            owners[classes] = task
        return self.restored(Network(texts, self.on_device(owners), len(tasks)))

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        network, settings = self._network([*(t.classes for t in self.tasks_), classes.tolist()]), self.settings
        images, truth = self.with_memory(task, classes)
        self._fit(network, [network.decoder, network.heads[-1]], images, truth, settings.epochs, settings.lr, rng)
        self.keep_memory(images, truth)
        if self.tasks_:  # consolidation, on the class-balanced memory
            self._fit(network, [network.heads], *self.kept_images(), 2, settings.lr / 10, rng)
        self.keep_network(network)

    def _fit(
        self,
        network: Network,
        trained: list,
        images: list,
        truth: np.ndarray,
        epochs: int,
        lr: float,
        rng: np.random.Generator,
    ) -> None:
        features, targets = F.normalize(self.inputs(images).frozen), self.on_device(truth)
        templates, identity = network.texts.mean(1), self.on_device(np.arange(len(network.texts)))

        def loss(index: np.ndarray) -> Tensor:
            guided, mean, deviation = network(features[index])
            samples = mean + deviation * torch.randn(SAMPLES, *mean.shape, device=mean.device)
            logits = self.encoder.scale * (guided + samples) @ features[index].T
            divergence = ((mean.square() + deviation.square() - 1) / 2 - deviation.log()).mean(0).sum()
            language = F.cross_entropy(self.encoder.logits(templates, samples.mean(0)), identity)
            fit = F.cross_entropy(logits, targets[index].expand(SAMPLES, -1))
            return fit + PRIOR_WEIGHT * divergence + LANGUAGE_WEIGHT * language

        network.requires_grad_(False)
        parameters = list(nn.ModuleList(trained).requires_grad_().parameters())
        batches = training.mixed(len(images), self.settings.model_copy(update={"epochs": epochs}), rng).batches
        rates = training.cosine(len(batches), int(0.3 * len(batches)))
        training.descend(torch.optim.SGD(parameters, lr, fused=True), rates, map(loss, batches))

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        """The exemplars guide the decoder. The released code lets the test batch do so, which ties answers together."""
        network = self._network([task.classes for task in self.tasks_]).eval()
        guided, mean, _ = network(F.normalize(self.inputs(self.kept_images()[0]).frozen))
        return (self.encoder.scale * F.normalize(inputs.frozen) @ (guided + mean).T).cpu().numpy()

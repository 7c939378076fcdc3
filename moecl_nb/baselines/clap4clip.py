"""CLAP4CLIP (Jha et al., 2024): a Gaussian adapter per task over visually guided text features, with exemplars."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.replay import fast_products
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
        self.heads[-1].weight.data = torch.cat([x.T @ x / width for x in (texts.mean(1), texts.var(1))]).cpu()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's guided feature, and the mean and deviation of what its task's adapter adds."""
        classes = F.normalize(self.texts.mean(1))
        guided = classes + self.decoder(classes, images, tgt_mask=self.owners[:, None] != self.owners)
        outputs = guided.new_zeros(len(guided), 2 * guided.shape[1])
        for task, head in enumerate(self.heads):
            outputs[self.owners == task] = head(guided[self.owners == task]).float()
        mean, spread = outputs.chunk(2, dim=1)
        return guided, mean, 0.999 * F.softplus(spread) + 0.001


def regulariser(network: Network, mean: Tensor, deviation: Tensor, drawn: Tensor) -> Tensor:
    """(classes,) shares of the two terms that each task has: a prior, and naming its own classes from the draws."""
    owners = network.owners
    divergence = ((mean.square() + deviation.square() - 1) / 2 - deviation.log()).sum(1)
    likeness = (network.texts.mean(1) @ drawn.T).masked_fill(owners[:, None] != owners, -torch.inf)
    return (PRIOR_WEIGHT * divergence - LANGUAGE_WEIGHT * likeness.log_softmax(1).diag()) / owners.bincount()[owners]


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
        network = self._network([*(t.classes for t in self.tasks_), classes.tolist()])
        images, truth = self.with_memory(task, classes)
        self._fit(network, images, truth, rng, consolidating=False)
        self.keep_memory(images, truth)
        if self.tasks_:
            self._fit(network, *self.kept_images(), rng, consolidating=True)
        self.keep_network(network)

    def _fit(
        self, network: Network, images: list, truth: np.ndarray, rng: np.random.Generator, consolidating: bool
    ) -> None:
        """The decoder and the newest head or, on the class-balanced memory, every head for two gentle epochs."""
        features, targets = F.normalize(self.inputs(images).frozen), self.on_device(truth)
        settings, trained, warmup = self.settings, nn.ModuleList([network.decoder, network.heads[-1]]), 0.3
        if consolidating:
            settings = settings.model_copy(update={"iterations": None, "epochs": 2, "lr": settings.lr / 10})
            trained, warmup = network.heads, 0
        regularised = (network.owners == len(self.tasks_)) | consolidating

        def loss(index: np.ndarray) -> Tensor:
            with fast_products(self.encoder):
                guided, mean, deviation = network(features[index])
            noise = torch.randn(SAMPLES, *mean.shape, device=mean.device)
            logits = (guided + mean) @ features[index].T + (deviation * noise) @ features[index].T
            fit = F.cross_entropy(self.encoder.scale * logits, targets[index].expand(SAMPLES, -1))
            return fit + regulariser(network, mean, deviation, mean + deviation * noise.mean(0))[regularised].sum()

        network.train(not consolidating).requires_grad_(False)
        batches = training.mixed(len(images), settings, rng).batches
        optimiser = torch.optim.SGD(trained.requires_grad_().parameters(), settings.lr, fused=True)
        training.descend(optimiser, training.cosine(len(batches), int(warmup * len(batches))), map(loss, batches))

    @torch.no_grad()
    def _scores(self, inputs: Inputs) -> np.ndarray:
        """The exemplars guide the decoder. The released code lets the test batch do so, which ties answers together."""
        network = self._network([task.classes for task in self.tasks_]).eval()
        guided, mean, _ = network(F.normalize(self.inputs(self.kept_images()[0]).frozen))
        return (self.encoder.scale * F.normalize(inputs.frozen) @ (guided + mean).T).cpu().numpy()

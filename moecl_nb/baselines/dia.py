"""DIA (arXiv 2409.14983), by Algorithm 1 of its supplement: a task trains its adapters, then all classes align."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.journal import next_page
from moecl_nb.backbone.tower import Cut
from moecl_nb.baselines import dia_drift
from moecl_nb.baselines.base import Baseline
from moecl_nb.baselines.dia_network import EVERY_TOKEN, Network, projections
from moecl_nb.data.images import Source
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError
from moecl_nb.learning import training
from moecl_nb.learning.learner import ADAPTING
from moecl_nb.settings import Settings

SCALE = 20  # s in Eq. 11
PROTOTYPES, DRAWS = 32, 256  # in each step of alignment: reconstructed, or Gaussian
ALIGNMENT_EPOCHS = 5
Replay = tuple[int, Callable[[], tuple[Tensor, Tensor]]]  # batches in an epoch; draws features and their classes


def cosines(features: Tensor, rows: Tensor) -> Tensor:
    return F.normalize(features) @ F.normalize(rows).T


def margin_loss(cosine: Tensor, targets: Tensor, margin: float = 0) -> Tensor:
    """Eq. 11."""
    return F.cross_entropy(SCALE * (cosine - margin * F.one_hot(targets, cosine.shape[1])), targets)


class Dia(Baseline):
    methods = ("dia",)
    trained = ("network.", "row.")

    @property
    def reads(self) -> set[str]:
        return ADAPTING | {"rank", "placement", "adapter_lr", "alignment", "distillation", "margin", "patches"}

    @property
    def needs_names(self) -> bool:
        return False

    def _new_encoder(self, settings: Settings) -> Backbone:
        backbone = Backbone(settings, whole_blocks=True)
        if backbone.image.tokens == 1:
            raise InputError("dia needs patch tokens, which a ResNet lacks. Choose a ViT backbone.")
        return backbone

    def inputs(self, images: Sequence[Source], rng: np.random.Generator | None = None) -> Inputs:
        inputs = super().inputs(images, rng)
        inputs.share = partial(projections, self.encoder.image.blocks[0])
        return inputs

    def network(self, tasks: int) -> Network:
        return self.restored(Network(self.encoder.image, self.settings, tasks)).eval().requires_grad_(False)

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        network, inputs = self.network(len(self.tasks_) + 1), self.inputs(task.images, rng)
        self._train(network, inputs, self.on_device(task.targets), classes, rng)
        self.keep_network(network)

        inputs = self.inputs(task.images) if self.settings.augment else inputs
        (features,), targets = inputs.apply(network.features), self.on_device(classes[task.targets])
        if reconstructs := self.settings.alignment == "pfr":
            self.keep(**{f"mean.{c}": features[targets == c].mean(0) for c in targets.unique().tolist()})
        else:
            self._follow_drift(network, inputs, features)
            self.keep_gaussians(features, targets)
        if self.tasks_:
            self._align(self._reconstructions(network, inputs, targets, rng) if reconstructs else self._gaussians())

    def _train(
        self, network: Network, inputs: Inputs, targets: Tensor, classes: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Eq. 12, over the task's own classes. A new class's row starts at its mean."""
        settings, tower = self.settings, self.encoder.image
        (features,) = inputs.apply(network.features)
        sums = 1e-3 * torch.randn(len(classes), tower.width)  # for a class that has no images
        fresh = F.normalize(sums.index_add(0, targets.cpu(), features.cpu()))
        rows = torch.stack([self.state_.get(f"row.{c}", row) for c, row in zip(classes, fresh, strict=True)])
        rows = rows.to(targets.device)

        distilled = bool(self.tasks_ and settings.distillation)

        def drawn_tokens() -> Tensor:
            patches = 1 + torch.randperm(tower.tokens - 1)[: settings.patches if distilled else 0]
            return F.pad(patches, (1, 0)).to(targets.device)

        def loss(batch: Cut, index: Tensor, wanted: Tensor) -> Tensor:
            tokens = network.train()(batch, wanted)
            value = margin_loss(cosines(tokens[:, 0], rows), targets[index], settings.margin)
            if not distilled:
                return value
            with torch.no_grad():
                before = network.eval()(batch, wanted, previous=True)
            return value + settings.distillation * dia_drift.patch_loss(tokens, before)

        adapters = [tensor.requires_grad_() for tensor in network.newest()]
        if adapters and settings.adapter_lr:  # their gradients vary a thousandfold, so a fast SGD would diverge
            optimiser = training.adamw(adapters, settings.adapter_lr)
        else:
            optimiser = self._sgd([rows, *adapters])
        training.fit(optimiser, training.mixed(len(inputs), settings, rng), inputs, loss, drawn_tokens)
        network.eval().requires_grad_(False)
        self._keep_each("row", classes, rows)

    def _reconstructions(self, network: Network, inputs: Inputs, targets: Tensor, rng: np.random.Generator) -> Replay:
        """Each batch passes through the network once, and gives a pseudo-feature for every prototype."""
        (known, prototypes), order, page = self._each("mean"), rng.permutation(len(inputs)), next_page()
        pool, plan = page.read(targets.device) or [], np.array_split(order, -(-len(order) // self.settings.batch_size))
        for batch, index in inputs.indexed(plan[len(pool) :]):
            tokens = network(batch, EVERY_TOKEN)
            pool.append((tokens[:, 0].clone(), targets[index], dia_drift.reconstruct(prototypes, tokens)))
            page.note(pool)

        def draw() -> tuple[Tensor, Tensor]:
            features, truth, reconstructed = pool[rng.integers(len(pool))]
            drawn = self.on_device(rng.choice(len(known), PROTOTYPES, replace=len(known) < PROTOTYPES))
            return torch.cat([features, reconstructed[drawn]]), torch.cat([truth, known[drawn]])

        return len(pool), draw

    def _follow_drift(self, network: Network, inputs: Inputs, features: Tensor) -> None:
        if self.tasks_:
            (known, prototypes), (before,) = self._each("mean"), inputs.apply(partial(network.features, previous=True))
            move = dia_drift.semantic_drift if self.settings.alignment == "sdc" else dia_drift.learned_drift
            self._keep_each("mean", known.tolist(), move(prototypes, before, features))

    def _gaussians(self) -> Replay:
        known = self._each("mean")[0]
        features = torch.cat([self.draws(c, DRAWS) for c in known.tolist()])

        def draw() -> tuple[Tensor, Tensor]:
            index = torch.randint(len(features), (DRAWS,), device=known.device)
            return features[index], known[index // DRAWS]

        return len(known), draw

    def _align(self, replay: Replay) -> None:
        """Train every row of the classifier, and nothing else."""
        (known, rows), (epoch, draw) = self._each("row"), replay
        rates = training.cosine(ALIGNMENT_EPOCHS * epoch, 0)
        batches = (draw() for _ in rates)
        losses = (margin_loss(cosines(x, rows), torch.searchsorted(known, y)) for x, y in batches)
        training.descend(self._sgd([rows]), rates, losses)
        self._keep_each("row", known.tolist(), rows)

    def _sgd(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        parameters = [tensor.requires_grad_() for tensor in parameters]
        return torch.optim.SGD(parameters, self.settings.lr, momentum=0.9, weight_decay=5e-4, fused=True)

    def _each(self, name: str) -> tuple[Tensor, Tensor]:
        """The classes that have such a vector, in order, and their vectors."""
        known = [c for c in range(len(self.labels_)) if f"{name}.{c}" in self.state_]
        vectors = torch.stack([self.state_[f"{name}.{c}"] for c in known])
        return self.on_device(np.array(known)), vectors.to(self.encoder.device)

    def _keep_each(self, name: str, classes: Iterable[int], vectors: Tensor) -> None:
        self.keep(**{f"{name}.{c}": vector.clone() for c, vector in zip(classes, vectors, strict=True)})

    def _scores(self, inputs: Inputs) -> np.ndarray:
        """It reads no names, so a class that is only a candidate is never chosen."""
        (features,), (known, rows) = inputs.apply(self.network(len(self.tasks_)).features), self._each("row")
        scores = features.new_full((len(features), len(self.labels_)), -torch.inf)
        return scores.index_copy(1, known, SCALE * cosines(features, rows)).cpu().numpy()

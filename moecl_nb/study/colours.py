"""The colour shortcut (Appendix E): each digit has one background in training, and any in testing."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.pixels import STYLES, Transform
from moecl_nb.backbone.tower import Cut
from moecl_nb.backbone.weights import download
from moecl_nb.baselines.distillation import Tops
from moecl_nb.data import catalogue, digits
from moecl_nb.data.images import Source, open_image
from moecl_nb.data.tasks import Task
from moecl_nb.learning import training
from moecl_nb.settings import Settings

TRAINING_COLOURS = {"0": "red", "1": "blue", "2": "green"}
SCALES = {
    "demo": {"shots": 12, "iterations": 12},
    "laptop": {"shots": 100, "iterations": 30},
    "overnight": {"shots": None, "iterations": 300},
    "paper": {"shots": None, "iterations": 300},
}
RESNET = "resnet50.a1_in1k"
RESNET_FILE = f"timm/{RESNET}", "model.safetensors"
BODY_RATE = 1e-4  # for pretrained layers; a new head learns `HEAD_RATE`
HEAD_RATE = 1e-2


def background(image: Source) -> str:
    return list(digits.COLOURS)[int(np.asarray(open_image(image)).mean(axis=(0, 1)).argmax())]


def load(bundled: bool, data: str | Path | None, shots: int | None) -> tuple[Task, Task]:
    """Training and test images: the bundled digits, tinted, or Colorized MNIST."""
    if bundled:
        train = [
            row for digit, colour in TRAINING_COLOURS.items() for row in digits.load(colour).train if row[1] == digit
        ]
        test = [
            row for rows in zip(*(digits.load(colour).test for colour in digits.COLOURS), strict=True) for row in rows
        ]
    else:
        dataset = catalogue.load("colorized-mnist", data)
        train = [
            row
            for row in dataset.train
            if row[1] in TRAINING_COLOURS and background(row[0]) == TRAINING_COLOURS[row[1]]
        ]
        test = [
            dataset.test[i] for i in np.random.default_rng(0).permutation(len(dataset.test))
        ]  # files sort by colour

    def task(rows: list[tuple[Source, str]]) -> Task:
        images, labels = zip(
            *catalogue.first_of_each([row for row in rows if row[1] in TRAINING_COLOURS], shots), strict=True
        )
        return Task.of(map(open_image, images), labels, template=catalogue.CATALOGUE["colorized-mnist"]["template"])

    return task(train), task(test)


def predictions(train: Task, test: Task, settings: Settings, steps: int | None, runs: int) -> pd.DataFrame:
    """Fine-tune each model `runs` times, with the same steps and rates. A row for each model, run and image."""
    settings = settings.model_copy(
        update={"depth": 1, "text_depth": 1, "iterations": steps, "batch_size": 32, "warmup": 3}
    )
    backbone, images = Backbone(settings), train.images + test.images
    (tokens,) = Inputs(backbone, images).apply(lambda cut: cut.tokens)
    prompts = backbone.prompts([label.prompt for label in train.classes])
    maps, last_block = _resnet_trunk(images, backbone.device)
    targets = torch.tensor(train.targets, device=backbone.device)

    def fitted(
        features: Tensor, body: nn.Module, head: nn.Module, forward: Callable[[Tensor], Tensor], seed: int
    ) -> Tensor:
        plan = training.mixed(len(targets), settings, np.random.default_rng(seed))
        losses = (F.cross_entropy(forward(features[index]), targets[index]) for index in plan.batches)
        optimiser = training.adamw(body.parameters(), BODY_RATE)
        for tensor in head.parameters():  # a zero head leaves the pretrained layers alone at first
            nn.init.zeros_(tensor)
        optimiser.add_param_group({"params": list(head.parameters()), "lr": HEAD_RATE})
        training.descend(optimiser, plan.rates, losses)
        with torch.no_grad():
            return torch.cat([forward(batch) for batch in features.split(64)])

    def models(seed: int) -> dict[str, Tensor]:
        with_text, without_text, block = Tops(backbone), Tops(backbone), copy.deepcopy(last_block).requires_grad_()
        clip_head, resnet_head = (nn.Linear(width, 3).to(backbone.device) for width in (backbone.model.embed_dim, 2048))
        return {
            "CLIP, zero-shot": backbone.logits(backbone.image.top(Cut(tokens)), backbone.text.top(prompts)),
            "CLIP with text": fitted(
                tokens,
                with_text,
                nn.Identity(),
                lambda x: backbone.logits(with_text.embed(Cut(x)), with_text.text.top(prompts)),
                seed,
            ),
            "CLIP with a linear head": fitted(
                tokens, without_text, clip_head, lambda x: clip_head(without_text.embed(Cut(x))), seed
            ),
            "ResNet-50": fitted(maps, block, resnet_head, lambda x: resnet_head(block(x).mean((2, 3))), seed),
        }

    truth = np.concatenate([train.targets, test.targets])
    usual = [background(image) == TRAINING_COLOURS[str(digit)] for image, digit in zip(images, truth, strict=True)]
    split = ["train"] * len(train.images) + ["test"] * len(test.images)
    tables = [
        pd.DataFrame(
            {
                "model": name,
                "run": run,
                "split": split,
                "usual_colour": usual,
                "truth": truth,
                "predicted": logits.argmax(1).cpu(),
            }
        )
        for run in range(runs)
        for name, logits in models(settings.seed + run).items()
    ]
    return pd.concat(tables, ignore_index=True).assign(right=lambda table: 100.0 * (table.truth == table.predicted))


@torch.no_grad()
def _resnet_trunk(images: list[Source], device: torch.device) -> tuple[Tensor, nn.Module]:
    """What enters the last bottleneck of an ImageNet ResNet-50, and that bottleneck."""
    import timm

    model: Any = timm.create_model(RESNET).eval().to(device)
    model.load_state_dict(load_file(download(*RESNET_FILE)))
    last, model.layer4 = model.layer4[-1], model.layer4[:-1]
    transform = Transform(224, device, STYLES["isl"])  # ImageNet's usual test transform
    batches = (transform([transform.decode(image) for image in images[i : i + 16]]) for i in range(0, len(images), 16))
    return torch.cat(
        [model.forward_features(batch.contiguous(memory_format=torch.channels_last)) for batch in batches]
    ), last

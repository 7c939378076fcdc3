"""Tensors, arrays, columns and datasets give the pictures and labels that their files do."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_classes
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import CIFAR10, ImageFolder

from moecl_nb import ExpertMixture
from moecl_nb.data.held import as_sources, own_labels
from moecl_nb.data.images import content_digest, open_image
from moecl_nb.errors import InputError, MissingError
from moecl_nb.runs.guest import Pictures

NAMES, NUMBERS = ["blue"] * 6 + ["red"] * 6, [0] * 6 + [1] * 6
TO_TENSOR = transforms.ToTensor()


class Held:
    """The same twelve images in many forms."""

    def __init__(self, root):
        self.root = write_classes(root, ["blue", "red"], 6)
        self.paths = sorted(map(str, root.glob("*/*")))
        self.array = np.stack([Image.open(path) for path in self.paths])
        self.tensor = torch.from_numpy(self.array).permute(0, 3, 1, 2)

    def folder(self, *steps, **options):
        return ImageFolder(self.root, transforms.Compose(steps), **options)

    def cifar(self, kind=CIFAR10, **options):
        dataset, options = object.__new__(kind), {"transform": None, "target_transform": None} | options
        vars(dataset).update(data=self.array, targets=NUMBERS, classes=["blue", "red"], **options)
        return dataset

    def hub(self, embedded=True, labels=NUMBERS):
        images = [Image.fromarray(pixels) for pixels in self.array] if embedded else self.paths
        features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["blue", "red"]))
        return datasets.Dataset.from_dict({"img": images, "label": labels}, features)


class Swapped(CIFAR10):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, 1 - label


class Mirrored(Subset):
    def __getitem__(self, index):
        return np.fliplr(self.dataset[self.indices[index]][0]), "mirrored"

    __getitems__ = None


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return Held(tmp_path_factory.mktemp("held"))


def pixels(images):
    return np.stack([open_image(source) for source in as_sources(images)])


def as_tensors(rows):
    return {"pixel_values": [TO_TENSOR(image) for image in rows["img"]], "label": rows["label"]}


IMAGES = {
    "a batch": lambda held: held.array,
    "a batch, channels first": lambda held: held.tensor.numpy(),
    "a tensor": lambda held: held.tensor,
    "a tensor, channels last": lambda held: torch.from_numpy(held.array),
    "floats with a gradient": lambda held: (held.tensor / 255).requires_grad_(),
    "a list of tensors": lambda held: list(held.tensor / 255),
    "a dataset without labels": lambda held: TensorDataset(held.tensor),
    "a column": lambda held: pd.Series(held.paths, index=range(12, 0, -1)),
    "a frame of one column": lambda held: pd.DataFrame({"where": held.paths}),
    "a column vector": lambda held: np.array(held.paths)[:, None],
    "a hub column": lambda held: held.hub()["img"],
    "a hub column in pandas": lambda held: held.hub().to_pandas().img,
}
DATASETS = {
    "ImageFolder": (lambda held: held.folder(), NAMES),
    "ToTensor": (lambda held: held.cifar(transform=TO_TENSOR), NAMES),
    "Subset": (lambda held: Subset(Subset(held.folder(TO_TENSOR), range(11, -1, -1)), torch.arange(12).flip(0)), NAMES),
    "Concat": (
        lambda held: ConcatDataset([Subset(held.cifar(), range(5)), Subset(held.folder(), range(5, 12))]),
        NAMES,
    ),
    "TensorDataset": (lambda held: TensorDataset(held.tensor, torch.tensor(NUMBERS)), NUMBERS),
    "target_transform": (lambda held: held.folder(target_transform=lambda label: 1 - label), NUMBERS[::-1]),
    "a subclass that renumbers": (lambda held: held.cifar(Swapped), NUMBERS[::-1]),
    "pairs": (lambda held: list(held.folder()), NUMBERS),
    "a frame": (lambda held: pd.DataFrame({"File": held.paths, "Class": NAMES}), NAMES),
    "hub": (lambda held: held.hub(), NAMES),
    "hub, of files": (lambda held: held.hub(embedded=False).with_format("torch"), NAMES),
    "hub, reordered": (lambda held: held.hub().select([*range(6, 12), *range(6)] * 2).select(range(6, 18)), NAMES),
    "hub, transformed": (lambda held: held.hub().with_transform(as_tensors), NAMES),
    "hub, of paths": (lambda held: datasets.Dataset.from_dict({"path": held.paths, "label": NAMES}), NAMES),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_images(held, kind):
    np.testing.assert_array_equal(pixels(IMAGES[kind](held)), held.array)


@pytest.mark.parametrize("kind", DATASETS)
def test_datasets(held, kind):
    make, labels = DATASETS[kind]
    np.testing.assert_array_equal(pixels(make(held)), held.array)
    assert own_labels(make(held)) == labels


def test_grey_batches_and_transforms_that_change_the_picture(held):
    for grey in (held.array[..., 0], held.tensor[:, :1], held.tensor[:3, :1]):
        np.testing.assert_array_equal(pixels(grey)[..., 2], held.array[: len(grey), ..., 0])
    np.testing.assert_array_equal(pixels(held.folder(transforms.CenterCrop(16))), held.array[:, 2:18, 4:20])
    mirrored = Mirrored(held.folder(), [3])
    np.testing.assert_array_equal(pixels(mirrored), held.array[3:4, :, ::-1])
    assert own_labels(mirrored) == ["mirrored"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda held: held.array[0], r"one image. Give \[image\]"),
        (lambda held: held.tensor[0], r"one image. Give \[image\]"),
        (lambda held: held.array[0, ..., 0], r"one image. Give \[image\]"),
        (lambda held: held.paths[0], r"\[image\]"),
        (lambda held: (held.tensor / 255 - 0.45) / 0.27, "already normalised"),
        (lambda held: held.folder(TO_TENSOR, transforms.Normalize(0.01, 1)), "already normalised"),
        (lambda held: held.folder(TO_TENSOR, lambda image: image * 2 - 1), "already normalised"),
        (lambda held: held.folder(transforms.RandomCrop(8)), "random.*augment=True"),
        (lambda held: DataLoader(held.folder()), "loader.dataset"),
        (lambda held: datasets.DatasetDict(train=held.hub()), "one of 'train'"),
        (lambda held: held.hub().to_iterable_dataset(), "streaming"),
        (lambda held: pd.DataFrame({"a": held.paths, "b": held.paths}), r"which of \['a', 'b'\]"),
        (lambda held: pd.Series([held.paths[0], None]), "must be a path"),
        (lambda held: [held.array[:2].tolist(), held.array[0]], "must be a path"),
        (lambda held: [tuple(held.array[:2])], "must be a path"),
        (lambda held: ["absent.png"], "absent.png"),
    ],
)
def test_what_is_unclear_is_refused_with_the_reason(held, make, cause):
    with pytest.raises((InputError, MissingError), match=cause):
        pixels(make(held))


def test_an_image_that_changes_later_is_never_stored_under_its_first_digest(held):
    dataset = held.cifar()
    last = as_sources(dataset)[-1]
    content_digest(last)
    dataset.transform = transforms.functional.hflip
    with pytest.raises(InputError, match="item 11"):
        open_image(last)


def test_labels_that_are_absent_or_are_splits(held, colours):
    for images, cause in [
        (held.paths, "labels too"),
        (held.tensor, "labels too"),
        (held.hub(labels=[-1] * 12), "no label"),
        (ImageFolder(colours), "are splits"),
    ]:
        with pytest.raises(InputError, match=cause):
            own_labels(images)


def test_nothing_is_decoded_until_it_is_needed(held, monkeypatch):
    read, hub, folder = [], held.hub(), held.folder(TO_TENSOR)
    large = held.cifar(transform=lambda image: read.append(1) or image)
    large.data, large.targets = held.array.repeat(100, axis=0), NUMBERS * 100
    assert len(as_sources(large)) == len(own_labels(large)) == 1200 and len(read) < 30
    monkeypatch.delattr(Image, "open")
    assert own_labels(hub) == own_labels(folder) == NAMES
    assert len(as_sources(hub)) == len(as_sources(folder)) == len(as_sources(Pictures(held.paths))) == 12


def test_a_model_learns_a_dataset_as_it_does_the_files(held, quick):
    expected = ExpertMixture(**quick).fit(held.paths, NAMES).predict_proba(held.paths)
    for dataset in (held.hub(), held.cifar(transform=TO_TENSOR)):
        np.testing.assert_allclose(ExpertMixture(**quick).fit(dataset).predict_proba(dataset), expected, atol=1e-4)

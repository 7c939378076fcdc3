"""Loaders and protocols. Sources that cannot be reached are tried on small files in their real layouts."""

import io
import tarfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from conftest import DATA, needs_data
from PIL import Image

from moecl_nb.data import catalogue, sources
from moecl_nb.data.benchmarks import XTAIL
from moecl_nb.data.catalogue import CATALOGUE, protocol
from moecl_nb.data.images import open_image
from moecl_nb.errors import InputError, MissingError
from moecl_nb.files import cache_folder
from moecl_nb.study.run import prepare


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "dataset_info", refuse)
    monkeypatch.setattr(torchvision.datasets.utils, "download_url", refuse)
    catalogue._download.cache_clear()


def picture(number):
    """A PNG that spells a number in its colour."""
    Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def number(image):
    red, green, _ = open_image(image).getpixel((0, 0))
    return red + 256 * green


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def parquet(path, names, labels, columns=("image", "label")):
    features = datasets.Features({columns[0]: datasets.Image(), columns[1]: datasets.ClassLabel(names=names)})
    rows = {columns[0]: [{"bytes": picture(label), "path": None} for label in labels], columns[1]: list(labels)}
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(rows, features).to_parquet(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for one dataset on the hub, and the files that were fetched from it."""
    folder, fetched = tmp_path / "hub", []

    def info(*_, **__):
        files = [SimpleNamespace(rfilename=str(f.relative_to(folder)), size=10**9) for f in folder.rglob("*.parquet")]
        return SimpleNamespace(sha="0" * 40, siblings=files)

    monkeypatch.setattr(huggingface_hub, "dataset_info", info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: fetched.append(name) or folder / name)
    return folder, fetched


def test_the_hub_gives_its_size_first_and_only_the_shards_needed(hub, capsys):
    folder, fetched = hub
    names = sorted(protocol("cifar100")["order"])
    for shard in ("train-00000-of-00003", "train-00001-of-00003", "train-00002-of-00003", "test-00000-of-00001"):
        parquet(folder / f"cifar100/{shard}.parquet", names, range(100), ("img", "fine_label"))
    stream, _ = prepare("cifar100", shots=2, test_shots=1)
    assert "up to 4.0 GB" in capsys.readouterr().err
    assert len(fetched) == 3 and not stream.complete and "revision 0000000000" in stream.origin
    assert [label.prompt for label in stream.tasks[0].classes[2:4]] == [
        "a bad photo of a oak tree.",
        "a bad photo of a pickup truck.",
    ]
    published, _ = prepare("cifar100", profile="paper", shots=2, test_shots=1)
    assert published.classes[2].prompt == "a bad photo of a oak_tree."
    assert [number(image) for image in stream.tasks[0].images[:3]] == [0, 15, 44]
    with pytest.raises(InputError, match="400 images, not the published 100 and 60000"):
        prepare("cifar100", profile="paper")


def test_the_hubs_wrong_tiny_imagenet_names_are_mended(hub, monkeypatch):
    facts = protocol("tiny-imagenet")
    wrong = {real: alias for alias, real in facts["aliases"].items()}
    for split in ("train", "valid"):
        parquet(hub[0] / f"data/{split}-00000-of-00001.parquet", [wrong.get(w, w) for w in facts["order"]], range(200))
    monkeypatch.setitem(CATALOGUE["tiny-imagenet"], "rows", [200, 200])
    stream, _ = prepare("tiny-imagenet", steps=5)
    assert len(wrong) == 18 and [len(task.classes) for task in stream.tasks] == [100, 20, 20, 20, 20, 20]
    assert [number(image) for image in stream.test.images] == stream.test.targets.tolist() == list(range(200))
    assert stream.classes[facts["order"].index("n07747607")].name == "orange"


@pytest.mark.parametrize(
    ("name", "steps", "first", "later"),
    [("entity13", 5, 130, 26), ("entity13", 10, 130, 13), ("entity13", 13, 130, 10)]
    + [("entity30", 4, 120, 30), ("entity30", 8, 120, 15), ("entity30", 15, 120, 8)],
)
def test_breeds_schedules(tmp_path, name, steps, first, later):
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    names = [info.index_to_description(i, detailed=True) for i in range(1000)]
    for split in ("train", "validation"):
        parquet(tmp_path / f"imagenet/{split}-00000-of-00001.parquet", names, range(1000))
    stream, settings = prepare(name, steps=steps, data=tmp_path, profile="paper")
    assert [len(task.images) for task in stream.tasks] == [first] + [later] * steps
    assert len({number(image) for image in stream.test.images}) == 2 * first
    members = protocol(name)["superclasses"]
    for image, target in zip(stream.test.images, stream.test.targets, strict=True):
        assert info.index_to_label_name(number(image)) in members[stream.classes[target].name]
    assert (settings.percentile, settings.flag, settings.transform) == (95, "confident-wrong", "isl")


def aircraft(root):
    base = root / "fgvc-aircraft-2013b/data"
    put(base / "variants.txt", "707-320\nF/A-18\n")
    for split in ("train", "test"):
        put(base / f"images_variant_{split}.txt", "0 707-320\n1 F/A-18\n")
    for i in (0, 1):
        put(base / f"images/{i}.jpg", picture(i))
    return "aircraft", ["707-320", "F/A-18"], [2, 2]


def dtd(root):
    for split in ("train", "test"):
        put(root / f"dtd/dtd/labels/{split}1.txt", "banded/a.jpg\nwoven/a.jpg\n")
    for i, name in enumerate(["banded", "woven"]):
        put(root / f"dtd/dtd/images/{name}/a.jpg", picture(i))
    return "dtd", ["banded", "woven"], [2, 2]


def eurosat(root):
    for n in range(20):
        put(root / f"eurosat/2750/{['AnnualCrop', 'Forest'][n % 2]}/{n}.jpg", picture(n % 2))
    return "eurosat", ["annual crop land", "forest"], [20]


def caltech(root):
    for i, name in enumerate(["Faces", "Faces_easy", "BACKGROUND_Google"]):
        for n in range(1, 11):
            put(root / f"caltech101/101_ObjectCategories/{name}/image_{n:04}.jpg", picture(i))
    return "caltech101", ["off-center face", "centered face"], [20]


def flowers(root):
    for n in range(4):
        put(root / f"flowers-102/jpg/image_{n + 1:05}.jpg", picture(n % 2))
    scipy.io.savemat(root / "flowers-102/imagelabels.mat", {"labels": [1, 2, 1, 2]})
    scipy.io.savemat(root / "flowers-102/setid.mat", {"trnid": [1, 2], "tstid": [3, 4]})
    return "flowers102", ["pink primrose", "hard-leaved pocket orchid"], [2, 2]


@pytest.mark.parametrize(
    ("layout", "kind"),
    [(aircraft, "FGVCAircraft"), (dtd, "DTD"), (eurosat, "EuroSAT"), (caltech, "Caltech101"), (flowers, "Flowers102")],
)
def test_torchvision_layouts(monkeypatch, layout, kind):
    name, names, rows = layout(cache_folder("downloads") / kind)
    monkeypatch.setattr(torchvision.datasets.Flowers102, "_check_integrity", lambda self: True)
    monkeypatch.setitem(CATALOGUE, name, CATALOGUE[name] | {"classes": 2, "rows": rows})
    dataset = catalogue.load(name, None)
    assert dataset.complete and len(dataset.train + dataset.test) == sum(rows)
    assert all(names[number(image)] == label for image, label in dataset.train + dataset.test)


def test_an_unsplit_hub_dataset_is_split_as_torchs_random_split(hub, monkeypatch):
    parquet(hub[0] / "data/train-00000-of-00001.parquet", [f"scene {i}" for i in range(2)], [0, 1] * 25)
    monkeypatch.setitem(CATALOGUE, "sun397", CATALOGUE["sun397"] | {"classes": 2, "rows": [50]})
    train, test = torch.utils.data.random_split([0, 1] * 25, [40, 10], torch.Generator().manual_seed(42))
    dataset = catalogue.load("sun397", None)
    assert [[number(image) for image, _ in rows] for rows in (dataset.train, dataset.test)] == [list(train), list(test)]


@pytest.mark.parametrize("name", ["imagenet-r", "imagenet-a"])
def test_archives(tmp_path, monkeypatch, name):
    for i, wnid in enumerate(sorted(protocol("imagenet-r")["order"])):
        for n in range(6):
            put(tmp_path / name / wnid / f"art_{n}.jpg", picture(i))
    put(tmp_path / name / "README.txt", "about")

    def download(url, root, filename, md5):
        Path(root).mkdir(parents=True, exist_ok=True)
        with tarfile.open(Path(root, filename), "w") as archive:
            archive.add(tmp_path / name, name)

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    monkeypatch.setitem(CATALOGUE[name], "rows", [1200])
    stream, _ = prepare(name)
    assert [len(task.classes) for task in stream.tasks] == [20] * 10 and "seeded 80/20 split" in stream.origin
    assert {label.name for label in stream.classes} >= {"goldfish", "ostrich"}


def test_xtail_has_1201_classes_and_refuses_a_sample(tmp_path):
    for name in XTAIL:
        names = protocol(name).get("order") or [str(i) for i in range(CATALOGUE[name]["classes"])]
        for split in ("train", "test"):
            parquet(tmp_path / name / f"{split}.parquet", names, range(len(names)))
    stream, settings = prepare("xtail", data=tmp_path, profile="paper")
    assert stream.known == [1201] * 11 and (settings.iterations, settings.percentile, settings.tau_lb) == (
        1000,
        99,
        0.9,
    )
    assert [task.lr_scale for task in stream.tasks] == [5, 1, 5, 1, 0.1, 1, 1, 0.1, 1, 1, 1]
    assert stream.tasks[7].classes[0].prompt == 'a photo of the number: "0 - zero".'
    for split in ("train", "test"):
        parquet(tmp_path / "dtd" / f"{split}.parquet", ["banded"], [0])
    with pytest.raises(MissingError, match="all 47 classes of dtd.*xtail-sample"):
        prepare("xtail", data=tmp_path)


def test_missing_data_and_impossible_splits_name_the_cure(tmp_path, colours):
    with pytest.raises(MissingError, match="cifar100.*uoft-cs/cifar100.*--data"):
        prepare("cifar100", data=tmp_path)
    with pytest.raises(MissingError, match="does not exist"):
        prepare("digits", data=tmp_path / "typo")
    with pytest.raises(InputError, match="6 classes cannot fill 7 steps"):
        prepare(colours, steps=7)
    with pytest.raises(InputError, match="schedules of 3, 6 steps"):
        prepare("digits-parity", steps=4)
    put(tmp_path / "cifar100/train.parquet", "not parquet")
    with pytest.raises(InputError, match="train.parquet as Parquet"):
        prepare("cifar100", data=tmp_path)


def test_order_has_its_own_seed_and_first_tasks_get_the_remainder(colours):
    def order(**options):
        return [[label.name for label in task.classes] for task in prepare(colours, steps=4, **options)[0].tasks]

    assert list(map(len, order())) == [2, 2, 1, 1]
    assert order() == order(seed=5) != order(order_seed=5)


def test_validation_never_sees_test_images(colours):
    stream, _ = prepare(colours, validation=True)
    train = {image for task in stream.tasks for image in task.images}
    assert len(stream.test.images) == 12 and not train & set(stream.test.images)
    assert all(image.parent.parent.name == "train" for image in stream.test.images)


@pytest.mark.parametrize(
    "text", ["n01 a\n", "n01443537 fish\r\nn01629819 newt\r\n", "\ufeffn01443537\tfish\n\nn01629819\tnewt"]
)
def test_a_class_listing_is_used_only_if_it_names_every_class_by_id(tmp_path, text):
    put(tmp_path / "classes.txt", text)
    expected = ["n01443537", "n01629819"] if "newt" in text else ["fish", "newt"]
    assert sources._label_names(["fish", "newt"], tmp_path / "classes.txt") == expected


@needs_data
@pytest.mark.parametrize(
    ("name", "steps", "classes", "train"),
    [("cifar100", 50, 100, [200] * 50), ("tiny-imagenet", 10, 200, [4000] + [400] * 10)]
    + [("tiny-entity", 4, 9, [1440] + [360] * 4), ("tiny-entity", 6, 9, [1440] + [240] * 6)],
)
def test_real_streams(name, steps, classes, train):
    stream, _ = prepare(name, steps=steps, data=DATA)
    assert (len(stream.classes), [len(task.images) for task in stream.tasks]) == (classes, train)
    assert np.all(np.diff(stream.test_tasks) >= 0)

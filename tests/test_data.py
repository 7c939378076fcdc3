"""Data folders and protocols. Downloads are in test_downloads.py."""

import numpy as np
import pytest
import stand_in_hub
from conftest import DATA, needs_data, prepare
from stand_in_hub import number, picture

from moecl_nb.data import catalogue
from moecl_nb.data.benchmarks import XTAIL
from moecl_nb.data.downloads import CATALOGUE
from moecl_nb.data.names import Classes, protocol
from moecl_nb.data.parquet import stated_names
from moecl_nb.errors import InputError, MissingError


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def parquet(path, names, labels):
    put(path, stand_in_hub.parquet([(picture(label), label) for label in labels], names))


def class_folders(folder, names):
    for split in ("train", "test"):
        for i, name in enumerate(names):
            put(folder / split / name / "0.png", picture(i))


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_dataset_has_its_own_names(name):
    classes = Classes.of(name)
    assert len(classes.names) == CATALOGUE[name]["classes"]
    assert all(classes.meanings(ours) == {ours} for ours in classes.names)
    assert sorted(protocol(name).get("order", classes.names)) == sorted(classes.names)


def test_cifar100_as_class_folders_has_the_published_order_and_prompts(tmp_path):
    class_folders(tmp_path / "cifar100", protocol("cifar100")["classes"])
    stream, published = prepare("cifar100", data=tmp_path)[0], prepare("cifar100", data=tmp_path, profile="paper")[0]
    assert [number(image) for image in stream.tasks[0].images[:3]] == [0, 15, 44]
    assert stream.classes[2].prompt == "a bad photo of a oak tree."
    assert published.classes[2].prompt == "a bad photo of a oak_tree."
    for split in ("train", "test"):
        (tmp_path / "cifar100" / split / "crab").rename(tmp_path / "cifar100" / split / "unicorn")
    with pytest.raises(InputError, match="lacks ..crab.*unknown ..unicorn"):
        prepare("cifar100", data=tmp_path)


@pytest.mark.parametrize(
    ("name", "folders", "expected"),
    [
        ("cub200", ["001.Black_footed_Albatross", "046.Gadwall"], ["Black footed Albatross", "Gadwall"]),
        ("caltech101", ["Faces", "car_side"], ["off-center face", "side of a car"]),
        ("caltech101", ["car side", "face"], ["car side", "face"]),  # a sample's own names
        ("imagenet-a", ["n01498041", "n01531178"], ["goldfinch", "stingray"]),
    ],
)
def test_a_folders_names_become_ours_if_all_are_known(tmp_path, name, folders, expected):
    class_folders(tmp_path / name, folders)
    assert sorted(label.name for label in prepare(name, data=tmp_path)[0].classes) == expected


def test_bare_labels_of_some_classes_need_a_listing(tmp_path):
    for split in ("train", "test"):
        parquet(tmp_path / f"dtd/{split}.parquet", None, [0, 1])
    with pytest.raises(InputError, match="Label 1 of .* has no name.*classes.txt"):
        catalogue.load("dtd", tmp_path)
    put(tmp_path / "dtd/classes.txt", "woven\nbanded\n")
    assert [name for _, name in catalogue.load("dtd", tmp_path).train] == ["woven", "banded"]


@pytest.mark.parametrize(
    ("name", "steps", "first", "later"),
    [("entity13", 5, 130, 26), ("entity13", 10, 130, 13), ("entity13", 13, 130, 10)]
    + [("entity30", 4, 120, 30), ("entity30", 8, 120, 15), ("entity30", 15, 120, 8)],
)
def test_breeds_schedules(tmp_path, name, steps, first, later):
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    names = stand_in_hub.label_names(stand_in_hub.IMAGENET)
    for split in ("train", "validation"):
        parquet(tmp_path / f"imagenet/{split}-00000-of-00001.parquet", names, range(1000))
    stream, settings = prepare(name, steps=steps, data=tmp_path, profile="paper")
    assert [len(task.images) for task in stream.tasks] == [first] + [later] * steps
    assert len({number(image) for image in stream.test.images}) == 2 * first
    members = protocol(name)["superclasses"]
    for image, target in zip(stream.test.images, stream.test.targets, strict=True):
        assert info.index_to_label_name(number(image)) in members[stream.classes[target].name]
    assert (settings.percentile, settings.flag, settings.transform) == (95, "confident-wrong", "isl")


def test_xtail_has_1201_classes_and_refuses_a_sample(tmp_path):
    for name in XTAIL:
        names = protocol(name)["classes"]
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
    assert stated_names(["fish", "newt"], tmp_path) == expected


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

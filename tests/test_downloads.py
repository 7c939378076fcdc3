"""Downloads, through the real clients, from a stand-in hub on loopback."""

import io
import os
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest
import scipy.io
import torch
import torchvision
from conftest import DATA, cli, command, needs_data, prepare
from huggingface_hub import constants
from stand_in_hub import CIFAR, IMAGENET, LABELS, TINY, Hub, number, padded_sample, parquet, picture, repository_files

from moecl_nb.cli import forecast
from moecl_nb.data import catalogue, downloads
from moecl_nb.data.downloads import CATALOGUE
from moecl_nb.data.names import protocol
from moecl_nb.errors import InputError, MissingError
from moecl_nb.report import reproduce
from moecl_nb.study.notebook import Study

CUB, PETS = "Donghyun99/CUB-200-2011", "timm/oxford-iiit-pet"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The client read its environment when it was imported, so this process is told apart from its children."""
    hub, home = Hub(), tmp_path / "hf"
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    here = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (here | {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(seconds / 1000))  # between retries
    downloads.fetch.cache_clear()
    yield hub
    hub.close()
    downloads.fetch.cache_clear()


@pytest.fixture
def serve(hub, monkeypatch):
    """Serve a small copy of a dataset, and publish its counts."""

    def serve(name, repository, each=1, **options):
        hub.repositories[repository] = repository_files(repository, each, **options)
        entry = CATALOGUE[name]
        monkeypatch.setitem(entry, "rows", [each * entry["classes"]] * len(entry["rows"]))
        return hub.repositories[repository]

    return serve


def copied(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder.parent


def names_by_label(dataset):
    return {number(image): name for image, name in dataset.train + dataset.test}


@pytest.mark.parametrize(
    ("name", "repository", "expected"),
    [
        ("cifar100", CIFAR, {26: "crab", 52: "oak_tree"}),
        ("tiny-imagenet", TINY, {11: "n01882714", 54: "n02666196", 199: "n07747607"}),
        ("imagenet", IMAGENET, {0: "n01440764", 134: "n02012849", 517: "n03126707"}),  # two cranes
        ("cub200", CUB, {0: "Black footed Albatross", 199: "Common Yellowthroat"}),
        ("food101", "ethz/food101", {16: "cheesecake", 17: "cheese plate"}),
        ("mnist", "ylecun/mnist", {7: "7"}),
        ("oxford-pets", PETS, {1: "american bulldog", 36: "yorkshire terrier"}),
        ("stanford-cars", "tanganke/stanford_cars", {0: "AM General Hummer SUV 2000", 3: "Acura TL Type-S 2008"}),
        ("sun397", "1aurent/SUN397", {0: "abbey", 8: "apartment building outdoor"}),
    ],
)
def test_each_repository_gives_our_names_from_the_hub_and_from_a_folder(serve, tmp_path, name, repository, expected):
    files = serve(name, repository, each=12 if name == "sun397" else 1)
    downloaded, supplied = catalogue.load(name, None), catalogue.load(name, copied(files, tmp_path / "data" / name))
    found = names_by_label(downloaded)
    assert expected.items() <= found.items() and sorted(found.values()) == sorted(protocol(name)["classes"])
    assert downloaded.complete and f"{repository} at revision 5a5a" in downloaded.origin
    assert supplied.complete and (supplied.train, supplied.test) == (downloaded.train, downloaded.test)


@pytest.mark.parametrize(
    "spell",
    [
        lambda names: [f"{i + 1:03}.{name}" for i, name in enumerate(names)],
        lambda names: ["Blak_footed_Albatros", *names[1:]],
        lambda names: None,
    ],
)
def test_no_spelling_reaches_a_prompt(hub, serve, spell):
    files, rows = serve("cub200", CUB), [(picture(i), i) for i in range(200)]
    for name in files.keys() - {"README.md"}:
        files[name] = parquet(rows[:100] if "00000-of" in name else rows[100:], spell(LABELS[CUB]))
    stream, _ = prepare("cub200")
    pairs = zip(stream.test.images, stream.test.targets, strict=True)
    prompts = {number(image): stream.classes[target].prompt for image, target in pairs}
    assert prompts == {i: f"a photo of a {n.replace('_', ' ')}, a type of bird." for i, n in enumerate(LABELS[CUB])}


@pytest.mark.parametrize(
    ("name", "repository", "last"), [("cifar100", CIFAR, "apple"), ("tiny-imagenet", TINY, "n01443537")]
)
def test_labels_in_another_order_follow_their_names(serve, name, repository, last):
    serve(name, repository, names=LABELS[repository][::-1])
    assert names_by_label(catalogue.load(name, None))[len(LABELS[repository]) - 1] == last


def test_another_order_is_refused_when_its_names_cannot_mend_it(serve, tmp_path):
    serve("cifar100", CIFAR, names=["aquarium_fish", "apple", "infant", *LABELS[CIFAR][3:]])
    with pytest.raises(InputError, match=r"lacks \['baby'\].*unknown \['infant'\]"):
        catalogue.load("cifar100", None)
    ids, rows = sorted(protocol("tiny-imagenet")["order"]), [(picture(i), i) for i in range(200)]
    bare = parquet(rows, paths=[f"{wordnet_id}_0.JPEG" for wordnet_id in ids])
    data = copied({"train.parquet": bare, "test.parquet": bare}, tmp_path / "data/tiny-imagenet")
    with pytest.raises(InputError, match="in another order: n01855672_0.JPEG has label 11.*classes.txt"):
        catalogue.load("tiny-imagenet", data)
    (data / "tiny-imagenet/classes.txt").write_text("\n".join(ids))
    assert names_by_label(catalogue.load("tiny-imagenet", data)) == dict(enumerate(ids))


def test_wrong_counts_are_refused(hub):
    hub.repositories[CIFAR] = repository_files(CIFAR)
    with pytest.raises(InputError, match="200 images, not the published 100 and 60000"):
        prepare("cifar100")


def test_only_the_shards_needed_are_fetched_and_later_runs_are_offline(hub, capsys):
    shuffled = [(picture(i) + bytes([n]), i) for n in range(3) for i in range(1000)]
    hub.repositories[IMAGENET] = repository_files(IMAGENET, rows={"train": shuffled})
    assert catalogue.pending("imagenet", None, 2, 1) == [("imagenet", IMAGENET, 155)]
    first = catalogue.load("imagenet", None, 2, 1)
    assert f"Downloading {IMAGENET}: up to" in capsys.readouterr().err and not first.complete
    assert [name.split("/")[1][:5] for name in hub.fetched] == ["train", "train", "valid", "valid"]
    assert not catalogue.pending("imagenet", None, 2, 1) and catalogue.pending("imagenet", None, 3, 1)
    hub.close()
    downloads.fetch.cache_clear()
    assert catalogue.load("imagenet", None, 2, 1) == first and "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "repository", "split", "each", "label"),
    [
        ("sun397", "tanganke/sun397", "train", 50, (206, "jail cell")),
        ("food101", "ethz/food101", "validation", 250, (16, "cheesecake")),
    ],
)
def test_a_few_shots_come_from_one_small_split(hub, name, repository, split, each, label):
    count = CATALOGUE[name]["classes"]
    rows = [(picture(i) + bytes([n]), i) for i in range(count) for n in range(each)]
    hub.repositories[repository] = repository_files(repository, rows={split: rows})
    dataset = catalogue.load(name, None, 16, 8)
    assert all(f"/{split}-" in file for file in hub.fetched) and not dataset.complete
    assert (len(dataset.classes), len(dataset.train), len(dataset.test)) == (count, 16 * count, 8 * count)
    assert len({bytes(image) for image, _ in dataset.train + dataset.test}) == 24 * count
    assert label in {(number(image), c) for image, c in dataset.test}
    assert catalogue.pending(name, None, each, 8)  # more shots need the full source


def test_an_unsplit_dataset_is_split_as_torchs_random_split(serve):
    serve("sun397", "1aurent/SUN397", each=12)
    labels, seeded = [i for i in range(397) for _ in range(12)], torch.Generator().manual_seed(42)
    train, test = torch.utils.data.random_split(labels, [3811, 953], seeded)
    dataset = catalogue.load("sun397", None)
    assert [[number(image) for image, _ in rows] for rows in (dataset.train, dataset.test)] == [list(train), list(test)]


def test_a_gated_dataset_says_where_to_ask_and_how_to_log_in(hub, serve, monkeypatch):
    serve("imagenet", IMAGENET)
    hub.token = "made-up"
    with pytest.raises(MissingError, match=f"https://huggingface.co/datasets/{IMAGENET}.*hf auth login.*HF_TOKEN"):
        catalogue.load("imagenet", None)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert catalogue.load("imagenet", None).complete


@pytest.mark.parametrize("fault", ["drop", 429])
def test_a_passing_fault_is_ridden_out(hub, serve, fault):
    serve("cifar100", CIFAR)
    hub.faults = [fault]
    assert catalogue.load("cifar100", None).complete and not hub.faults


@pytest.mark.parametrize(
    ("faults", "refusal", "advice"),
    [([None] + ["drop"] * 9, None, "Check the connection"), ([None] + [429] * 9, None, "wait"), ([], 429, "wait")],
)
def test_after_a_lasting_fault_the_same_call_finishes(hub, serve, faults, refusal, advice):
    serve("cifar100", CIFAR)
    hub.faults, hub.refusal = faults, refusal
    with pytest.raises(MissingError, match=f"{advice}.*same command again.*--data"):
        catalogue.load("cifar100", None)
    hub.faults, hub.refusal = [], None
    assert catalogue.load("cifar100", None).complete and sum("train" in name for name in hub.fetched) == 1


def test_no_network_names_the_source_and_the_cure(hub, tmp_path):
    hub.close()
    with pytest.raises(MissingError, match=f"cifar100.*{CIFAR}.*Check the connection.*--data"):
        prepare("cifar100", data=tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process")
def test_after_ctrl_c_in_mid_download_the_same_command_finishes(hub, quick):
    rows = {split: [(picture(i % 37), i % 37) for i in range(n)] for split, n in [("train", 3680), ("test", 3669)]}
    hub.repositories[PETS], hub.faults = repository_files(PETS, rows=rows), [None, "stall"]
    arguments, settings = ("run", "oxford-pets", "--method=zero-shot"), quick | {"shots": 1, "test_shots": 1}
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
    with subprocess.Popen(command(*arguments, **settings), stderr=subprocess.PIPE, encoding="utf-8") as process:
        signal.signal(signal.SIGINT, inherited)
        assert hub.stalled.wait(120)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode
    result = cli(*arguments, **settings)
    assert "37 training and 37 test images" in result.stdout, result.stderr
    assert [name.split("/")[1][:4] for name in hub.fetched] == ["trai", "test", "test"]


@needs_data
@pytest.mark.parametrize(("name", "repository"), [("cifar100", CIFAR), ("tiny-imagenet", TINY)])
def test_the_hub_gives_the_stream_that_the_data_folder_does(hub, name, repository):
    hub.repositories[repository] = padded_sample(repository, Path(DATA, name))
    downloaded, supplied = prepare(name, steps=10)[0], prepare(name, steps=10, data=DATA)[0]
    assert downloaded.fingerprint == supplied.fingerprint and repository in downloaded.origin


def test_the_total_is_told_without_asking_a_server(hub, serve, tmp_path, tiny_clip):
    def total(notebooks, profile="laptop", **settings):
        return forecast.download_total(reproduce.configure(notebooks, profile, None, tmp_path / "report", settings))

    assert 10 < float(total([]).split(" GB")[0].split()[-1]) < 17
    assert "up to 0.8 GB" in total(["method"], "demo") and total(["ablations"], "demo", backbone=tiny_clip)
    assert not total(["breeds"], "demo", backbone=tiny_clip)
    assert total(["method"], backbone=tiny_clip) and not hub.fetched
    serve("cifar100", CIFAR)
    catalogue.load("cifar100", None)
    assert not total(["method", "temperature"], backbone=tiny_clip)


@pytest.mark.parametrize("served", [True, False])
def test_the_demo_downloads_its_cifar_or_says_that_it_takes_digits(served, hub, serve, tmp_path, capsys):
    def first_stream():
        return Study("02-cil", "demo", out=tmp_path / "report").need("cil")

    if served:
        serve("cifar100", CIFAR)
    reproduce.fetch_demo_data(reproduce.configure(["breeds", "published-numbers"], "demo", None, tmp_path / "a", {}))
    assert first_stream() == "digits 5" and not hub.fetched
    reproduce.fetch_demo_data(reproduce.configure(["cil"], "demo", None, tmp_path / "a", {}))
    assert first_stream() == ("cifar100-sample 5" if served else "digits 5")
    assert ("will run on digits" in capsys.readouterr().err) != served


def tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def matlab(**arrays):
    scipy.io.savemat(file := io.BytesIO(), arrays)
    return file.getvalue()


def aircraft():
    files = {"variants.txt": b"707-320\nF/A-18\n", "images/0.jpg": picture(0), "images/1.jpg": picture(1)}
    files |= {f"images_variant_{split}.txt": b"0 707-320\n1 F/A-18\n" for split in ("train", "trainval", "test")}
    return {"fgvc-aircraft-2013b.tar.gz": tar({f"fgvc-aircraft-2013b/data/{k}": v for k, v in files.items()})}


def dtd():
    files = {f"dtd/labels/{split}1.txt": b"banded/a.jpg\nwoven/a.jpg\n" for split in ("train", "test")}
    files |= {"dtd/images/banded/a.jpg": picture(0), "dtd/images/woven/a.jpg": picture(1)}
    return {"dtd-r1.0.1.tar.gz": tar(files)}


def eurosat():
    files = {f"2750/{['AnnualCrop', 'SeaLake'][n % 2]}/{n}.jpg": picture(n % 2) for n in range(20)}
    return {"EuroSAT.zip": zipped(files)}


def caltech():
    folders = enumerate(["Faces", "car_side", "BACKGROUND_Google"])
    files = {f"101_ObjectCategories/{name}/image_{n:04}.jpg": picture(i) for i, name in folders for n in range(1, 11)}
    return {"caltech-101.zip": zipped({"caltech-101/101_ObjectCategories.tar.gz": tar(files)})}


def flowers():
    images = tar({f"jpg/image_{n + 1:05}.jpg": picture(n % 2) for n in range(4)})
    labels, splits = matlab(labels=[1, 60, 1, 60]), matlab(trnid=[1, 2], tstid=[3, 4])
    return {"102flowers.tgz": images, "imagelabels.mat": labels, "setid.mat": splits}


def colorized():
    folders = [(split, digit) for split in ("training", "testing") for digit in (0, 1)]
    files = {f"colorized-MNIST-master/{split}/{digit}/blue_10.png": picture(digit) for split, digit in folders}
    return {"HEAD.zip": zipped(files | {"colorized-MNIST-master/README.md": b"About."})}


def imagenet_relative(name):
    files = {f"{name}/{key}/{n}.jpg": picture(i) for i, key in enumerate(["n01498041", "n01531178"]) for n in range(10)}
    return {f"{name}.tar": tar(files | {f"{name}/README.txt": b"About."}, "w")}


ARCHIVES = {
    "aircraft": (aircraft, ["707-320", "F/A-18"], [2, 2]),
    "dtd": (dtd, ["banded", "woven"], [2, 2]),
    "eurosat": (eurosat, ["annual crop land", "lake or sea"], [20]),
    "caltech101": (caltech, ["off-center face", "side of a car"], [20]),
    "flowers102": (flowers, ["pink primrose", "pink-yellow dahlia"], [2, 2]),
    "colorized-mnist": (colorized, ["0", "1"], [2, 2]),
    "imagenet-r": (lambda: imagenet_relative("imagenet-r"), ["n01498041", "n01531178"], [20]),
    "imagenet-a": (lambda: imagenet_relative("imagenet-a"), ["n01498041", "n01531178"], [20]),
}


@pytest.fixture
def serve_archive(hub, monkeypatch):
    """Send torchvision's requests to loopback, for a copy of two classes that no checksum fits."""
    download = torchvision.datasets.utils.download_url

    def from_loopback(url, root, filename=None, md5=None):
        download(f"{hub.url}/datasets/any/host/resolve/main/{url.rpartition('/')[2]}", root, filename)

    for module in (torchvision.datasets.utils, torchvision.datasets.flowers102):
        monkeypatch.setattr(module, "download_url", from_loopback)
    monkeypatch.setattr(torchvision.datasets.flowers102, "check_integrity", lambda path, md5: Path(path).is_file())

    def serve(name):
        layout, names, rows = ARCHIVES[name]
        hub.repositories["any/host"] = layout()
        assert set(names) <= set(protocol(name)["classes"])
        monkeypatch.setitem(protocol(name), "classes", names)
        monkeypatch.setitem(CATALOGUE, name, CATALOGUE[name] | {"classes": 2, "rows": rows})
        return dict(enumerate(names))

    return serve


@pytest.mark.parametrize("name", ARCHIVES)
def test_after_ctrl_c_in_mid_extraction_the_same_call_finishes(hub, serve_archive, monkeypatch, name):
    def interrupted(archive, folder, **_):
        members = archive.namelist() if isinstance(archive, zipfile.ZipFile) else archive.getnames()
        Path(folder, members[0]).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, members[0]).write_bytes(b"half")
        raise KeyboardInterrupt

    expected = serve_archive(name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tarfile.TarFile, "extractall", interrupted)
        patch.setattr(zipfile.ZipFile, "extractall", interrupted)
        catalogue.load(name, None)
    assert catalogue.pending(name, None, None, None)
    dataset = catalogue.load(name, None)
    assert dataset.complete and names_by_label(dataset) == expected and not catalogue.pending(name, None, None, None)
    hub.close()
    downloads.fetch.cache_clear()
    assert catalogue.load(name, None) == dataset


@pytest.mark.parametrize("name", ["aircraft", "imagenet-r"])
def test_an_archive_that_was_cut_short_is_not_kept(hub, serve_archive, name):
    expected, hub.faults = serve_archive(name), [None, "drop"]  # torchvision first asks for redirects
    with pytest.raises(MissingError, match="same command again"):
        catalogue.load(name, None)
    assert names_by_label(catalogue.load(name, None)) == expected

"""Folders and CSVs as people really lay them out."""

import unicodedata
from pathlib import Path

import pytest
from stand_in_hub import picture

from moecl_nb.data import own
from moecl_nb.errors import InputError, MissingError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(*folders):
    for folder in folders:
        Path("d", folder).mkdir(parents=True, exist_ok=True)
        Path("d", folder, "0.png").write_bytes(picture(0))


def read(path="d", test=False):
    """For each split, each image's folder and its class."""
    splits = own.read(Path(path), test).splits
    return [[(image.parent.relative_to("d").as_posix(), name) for image, name in rows] for rows in splits]


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("train", "test", "valid/cat"),
        ("Train", "TEST", "sample"),
        ("training_set", "test_set", "single_prediction"),
        ("Training Data", "Validation Data", "notes"),
        ("TrainImages", "ValImages", "extra/cat"),
        ("train2017", "val2017", "test2017"),  # whose images have no labels
        ("trainset", "testset", "devset/cat"),
        ("train_images", "test", "val/cat val/dog"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train", "test", "train_augmented/cat"),
    ],
)
def test_splits_are_never_classes(train, test, unused):
    lay_out(f"{train}/cat", f"{train}/dog", f"{test}/cat", f"{test}/dog", *unused.split())
    expected = [[(f"{split}/{name}", name) for name in ("cat", "dog")] for split in (train, test)]
    assert read(test=True) == expected and read() == expected[:1]


@pytest.mark.parametrize(
    "names", [["bus", "car", "train", "truck"], ["bullet train", "test tube", "train"], ["contest", "valley"], ["cat"]]
)
def test_classes_are_never_splits(names):
    lay_out(*names)
    assert read(test=True) == [[(name, name) for name in names]]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["photos/cat", "photos/dog"], "extra level, photos/.* give d.photos$"),
        (["a/b/train/cat", "a/b/test/cat"], "extra level, a.b/.* give d.a.b$"),
        (["bus", "train/cat", "train/dog"], "may be a split or a class.* give d.train$"),
        (["train/cat", "train/dog", "test"], "no test/ with class folders.* give d.train$"),
        (["train", "test"], "holds the splits test, train, and no train/ with a subfolder for each class"),
        (["train"], "holds the splits train"),
        (["val/cat", "test/cat"], "no train/"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "d.cat holds splits"),
        (["train_a/cat", "train_b/cat", "test_a/cat"], "train_a and d.train_b are the same split"),
        (["cat", "."], "0.png belongs to no class"),
    ],
)
def test_an_ambiguous_layout_names_the_cause_and_the_cure(folders, message):
    lay_out(*folders)
    with pytest.raises(InputError, match=message):
        read(test=True)


def test_loose_images_beside_a_csv_point_to_it():
    lay_out(".")
    Path("d/metadata.csv").touch()
    with pytest.raises(InputError, match="give d.metadata.csv$"):
        read()


def test_litter_is_neither_image_nor_class_and_accents_have_one_spelling():
    lay_out("red", spelt := unicodedata.normalize("NFD", "crème, 青"), ".ipynb_checkpoints", "__MACOSX")
    for litter in (".DS_Store", "red/._0.png", "red/Thumbs.db", "red/0.MP4", "README.md", "LICENSE", "all.zip"):
        Path("d", litter).write_text("x")
    assert read() == [[(spelt, "crème, 青"), ("red", "red")]]
    Path("d/nothing").mkdir()
    with pytest.raises(InputError, match="nothing has no images"):
        read()


def test_deeper_folders_count_for_the_class_above_and_that_is_said():
    lay_out("cat/2023", "cat/2024", "dog")
    assert read() == [[("cat/2023", "cat"), ("cat/2024", "cat"), ("dog", "dog")]]
    assert "count for the class above: cat" in next(own.remarks(Path("d"), own.read(Path("d"))))


def test_twins_are_one_class_within_and_across_splits():
    lay_out("train/Beet_Salad", "train/beet salad", "train/pie", "test/BEET  SALAD", "test/Pie")
    names = [[name for _, name in rows] for rows in read(test=True)]
    assert names == [["Beet_Salad", "Beet_Salad", "pie"], ["Beet_Salad", "pie"]]


def listed(text, encoding="utf-8"):
    lay_out("a", "é b")
    Path("d/list.csv").write_bytes(text.encode(encoding))
    return read("d/list.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/0.png,cat\né b/0.png,dog\n",
        "\ufeffPath;LABEL;\r\na/0.png;cat;\r\n;;\r\n\r\né b/0.png;dog;\r\n",
        'My pets, 2024\n\n,Class Name,File_Name\n0, cat , "a/0.png"\n1,dog,é b\\0.png',
        "sep=\t\nimage\tcategory\ra/0.png\tcat\rimage\tcategory\ré b/0.png\tdog\ra/0.png\tcat",
        "path,file,label,class\n./a/0.png,0.png,cat,1\né b/0.png,0.png,dog,2",
    ],
)
def test_a_csv_from_a_spreadsheet(text):
    assert listed(text) == [[("a", "cat"), ("é b", "dog")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/0.png,cat", "needs a header row.*path,label.*starts with 'a/0.png,cat'"),
        ("path,label", "no rows"),
        ("path,class,category\na/0.png,cat,pet", "class and category"),
        ("path,label\n\na/0.png", "Line 3 .* '' for a label"),
        ("path,label\na/0.png,#N/A", "Line 2 .* '#N/A' for a label"),
        ("path,label\n,cat", "Line 2 .* no path"),
        ("path,label\na/0.png,cat, tabby", "Line 2 .* more cells"),
        ('path,label\na/0.png,"cat\né b/0.png,dog', "stray quote"),
        ("path,label\na/0.png,cat\na/0.png,dog", "Lines 2 and 3"),
        ("path,label,split\na/0.png,cat,train\na/0.png,cat,test", "Lines 2 and 3"),
        ("path,label,split\na/0.png,cat,1", "the split '1'"),
        ("path,label,split\na/0.png,cat,test", "No row .* train"),
        ("path,label\nx.png,cat\na/0.png,cat\ny.png,cat", "(?s)2 of the files.*line 2.*line 4"),
    ],
)
def test_a_csv_that_is_unclear_names_the_line(text, message):
    with pytest.raises((InputError, MissingError), match=message):
        listed(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_csv_in_another_encoding_says_how_to_save_it(encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        listed("path,label\né b/0.png,dog", encoding)


def test_what_predict_prints_can_be_learned():
    assert listed("path,label,confidence,expert\na/0.png,'-ve,0.9,1") == [[("a", "-ve")]]

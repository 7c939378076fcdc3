"""Files as people really save them."""

import unicodedata

import numpy as np
import pytest
from conftest import write_classes
from PIL import Image

from moecl_nb.data.images import as_sources, class_folders, open_image
from moecl_nb.errors import InputError, MissingError

GRADIENT = np.stack([*np.meshgrid(np.arange(0, 240, 5), np.arange(0, 256, 8)), np.full((32, 48), 90)], -1).astype(
    np.uint8
)
COLOUR = Image.fromarray(GRADIENT)
GREY = COLOUR.convert("L")


def gap(source, expected):
    return np.abs(np.asarray(open_image(source), float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((f"a.{kind}", COLOUR, COLOUR) for kind in ("jpg", "JPEG", "png", "WebP", "tif", "BMP", "gif")),
        ("grey.jpg", GREY, GREY),
        ("cmyk.jpg", COLOUR.convert("CMYK"), COLOUR),
        ("palette.png", COLOUR.quantize(), COLOUR),
        ("opaque.png", COLOUR.convert("RGBA"), COLOUR),
        ("clear.png", Image.new("RGBA", (8, 8)), Image.new("RGB", (8, 8), "white")),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
        ("deep.tiff", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
    ],
)
def test_formats_and_modes(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert gap(tmp_path / name, expected) < 4


def test_heic_from_a_phone(tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(COLOUR).save(tmp_path / "IMG_1.HEIC", quality=95)
    assert gap(tmp_path / "IMG_1.HEIC", COLOUR) < 4


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    COLOUR.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert gap(tmp_path / "a.jpg", COLOUR) < 2
    assert gap(Image.open(tmp_path / "a.jpg"), COLOUR) < 2


def test_a_large_photo_is_decoded_small(tmp_path):
    COLOUR.resize((4032, 3024)).save(tmp_path / "a.jpg")
    assert open_image(tmp_path / "a.jpg", at_least=448).size == (1008, 756)


@pytest.mark.parametrize(
    "array", [GRADIENT, GRADIENT / 255, GRADIENT.astype(np.int64), GRADIENT.astype(np.uint16) * 257]
)
def test_arrays(array):
    assert gap(array, COLOUR) == 0


@pytest.mark.parametrize(
    ("array", "cause"), [(GRADIENT * 1.0, "between 0 and 1"), (GRADIENT.transpose(2, 0, 1), "shape")]
)
def test_ambiguous_arrays_are_refused(array, cause):
    with pytest.raises(InputError, match=cause):
        open_image(array)


def test_bad_files_are_named(tmp_path):
    COLOUR.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-150])
    (tmp_path / "empty.png").touch()
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    for name, cause in [("cut.jpg", "truncated"), ("empty.png", "cannot identify"), ("huge.png", "exceeds limit")]:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            open_image(tmp_path / name)
    with pytest.raises(MissingError, match="absent.png"):
        as_sources([tmp_path / "absent.png"])


def test_litter_is_neither_image_nor_class_and_accents_have_one_spelling(tmp_path):
    folder = write_classes(tmp_path / "task", ["red", "blue"], 2)
    (folder / "blue").rename(folder / unicodedata.normalize("NFD", "crème, 青"))
    for litter in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
        "README.md",
    ):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_text("x")
    assert [name for _, name in class_folders(folder)] == ["crème, 青"] * 2 + ["red"] * 2


def test_an_empty_class_and_a_stray_image_are_named(tmp_path):
    folder = write_classes(tmp_path / "task", ["red"], 1)
    (folder / "nothing").mkdir()
    with pytest.raises(InputError, match="nothing has no images"):
        class_folders(folder)
    COLOUR.save(folder / "loose.png")
    with pytest.raises(InputError, match="loose.png belongs to no class"):
        class_folders(folder)

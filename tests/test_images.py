"""Files as people really save them."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from moecl_nb.data.images import content_digest, open_image
from moecl_nb.errors import InputError
from moecl_nb.files import digest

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


def test_heic_is_known_by_its_content(tmp_path):
    """In a fresh process, where nothing has registered the format."""
    import pillow_heif

    pillow_heif.from_pillow(COLOUR).save(tmp_path / "a.jpg", format="HEIF")
    code = "import sys; from moecl_nb.data.images import *; print(open_image(Path(sys.argv[1])).size)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.jpg"], text=True) == "(48, 32)\n"


@pytest.mark.parametrize(
    ("kind", "factor", "suffix"),
    [("u2", factor, suffix) for factor in (1, 4, 16, 64, 256) for suffix in ("png", "tif", "pgm")]
    + [("i4", 1, "tif"), ("i4", 2**16, "tif"), ("f4", 1, "tif"), ("f4", 1 / 255, "tif"), ("f4", 257, "tif")],
)
def test_a_deep_file_reads_as_its_picture_and_not_as_its_old_features(tmp_path, kind, factor, suffix):
    Image.fromarray(np.asarray(GREY).astype(kind) * factor).save(file := tmp_path / f"a.{suffix}")
    assert gap(file, GREY) == 0
    assert content_digest(file) != digest(file.read_bytes())


@pytest.mark.parametrize("factor", [1, 16, 257])
@pytest.mark.parametrize("alpha", [[], [255], [65535]])
def test_sixteen_bit_colour(factor, alpha):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    pixels = np.dstack([GRADIENT.astype(int) * factor, *(np.full((32, 48), value) for value in alpha)]).astype(">u2")
    header = b"IHDR" + struct.pack(">2I5B", 48, 32, 16, 6 if alpha else 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, data, b"IEND"]))
    assert gap(png, COLOUR) == 0 and content_digest(png) != digest(png)


def test_sixteen_bit_colour_in_planes_is_refused():
    COLOUR.save(file := io.BytesIO(), "TIFF")
    planes = file.getvalue().replace(struct.pack("<HHII", 284, 3, 1, 1), struct.pack("<HHII", 284, 3, 1, 2))
    with pytest.raises(InputError, match="separate planes"):
        open_image(planes.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_an_eight_bit_file_is_keyed_by_its_bytes(tmp_path, suffix):
    COLOUR.save(file := tmp_path / f"a.{suffix}")
    assert content_digest(file) == content_digest(memoryview(file.read_bytes())) == digest(file.read_bytes())


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_pixels(progressive):
    COLOUR.save(file := io.BytesIO(), "JPEG", quality=95, progressive=progressive)
    assert gap(file.getvalue()[:-2], Image.open(file)) == gap(file.getvalue()[:-1], Image.open(file)) == 0
    with pytest.raises(InputError, match="truncated"):
        open_image(file.getvalue()[:-20])


def test_a_mistyped_exif_tag_does_not_stop_the_turn_or_repeat_it(tmp_path):
    tags = struct.pack("<HHHI4sHHI4sI", 2, 274, 3, 1, b"\6", 282, 2, 3, b"72", 0)  # the resolution is text
    COLOUR.rotate(90, expand=True).save(tmp_path / "a.jpg", quality=95, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert gap(tmp_path / "a.jpg", COLOUR) < 2 and gap(open_image(tmp_path / "a.jpg"), COLOUR) < 2


@pytest.mark.parametrize(
    "array",
    [GRADIENT, GRADIENT / 255, GRADIENT * 1.0, GRADIENT.astype(np.int64), GRADIENT.astype(np.uint16) * 257]
    + [GRADIENT.transpose(2, 0, 1)],
)
def test_arrays(array):
    assert gap(array, COLOUR) == 0


def test_a_resize_may_overshoot():
    assert np.asarray(open_image(np.array([[-0.05, 0.2, 1.08]])))[0, :, 0].tolist() == [0, 51, 255]
    assert np.asarray(open_image(np.array([[-9.0, 51, 270]])))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        *((array, "normalised") for array in (GRADIENT / 127.5 - 1, GRADIENT / 100, GRADIENT - 120.0)),
        (GRADIENT * np.nan, "NaN"),
        (GRADIENT[..., :2], "shape"),
    ],
)
def test_ambiguous_arrays_are_refused(array, cause):
    with pytest.raises(InputError, match=cause):
        open_image(array)


def test_bad_files_are_named(tmp_path):
    COLOUR.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-150])
    (tmp_path / "empty.png").touch()
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    for name, cause in [("cut.jpg", "truncated"), ("empty.png", "not an image"), ("huge.png", "exceeds limit")]:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            open_image(tmp_path / name)


def test_an_image_whose_file_was_closed(tmp_path):
    COLOUR.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unread, Image.open(tmp_path / "a.png") as read:
        read.load()
    assert gap(read, COLOUR) == 0
    with pytest.raises(InputError, match="closed before it was read. Give the path"):
        open_image(unread)
    read.close()
    with pytest.raises(InputError, match="closed"):
        open_image(read)

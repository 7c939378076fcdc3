"""Decoding images, as people really save them, into upright RGB."""

import io
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from moecl_nb.errors import InputError
from moecl_nb.files import digest

CHANNELS = (1, 3, 4)
OVERSHOOT = 0.2  # how far a bicubic resize may take floats past their range
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"


class Unreadable(InputError):
    """An image cannot be decoded."""


@dataclass(eq=False, slots=True)
class Lazy:
    """A dataset's image. It is fetched whenever it is needed, and must be the same each time."""

    fetch: Callable[[int], "Source"]
    index: int
    digest: str = ""

    def open(self) -> Image.Image:
        found = _pixel_digest(image := open_image(self.fetch(self.index)))
        if self.digest not in ("", found):
            raise InputError(
                f"The dataset gave two different images for item {self.index}, so its transform is random. "
                "Give it without that transform. For random crops, set augment=True on the model."
            )
        self.digest = found
        return image


Source = Path | bytes | memoryview | Image.Image | np.ndarray | Lazy  # decoded only when needed


def content_digest(source: Source) -> str:
    """What stored features are keyed by."""
    if isinstance(source, Lazy):
        if not source.digest:
            source.open()
        return source.digest
    if isinstance(source, Image.Image | np.ndarray):
        return _pixel_digest(open_image(source))
    content = _content(source)
    if not (content[:2] == _JPEG or (content[:4] == _PNG and content[24:25] != b"\x10")):
        with suppress(Exception):  # decoding will name the fault
            if _is_deep(Image.open(io.BytesIO(content))):
                return digest(f"{digest(content)} in its own range")  # 0.2.0 stored features of other pixels
    return digest(content)


def _pixel_digest(image: Image.Image) -> str:
    return digest(str(image.size).encode() + image.tobytes())


def open_image(source: Source, at_least: int | None = None) -> Image.Image:
    """Decode to RGB. A large JPEG is decoded faster at a reduced size, of `at_least` pixels a side."""
    if isinstance(source, Lazy):
        return source.open()
    try:
        if isinstance(source, np.ndarray):
            return _to_rgb(_from_array(source))
        if isinstance(source, Image.Image):
            if getattr(source, "tile", None) and getattr(source, "fp", None) is None:
                raise ValueError("its file was closed before it was read. Give the path, or call its load() first")
            return _to_rgb(source.copy())
        return _to_rgb(_decode(_content(source), at_least))
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise all sorts
        raise _unreadable(source, error) from error


def faults(sources: Iterable[Source]) -> dict[int, str]:
    """Why each image that cannot be read cannot, by its position."""

    def fault(source: Source) -> str:
        try:
            open_image(source, at_least=1)
        except Unreadable as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(4) as pool:
        return {position: text for position, text in enumerate(pool.map(fault, sources)) if text}


def _unreadable(source: Source, error: Exception) -> Unreadable:
    unknown = "it is not an image in a format that Pillow reads" * isinstance(error, UnidentifiedImageError)
    cause = unknown or getattr(error, "strerror", None) or str(error).strip().rstrip(".")
    return Unreadable(f"Cannot read {source if isinstance(source, Path) else 'an image given in memory'}: {cause}.")


def _content(source: Path | bytes | memoryview) -> bytes:
    try:
        return source.read_bytes() if isinstance(source, Path) else bytes(source)
    except OSError as error:
        raise _unreadable(source, error) from error


def _decode(content: bytes, at_least: int | None = None) -> Image.Image:
    if content[4:8] == b"ftyp":
        from pillow_heif import register_heif_opener

        register_heif_opener()
    image = Image.open(io.BytesIO(content))
    if at_least:
        image.draft(None, (at_least, at_least))
    tags = getattr(image, "tag_v2", {})
    if image.mode[:3] == "RGB" and tags.get(Tag.PlanarConfiguration) == 2 and max(tags[Tag.BitsPerSample]) > 8:
        raise ValueError("Pillow misreads 16-bit colour in separate planes. Save it interleaved, or with 8 bits")
    deep_colour = image.mode in ("RGB", "RGBA") and _is_deep(image)
    try:
        image.load()
    except OSError:
        if content[:2] != _JPEG:
            raise
        # A JPEG that lacks only its end marker gives the same picture whatever is put before a new one.
        endings = (filler * 64 + b"\xff\xd9" for filler in (b"\0", b"\xaa"))
        image, other = (Image.open(io.BytesIO(content.removesuffix(b"\xff") + ending)) for ending in endings)
        if image.tobytes() != other.tobytes():
            raise
    return _with_low_bytes(image, content) if deep_colour else image


def _is_deep(image: Any) -> bool:
    """Whether a file that is not yet loaded has over 8 bits a channel."""
    return image.mode[0] in "IF" or any(_layout(tile)[:-1] in ("RGB;16", "RGBA;16") for tile in image.tile)


def _layout(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_low_bytes(high: Image.Image, content: bytes) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it gives the low ones."""
    low = Image.open(io.BytesIO(content))
    for i, tile in enumerate(low.tile):
        layout = _layout(tile)[:-1] + ("L" if _layout(tile).endswith("B") else "B")
        low.tile[i] = tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
    image = _from_array(np.asarray(high).astype(np.uint16) << 8 | np.asarray(low))
    image.info = high.info
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # a mistyped tag fails only when the tags are written back, after the turn
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info = {}  # so that it is never turned twice
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNELS and pixels.shape[0] in CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)):
        raise ValueError(f"its shape is {pixels.shape}, not (height, width) with 1, 3 or 4 channels first or last")
    if pixels.shape[2:] == (4,):
        return Image.fromarray(np.dstack([_eight_bits(pixels[..., :3]), _eight_bits(pixels[..., 3])]))
    pixels = _eight_bits(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if pixels.ndim == 3 and pixels[..., 0].flags.c_contiguous:  # Pillow interleaves channels faster than NumPy
        return Image.merge("RGB", [Image.fromarray(pixels[..., channel]) for channel in range(3)])
    return Image.fromarray(pixels)


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """The range is the narrowest that holds the pixels: 0 to 1 for floats, or else 8, 10, 12... bits."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high, whole = float(pixels.min()), float(pixels.max()), pixels.dtype.kind in "iu"
    if not np.isfinite([low, high]).all():
        raise ValueError("some of its pixels are NaN or infinite")
    slack = 0 if whole else OVERSHOOT
    tops = [1] * (not whole) + [2**bits - 1 for bits in range(8, 33, 2)]
    top = next((top for top in tops if high <= top * (1 + slack)), 0)
    if not top or low < -slack * top or (not whole and top == 255 and high <= 16):
        raise ValueError(
            f"its pixels run from {low:.3g} to {high:.3g}, as if already normalised. Give them from 0 to 1 or "
            "from 0 to 255, without Normalize: the model normalises them as its own weights need"
        )
    scaled = pixels // ((top + 1) // 256) if top > 255 else np.rint(pixels * (255 / top))
    return scaled.clip(0, 255).astype(np.uint8)

"""Finding image files and decoding them, as people really save them, into upright RGB."""

import io
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from moecl_nb.errors import InputError, MissingError
from moecl_nb.files import digest

Source = Path | bytes | memoryview | Image.Image | np.ndarray  # decoded only when needed

_LITTER_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "icon\r"}
_SIDECARS = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".ipynb", ".py"}


def content_digest(source: Source) -> str:
    if isinstance(source, Path):
        return digest(source.read_bytes())
    if isinstance(source, bytes | memoryview):
        return digest(source)
    image = open_image(source)
    return digest(str(image.size).encode() + image.tobytes())


def open_image(source: Source, at_least: int | None = None) -> Image.Image:
    """Decode to RGB. A large JPEG is decoded faster at a reduced size, of `at_least` pixels a side."""
    try:
        if isinstance(source, np.ndarray):
            return _to_rgb(_from_array(source))
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        if isinstance(source, Path) and source.suffix.lower() in {".heic", ".heif"}:
            from pillow_heif import register_heif_opener

            register_heif_opener()
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            return _to_rgb(image)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        name = source if isinstance(source, Path) else "an image given in memory"
        raise InputError(f"Cannot read {name}: {error}. Replace or remove it.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        pixels = np.asarray(image)
        image = _from_array(pixels if image.mode == "F" else pixels.clip(0, 65535).astype(np.uint16))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {pixels.shape}, not (height, width) or (height, width, 3 or 4)")
    top = 65535 if pixels.dtype == np.uint16 else 1 if pixels.dtype.kind in "fb" else 255
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError(f"{pixels.dtype} pixels must lie between 0 and {top}")
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less hidden files, system litter and text that sits beside images."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".")
        and path.name.lower() not in _LITTER_NAMES
        and not (path.suffix.lower() in _SIDECARS and path.is_file())
    ]


def find_images(folder: Path) -> list[Path]:
    """Every file that could be an image. One that is not fails by name when decoded."""
    return [file for path in _entries(folder) for file in (find_images(path) if path.is_dir() else [path])]


def class_folders(folder: Path) -> list[tuple[Source, str]]:
    """(image, class name) for a folder with one subfolder per class."""
    if not folder.is_dir():
        raise MissingError(f"There is no folder at {folder}.")
    rows: list[tuple[Source, str]] = []
    for entry in _entries(folder):
        if not entry.is_dir():
            raise InputError(f"{entry} belongs to no class. Move it into a subfolder named after its class.")
        if not (images := find_images(entry)):
            raise InputError(f"The class folder {entry} has no images. Add some, or remove it.")
        name = unicodedata.normalize("NFC", entry.name)  # macOS and Linux spell accents differently
        rows += [(image, name) for image in images]
    if not rows:
        raise InputError(f"{folder} is empty. It needs one subfolder of images per class.")
    return rows

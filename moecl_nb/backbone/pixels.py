"""From an image to normalised pixels. The host decodes; the device crops, resizes and augments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moecl_nb.data.images import Source, open_image

CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The principal axes of ImageNet's colours, times their eigenvalues (AlexNet's lighting noise).
LIGHTING = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
LIGHTING = LIGHTING * [0.2175, 0.0188, 0.0045]


class Style(NamedTuple):
    colours: tuple[tuple[float, ...], ...]  # each channel's mean and deviation
    zoom: float = 1  # the short side over the centre crop's
    least_area: float = 0.9  # of a random crop
    flips: bool = False
    jitters: bool = False
    fit: Callable[[Image.Image], Image.Image] | None = None  # in place of the bicubic resize and the centre crop


STYLES = {
    "clip": Style(CLIP_COLOURS),
    "isl": Style(IMAGENET_COLOURS, 256 / 224, 0.08, flips=True, jitters=True),
    "dia": Style(((0, 0, 0), (1, 1, 1)), 256 / 224, 0.05, flips=True),
}


def own_style(size: int, preprocess: dict[str, Any]) -> Style:
    """A model whose preprocess_cfg is not OpenAI's is left to open_clip's own resizing."""
    from open_clip.transform import PreprocessCfg, image_transform_v2
    from torchvision.transforms import Compose

    *resizing, _to_rgb, _to_tensor, normalise = image_transform_v2(PreprocessCfg(size, **preprocess), False).transforms
    return Style((normalise.mean, normalise.std), fit=Compose(resizing))


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not make the host wait for a GPU."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Transform:
    """Preprocessing in one of the STYLES. An `rng` turns augmentation on."""

    size: int
    device: torch.device
    style: Style = STYLES["clip"]
    rng: np.random.Generator | None = None

    def decode(self, source: Source) -> np.ndarray:
        """(height, width, 3) bytes, shrunk to what the device needs."""
        image = open_image(source, at_least=2 * self.size)
        if self.rng is not None:
            image.thumbnail((512, 512), Image.Resampling.BICUBIC)
        elif self.style.fit:
            image = self.style.fit(image)
        elif max(image.size) > self.size or self.device.type == "cpu":
            left, top, width, height = self._centre_box(*image.size)
            box = (left, top, min(left + width, image.width), min(top + height, image.height))
            return np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC, box))
        elif self.style.zoom > 1 and image.size == (self.size, self.size):
            return self.decode(image.resize((256, 256), Image.Resampling.BICUBIC))
        return np.asarray(image)

    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """(batch, 3, size, size) from decoded images."""
        sizes = np.array([image.shape[1::-1] for image in images], np.float32)
        padded = np.zeros((len(images), int(sizes[:, 1].max()), int(sizes[:, 0].max()), 3), np.uint8)
        for slot, image in zip(padded, images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = image
        pixels = to_device(padded, self.device).permute(0, 3, 1, 2).float()
        cropped = (sizes == self.size).all(axis=1)
        if self.rng is not None:
            pixels = self._resize(pixels, self._random_boxes(sizes, self.rng), sizes)
        elif not cropped.all():
            boxes = np.array([self._centre_box(*size) for size in sizes.astype(int).tolist()])
            boxes[cropped] = 0, 0, self.size, self.size
            pixels = self._resize(pixels, boxes, sizes)
        if self.rng is not None and self.style.flips:
            flipped = to_device(self.rng.random((len(pixels), 1, 1, 1)) < 0.5, self.device)
            pixels = torch.where(flipped, pixels.flip(-1), pixels)
        if self.rng is not None and self.style.jitters:
            pixels = self._recolour(pixels, self.rng)
        colours = np.array(self.style.colours, np.float32) * 255
        mean, deviation = to_device(colours, self.device)[:, :, None, None]
        return (pixels - mean) / deviation

    def _centre_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """(left, top, width, height) of what resizing the short side and cropping the centre keeps."""
        short = round(self.size * self.style.zoom)
        resized = [int(short * side / min(width, height)) for side in (width, height)]
        left, top = (round((side - self.size) / 2) for side in resized)
        across, down = width / resized[0], height / resized[1]
        return left * across, top * down, self.size * across, self.size * down

    def _random_boxes(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """torchvision's RandomResizedCrop for a whole batch: the first of ten draws that fits."""
        area = sizes.prod(axis=1, keepdims=True) * rng.uniform(self.style.least_area, 1, (len(sizes), 10))
        ratio = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), area.shape))
        draws = np.sqrt(np.stack([area * ratio, area / ratio], axis=-1)).round()
        fits = ((draws > 0) & (draws <= sizes[:, None])).all(axis=-1)
        found = fits.any(axis=1, keepdims=True)
        widest = np.minimum(sizes, (sizes[:, ::-1] * 4 / 3).round())
        extent = np.where(found, draws[np.arange(len(sizes)), fits.argmax(axis=1)], widest)
        slack = (sizes - extent).astype(int)
        return np.hstack([np.where(found, rng.integers(slack + 1), slack // 2), extent])

    def _resize(self, pixels: Tensor, boxes: np.ndarray, sizes: np.ndarray) -> Tensor:
        """Pillow's bicubic resize, rounding included, as one matrix product per axis."""
        # A random crop is cut out before it is resized; the centre crop is cut out after.
        bounds = [boxes[:, :2], boxes[:, :2] + boxes[:, 2:]] if self.rng is not None else [0 * sizes, sizes]
        geometry = to_device(np.hstack([boxes, *bounds]).astype(np.float32), self.device)
        across = _bicubic(geometry[:, 0::2], pixels.shape[3], self.size)
        down = _bicubic(geometry[:, 1::2], pixels.shape[2], self.size)
        pixels = (pixels @ across[:, None].mT).round_().clamp_(0, 255)
        return (down[:, None] @ pixels).round_().clamp_(0, 255)

    def _recolour(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """ISL's jitter of brightness, contrast and saturation by 0.1, and lighting noise of 0.05."""
        draws = [rng.uniform(0.9, 1.1, (len(pixels), 3)), 255 * rng.normal(0, 0.05, (len(pixels), 3)) @ LIGHTING.T]
        noise = to_device(np.hstack(draws).astype(np.float32), self.device)[:, :, None, None]
        brightness, contrast, saturation, light = noise.split([1, 1, 1, 3], dim=1)
        pixels = pixels * brightness
        grey = 0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]
        pixels = torch.lerp(grey.mean((2, 3), keepdim=True), torch.lerp(grey, pixels, saturation), contrast)
        return pixels.clamp(0, 255) + light


def _bicubic(geometry: Tensor, source: int, target: int) -> Tensor:
    """Weights (batch, target, source) from rows of (box start, box length, first pixel, end of pixels)."""
    start, length, first, end = geometry.T[:, :, None, None]
    centres = torch.arange(source, device=geometry.device) + 0.5
    wanted = start + (torch.arange(target, device=geometry.device)[:, None] + 0.5) * length / target
    gap = (centres - wanted).abs() / (length / target).clamp(min=1)
    weights = torch.where(gap < 1, (1.5 * gap - 2.5) * gap * gap + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2)
    weights = weights * ((gap < 2) & (centres > first) & (centres < end))
    return weights / weights.sum(-1, keepdim=True)

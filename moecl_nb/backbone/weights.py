"""Finding OpenAI's CLIP weights and loading them into open_clip's model."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from moecl_nb.errors import InputError, MissingError, unknown
from moecl_nb.files import digest

ARCHITECTURES = {"ViT-B-32": "ViT-B-32-quickgelu", "ViT-B-16": "ViT-B-16-quickgelu", "RN50": "RN50-quickgelu"}
WEIGHTS, CONFIG = "open_clip_model.safetensors", "open_clip_config.json"


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if name.split(":")[0] not in present:
        raise unknown("device", name, ["auto", *present])
    if not present[name.split(":")[0]]:
        raise InputError(f"This machine has no {name} device. Use device=auto.")
    return torch.device(name)


def backbone_id(backbone: str) -> str:
    """A name for the weights: the architecture and tag, or a digest of a folder's contents."""
    name = backbone.replace("/", "-").removesuffix("-quickgelu")  # ViT-B/32 is ViT-B-32
    if name in ARCHITECTURES:
        return f"{ARCHITECTURES[name]}/openai"
    files = [Path(backbone, WEIGHTS), Path(backbone, CONFIG)]
    if not all(file.is_file() for file in files):
        raise InputError(f"{unknown('backbone', backbone, ARCHITECTURES)} A folder needs {WEIGHTS} and {CONFIG}.")
    return digest("".join(_file_digest(file.resolve(), file.stat().st_mtime_ns) for file in files))


@cache
def _file_digest(file: Path, _modified: int) -> str:
    return digest(file.read_bytes())


def download(repository: str, filename: str) -> str:
    """The copy on disk if there is one, so that cached weights never wait on the network."""
    with suppress(FileNotFoundError):
        return hf_hub_download(repository, filename, local_files_only=True)
    try:
        return hf_hub_download(repository, filename)
    except Exception as error:
        raise MissingError(
            f"The weights {repository} are not on disk and did not download ({type(error).__name__}). Connect to "
            f"huggingface.co once, or copy them from another machine's Hugging Face cache."
        ) from error


def load_clip(backbone: str) -> Any:
    """open_clip's model, frozen. It is built empty and the weights are mapped in, which takes no time."""
    import open_clip

    architecture, _, tag = backbone_id(backbone).partition("/")
    if tag:
        config = open_clip.get_model_config(architecture)
        weights = download(open_clip.get_pretrained_cfg(architecture, tag)["hf_hub"].rstrip("/"), WEIGHTS)
    else:
        config = json.loads(Path(backbone, CONFIG).read_text(encoding="utf-8"))["model_cfg"]
        weights = str(Path(backbone, WEIGHTS))
    if not config.get("quick_gelu"):
        raise InputError(f"{backbone} is not a CLIP of OpenAI's design: its {CONFIG} must set quick_gelu.")
    with torch.device("meta"):
        model = open_clip.CLIP(**config)
    model.load_state_dict(load_file(weights), assign=True)
    return model.float().eval().requires_grad_(False)

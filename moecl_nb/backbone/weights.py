"""What a backbone's name means, and its weights in open_clip's model or timm's."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError

from moecl_nb.backbone.plain import departures
from moecl_nb.errors import InputError, MissingError, unknown
from moecl_nb.files import digest

IN21K = {  # timm's, with no text tower
    "ViT-B-16-in21k": "vit_base_patch16_224/augreg_in21k",
    "ViT-S-16-in21k": "vit_small_patch16_224/augreg_in21k",
}
# These resolve without importing open_clip, which takes seconds.
SHORT_NAMES = {name: f"{name}-quickgelu/openai" for name in ("ViT-B-32", "ViT-B-16", "RN50")} | IN21K
WEIGHTS, PICKLED, CONFIG = "open_clip_model.safetensors", "open_clip_pytorch_model.bin", "open_clip_config.json"
AS_OPENAI = "#as-openai"  # after a folder: OpenAI's preprocessing and tokeniser, whatever its configuration says


@dataclass(frozen=True)
class Weights:
    id: str  # the architecture and tag, or a digest of a folder's contents
    source: tuple[str, str] | Path = field(compare=False)  # a repository and its file, or a file on disk
    config: dict[str, Any] = field(compare=False, default_factory=dict)  # open_clip's model_cfg
    preprocess: dict[str, Any] = field(compare=False, default_factory=dict)  # where it differs from OpenAI's

    @property
    def reads_text(self) -> bool:
        return self.id not in IN21K.values()

    @property
    def cleaning(self) -> dict[str, str]:
        """The tokeniser's arguments."""
        return self.config.get("text_cfg", {}).get("tokenizer_kwargs") or {}

    def skeleton(self) -> Any:
        """The model, with no memory behind its tensors."""
        import open_clip
        import timm

        with torch.device("meta"):
            if not self.reads_text:
                return timm.create_model(self.id.replace("/", "."))
            model = open_clip.CLIP(**{key: value for key, value in self.config.items() if key != "custom_text"})
        model.attn_mask = torch.full_like(model.attn_mask, -torch.inf, device="cpu").triu(1)  # not among the weights
        return model

    def load(self) -> Any:
        """The weights are mapped into the skeleton, which takes no time."""
        from open_clip.factory import load_state_dict

        file, model = self.source if isinstance(self.source, Path) else download(*self.source), self.skeleton()
        try:
            model.load_state_dict(load_state_dict(str(file)), assign=True)
        except (RuntimeError, SafetensorError, UnpicklingError, EOFError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{file} is damaged, or does not fit its configuration. Replace it. {cause}") from None
        return model

    def stand_in(self) -> Any:
        """Random weights, for timing. All tensors of one shape share their memory."""
        model, generator = self.skeleton(), torch.Generator().manual_seed(0)
        drawn = cache(lambda shape: torch.empty(shape).uniform_(-0.03, 0.03, generator=generator))
        weights = {name: drawn(tensor.shape) for name, tensor in model.state_dict().items()}
        weights |= {name: torch.ones_like(weights[name]) for name in weights if name.endswith("running_var")}
        model.load_state_dict(weights, assign=True)
        return model


def backbone_id(backbone: str) -> str:
    return _short(backbone) or find_weights(backbone).id


def _short(backbone: str) -> str | None:
    return SHORT_NAMES.get(backbone.replace("/", "-").removesuffix("-quickgelu"))  # ViT-B/32 is ViT-B-32


def find_weights(backbone: str) -> Weights:
    """Nothing is downloaded."""
    if (name := _short(backbone) or backbone) in IN21K.values():
        return Weights(name, (f"timm/{name.replace('/', '.')}", "model.safetensors"))
    folder = Path(name.removesuffix(AS_OPENAI))
    return _in_folder(folder, name.endswith(AS_OPENAI)) if (folder / CONFIG).is_file() else _named(name)


def as_stored(backbone: str, stored_id: str) -> str:
    """The name that opens a stored model on this backbone. 0.2.0 read every folder as OpenAI's, and refused fewer."""
    with suppress(InputError):
        if backbone_id(backbone) == stored_id:
            return backbone
    is_old = Path(backbone, CONFIG).is_file() and backbone_id(backbone + AS_OPENAI) == stored_id
    return backbone + AS_OPENAI * is_old


@cache
def _named(backbone: str) -> Weights:
    import open_clip

    name, _, tag = re.sub(r"/(?=\d)", "-", backbone).replace(":", "/").partition("/")
    if name not in open_clip.list_models():
        trained = dict.fromkeys(name.removesuffix("-quickgelu") for name, _ in open_clip.list_pretrained())
        usable = [*(name for name in trained if not departures(open_clip.get_model_config(name), {})), *IN21K]
        raise InputError(f"{unknown('backbone', backbone, usable)} A folder needs {WEIGHTS} and {CONFIG}.")
    _refuse_unless_plain(name, open_clip.get_model_config(name), {})
    tag = tag.lower().replace("-", "_")
    if not (entry := open_clip.get_pretrained_cfg(name, tag or "openai")):
        names = [f"{name}/{own}" for own in open_clip.list_pretrained_tags_by_model(name)]
        if not names:
            raise InputError(f"open_clip has no weights for {name}. Give a folder with {WEIGHTS} and {CONFIG}.")
        if not tag:
            raise InputError(f"{name} alone means OpenAI's weights, and it has none. Choose from: {', '.join(names)}.")
        raise unknown("backbone", backbone, names)
    name = name.removesuffix("-quickgelu") + "-quickgelu" * entry.get("quick_gelu", False)  # as it was trained
    source = entry["hf_hub"].rstrip("/"), WEIGHTS
    return Weights(f"{name}/{tag or 'openai'}", source, open_clip.get_model_config(name), _unusual(entry))


def _in_folder(folder: Path, as_openai: bool) -> Weights:
    try:
        described = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        config, preprocess = described["model_cfg"], _unusual(described.get("preprocess_cfg") or {})
        if as_openai:
            config["text_cfg"]["tokenizer_kwargs"], preprocess = None, {}
        else:
            _refuse_unless_plain(str(folder), config, preprocess)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / CONFIG} must be JSON with open_clip's model_cfg: {error!r}.") from None
    if not (files := [folder / name for name in (WEIGHTS, PICKLED) if (folder / name).is_file()]):
        raise InputError(f"{folder} has no weights. It needs {WEIGHTS} or {PICKLED}.")
    contents = "".join(_file_digest(file.resolve(), file.stat().st_mtime_ns) for file in (files[0], folder / CONFIG))
    own = bool(preprocess or config["text_cfg"].get("tokenizer_kwargs"))
    return Weights(digest(contents + " preprocessed" * own), files[0], config, preprocess)


def _refuse_unless_plain(name: str, config: dict[str, Any], preprocess: dict[str, Any]) -> None:
    if found := departures(config, preprocess):
        raise InputError(
            f"{name} is not a plain CLIP: it has {', '.join(found[:4])}. Choose one whose towers are both open_clip's "
            "plain transformers, such as ViT-L-14 or ViT-B-32/laion2b_s34b_b79k."
        )


def _unusual(preprocess: dict[str, Any]) -> dict[str, Any]:
    """As in open_clip, the size is the model's whatever this says."""
    from open_clip.transform import PreprocessCfg

    usual = vars(PreprocessCfg())
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in preprocess.items()}
    return {key: given[key] for key in usual if key != "size" and given.get(key) not in (None, usual[key])}


@cache
def _file_digest(file: Path, _modified: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:32]


def hub_file(backbone: str) -> tuple[str, str] | None:
    """The repository and file of a named backbone's weights."""
    return None if isinstance(source := find_weights(backbone).source, Path) else source


def forms(filename: str) -> list[str]:
    """Some of open_clip's repositories have no safetensors. Their pickle is read with `weights_only`."""
    return [WEIGHTS, PICKLED] if filename == WEIGHTS else [filename]


def download(repository: str, filename: str) -> str:
    """The copy on disk if there is one, so that cached weights never wait on the network."""
    for on_disk, form in product([True, False], forms(filename)):
        try:
            return hf_hub_download(repository, form, local_files_only=on_disk)
        except Exception as error:
            failure = error
            if isinstance(error, FileNotFoundError) and not on_disk:  # the hub is out of reach
                break
    raise MissingError(
        f"The weights {repository} are not on disk and did not download ({type(failure).__name__}). Connect to "
        f"huggingface.co once, or copy them from another machine's Hugging Face cache."
    ) from failure

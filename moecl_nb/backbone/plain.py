"""Which of open_clip's configurations the cut towers compute exactly. A key that is not known here is refused."""

from dataclasses import asdict
from typing import Any

# Keys that may have any value. Every other must have open_clip's default.
SIZES = {"layers", "width", "mlp_ratio"}
EITHER_TOWER = SIZES | {"act_kwargs", "final_ln_after_pool"}
IMAGE = EITHER_TOWER | {"head_width", "patch_size", "image_size", "patch_dropout", "no_ln_pre", "pos_embed_type"}
TEXT = EITHER_TOWER | {"heads", "context_length"}
MODEL = {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu", "init_logit_scale", "output_dict"}
NESTED = {"norm_kwargs": {"eps"}, "tokenizer_kwargs": {"clean"}}
RN50 = [3, 4, 6, 3]  # the one ResNet: Appendix D.7 uses it
CHOICES = {
    "mode": ["RGB"],
    "interpolation": ["bicubic", "bilinear", "random"],
    "resize_mode": ["shortest", "squash", "longest"],
}


def departures(config: dict[str, Any], preprocess: dict[str, Any]) -> list[str]:
    """What sets a model apart from a plain CLIP, as key=value."""
    from open_clip import CLIPTextCfg, CLIPVisionCfg

    found = _changed(config, MODEL, {"custom_text": False, "nonscalar_logit_scale": False})
    found |= {key: None for key in ("embed_dim", "vision_cfg", "text_cfg") if key not in config}
    image, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    found |= _changed(image, IMAGE, asdict(CLIPVisionCfg())) | _changed(text, TEXT, asdict(CLIPTextCfg()))
    if isinstance(layers := image.get("layers"), list) and layers != RN50:
        found["layers"] = layers
    if isinstance(size := image.get("image_size"), list) and len(set(size)) > 1:
        found["image_size"] = size
    found |= {key: value for key, value in preprocess.items() if value not in CHOICES.get(key, [value])}
    found |= {key: value for key, value in preprocess.items() if isinstance(value, tuple) and len(value) != 3}
    return [key if isinstance(value, dict) else f"{key}={value}" for key, value in found.items()]


def _changed(config: dict[str, Any], free: set[str], defaults: dict[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in config.items() if key not in free and value != defaults.get(key)}
    return {key: value for key, value in changed.items() if key not in NESTED or value.keys() - NESTED[key]}

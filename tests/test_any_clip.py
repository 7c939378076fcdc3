"""Any plain CLIP of open_clip's, against its own forward pass, preprocessing and tokeniser, and against peft."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from conftest import TASKS, swatches
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file

from moecl_nb import ExpertMixture
from moecl_nb.backbone import weights
from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.weights import CONFIG, PICKLED, WEIGHTS, backbone_id, find_weights
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError
from moecl_nb.method.expert import Expert
from moecl_nb.runs.methods import learner_class
from moecl_nb.settings import METHODS, Settings

PROMPTS = ["A Cat.", "a much longer photo of a pickup_truck!", "dog"]
EXACT = {"device": "cpu", "precision": "float32"}
NORM_AND_TANH = {"norm_kwargs": {"eps": 1e-2}, "act_kwargs": {"approximate": "tanh"}}
SHAPES = {
    "gelu": {},
    "like ViT-L-14": {"quick_gelu": True, "image": {"layers": 24, "patch_size": 14, "image_size": 42}},
    "like ViT-g-14": {"image": {"head_width": 8, "mlp_ratio": 4.3637}, "text": {"layers": 5, "mlp_ratio": 3}},
    "no first norm": {"image": {"no_ln_pre": True, "final_ln_after_pool": True, "patch_dropout": 0.5}},
    "fixed positions": {"image": {"pos_embed_type": "sin_cos_2d", "image_size": [40, 40]}},
    "own norm and activation": {"image": NORM_AND_TANH, "text": NORM_AND_TANH},
    "own tokeniser": {"text": {"context_length": 16, "tokenizer_kwargs": {"clean": "canonicalize"}}},
    "defaults spelt out": {"custom_text": False, "image": {"pool_type": "tok"}, "text": {"ls_init_value": None}},
}


def described(folder, image=None, text=None, preprocess=None, **model):
    model["vision_cfg"] = {"image_size": 32, "layers": 3, "width": 32, "patch_size": 16, "head_width": 16} | (
        image or {}
    )
    model["text_cfg"] = {"width": 8, "heads": 2, "layers": 2} | (text or {})
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"model_cfg": {"embed_dim": 12} | model, "preprocess_cfg": preprocess}))
    return str(folder)


def random_clip(folder, **shape):
    """Weights large enough for the wrong activation to show."""
    torch.manual_seed(0)
    state = open_clip.create_model(f"local-dir:{described(folder, **shape)}").state_dict()
    save_file({name: own + 0.2 * torch.randn_like(own) for name, own in state.items()}, folder / WEIGHTS)
    return str(folder)


def photos():
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    return [coarse.resize(size) for size in [(32, 32), (20, 50), (121, 67)]]


@pytest.mark.parametrize("shape", SHAPES)
def test_towers_and_lora_experts_equal_open_clip_and_peft(tmp_path, shape):
    folder = random_clip(tmp_path / "clip", **SHAPES[shape])
    model, tokens = open_clip.create_model(f"local-dir:{folder}").eval(), open_clip.get_tokenizer(f"local-dir:{folder}")
    pixels, tokens = torch.randn(3, 3, *model.visual.image_size), tokens(PROMPTS)

    @torch.no_grad()
    def compare(backbone, expert=None):
        image, text = (expert.image, expert.text) if expert else (None, None)
        ours = (
            backbone.image.top(backbone.image.trunk(pixels), image),
            backbone.text.top(backbone.prompts(PROMPTS), text),
        )
        torch.testing.assert_close(ours, (model.encode_image(pixels), model.encode_text(tokens)), atol=5e-5, rtol=1e-4)
        return ours

    for depth in (1, 2, len(model.visual.transformer.resblocks)):
        backbone = Backbone(settings := Settings(backbone=folder, depth=depth, **EXACT))
        frozen = compare(backbone)
        compare(backbone, Expert(backbone, settings))

    learner = ExpertMixture("moe", backbone=folder, depth=depth, iterations=3, lr=0.01, rank=2, **EXACT)
    expert = learner.partial_fit(*swatches(TASKS[0], 2)).members_[0].expert
    (tmp_path / "adapter_config.json").write_bytes(expert.peft_config())
    save_file(expert.tensors(), tmp_path / "adapter_model.safetensors")
    PeftModel.from_pretrained(model, tmp_path).eval()
    trained = compare(learner.encoder, expert)
    assert all((after - before).abs().max() > 1e-3 for after, before in zip(trained, frozen, strict=True))


@pytest.mark.parametrize(
    "preprocess",
    [
        {"mean": [0.5, 0.4, 0.3], "std": 0.5, "size": 224},
        {"resize_mode": "squash"},
        {"interpolation": "bilinear"},
        {"resize_mode": "longest", "fill_color": 128},
    ],
)
@torch.no_grad()
def test_a_folder_has_its_own_preprocessing(tmp_path, preprocess):
    folder = random_clip(tmp_path / "clip", preprocess=preprocess)
    model, _, prepare = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    expected = model.eval().encode_image(torch.stack(list(map(prepare, photos()))))
    ours = Inputs(Backbone(Settings(backbone=folder, **EXACT)), photos()).frozen
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_a_name_has_its_own_preprocessing():
    for name, tag in [("ViT-L-14", "laion2b_s32b_b82k"), ("ViT-H-14-378", "dfn5b")]:
        entry, backbone = open_clip.get_pretrained_cfg(name, tag), Settings(backbone=f"{name}/{tag}", device="cpu")
        size, own = open_clip.get_model_config(name)["vision_cfg"]["image_size"], ("mean", "std", "resize_mode")
        prepare = open_clip.image_transform(size, False, **{key: entry[key] for key in own})
        transform, image = Backbone(backbone, stand_in=True).transform(), photos()[2]
        assert (transform([transform.decode(image)])[0] - prepare(image)).abs().mean() < 5e-4


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ViT-B-32", "ViT-B/32", "ViT-B-32:openai", "ViT-B/32/OpenAI"], "ViT-B-32-quickgelu/openai"),
        (["RN50", "RN50/openai"], "RN50-quickgelu/openai"),
        (["ViT-B-16-in21k"], "vit_base_patch16_224/augreg_in21k"),
        (["ViT-L-14", "ViT-L/14", "ViT-L-14-quickgelu"], "ViT-L-14-quickgelu/openai"),
        (["ViT-B-32:laion2b_s34b_b79k", "ViT-B/32:laion2B-s34B-b79K"], "ViT-B-32/laion2b_s34b_b79k"),
        (["ViT-B-32/laion400m_e32"], "ViT-B-32-quickgelu/laion400m_e32"),
    ],
)
def test_every_spelling_has_one_id(names, expected):
    assert {backbone_id(name) for name in [*names, expected]} == {expected}


def test_every_model_of_open_clips_is_plain_or_refused():
    accepted = set()
    for name, tag in open_clip.list_pretrained():
        try:
            found = find_weights(f"{name}/{tag}")
        except InputError as error:
            assert str(error).startswith(f"{name} is not a plain CLIP")
            continue
        assert found.config.get("quick_gelu") == open_clip.get_pretrained_cfg(name, tag).get("quick_gelu")
        assert found.source[0].count("/") == 1
        accepted.add(name.removesuffix("-quickgelu").removeprefix("ViT-"))
    sizes = "B-32 B-32-256 B-16 B-16-plus-240 L-14 L-14-336 H-14 H-14-378 g-14 bigG-14"
    assert accepted == {"RN50", *sizes.split()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "ViT-B-16-SigLIP/webli"}, "ViT-B-16-SigLIP is not a plain CLIP"),
        ({"backbone": "RN101"}, "RN101 is not a plain CLIP"),
        ({"backbone": "ViT-H-14"}, "OpenAI's weights.*ViT-H-14/laion2b_s32b_b79k"),
        ({"backbone": "ViT-S-16"}, "no weights for ViT-S-16"),
        ({"backbone": "ViT-B-32/laion2b_s34b_b79"}, "Did you mean 'ViT-B-32/laion2b_s34b_b79k'"),
        ({"backbone": "ViT-B-32-quickgelu/laion2b_s34b_b79k"}, "Unknown backbone"),
        ({"backbone": "ViT-L-14", "depth": 25}, "depth=25.*24 blocks"),
        ({"backbone": "ViT-L-14", "text_depth": 13}, "text_depth=13.*12 blocks"),
        ({"backbone": "RN50", "depth": 13}, "depth=13.*12 blocks"),
    ],
)
def test_refusals_come_before_any_download(monkeypatch, settings, message):
    monkeypatch.setattr(weights, "download", pytest.fail)
    with pytest.raises(InputError, match=message):
        Backbone(Settings(**settings))


@pytest.mark.parametrize(
    ("where", "key", "value"),
    [
        ("image", "pool_type", "avg"),
        ("image", "ls_init_value", 1e-4),
        ("image", "qk_norm", True),
        ("image", "timm_model_name", "vit_base_patch16_siglip_224"),
        ("image", "image_size", [32, 48]),
        ("image", "norm_kwargs", {"bias": False}),
        ("image", "from_a_later_open_clip", 1),
        ("text", "no_causal_mask", True),
        ("text", "proj_bias", True),
        ("text", "hf_tokenizer_name", "bert-base-uncased"),
        ("text", "vocab_size", 32000),
        ("preprocess", "interpolation", "lanczos"),
        ("preprocess", "mean", [0.5, 0.5]),
        (None, "init_logit_bias", -10),
        (None, "custom_text", True),
    ],
)
def test_a_folder_is_refused_by_its_key(tmp_path, where, key, value):
    with pytest.raises(InputError, match=f"not a plain CLIP: it has {key}"):
        backbone_id(described(tmp_path, **{where: {key: value}} if where else {key: value}))


def test_a_damaged_folder_says_what_is_wrong(tmp_path):
    folder = random_clip(tmp_path)
    for damage, message in [
        (lambda: described(tmp_path, image={"layers": 4}), "does not fit"),
        (lambda: (tmp_path / WEIGHTS).write_bytes(b"half a download"), "is damaged"),
        ((tmp_path / WEIGHTS).unlink, "has no weights"),
        (lambda: (tmp_path / CONFIG).write_text("{"), "must be JSON"),
    ]:
        damage()
        with pytest.raises(InputError, match=message):
            Backbone(Settings(backbone=folder))


def test_a_repository_without_safetensors_gives_its_pickle(tmp_path, monkeypatch):
    state = load_file(Path(random_clip(tmp_path), WEIGHTS))
    torch.save({f"module.{name}": tensor.half() for name, tensor in state.items()}, tmp_path / PICKLED)

    def hub(repository, filename, local_files_only):
        if local_files_only or filename != PICKLED:
            raise FileNotFoundError if local_files_only else EntryNotFoundError(filename)
        return tmp_path / filename

    monkeypatch.setattr(weights, "hf_hub_download", hub)
    model = weights.Weights("", ("some/clip", WEIGHTS), find_weights(str(tmp_path)).config).load()
    assert torch.equal(model.visual.proj, state["visual.proj"].half())


@pytest.fixture(scope="module")
def deep_gelu(tmp_path_factory):
    return random_clip(tmp_path_factory.mktemp("deep"), image={"layers": 24})


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_24_gelu_blocks(deep_gelu, method):
    model = learner_class(method)(method, backbone=deep_gelu, depth=14, iterations=2, rank=4, memory=4, device="cpu")
    model.reference_data = Task.of(*swatches(TASKS[2], 2))
    for task in TASKS[:2]:
        model.partial_fit(*swatches(task, 2))
    np.testing.assert_allclose(model.predict_proba(photos()).sum(axis=1), 1)
    assert len(model.encoder.image.blocks) == (14 if "depth" in model.reads else 1)

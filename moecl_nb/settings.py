"""One settings type for the API, the command line, the notebooks and the keys of run records."""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from moecl_nb.errors import InputError, unknown

RECIPES = tomllib.loads(Path(__file__).with_name("recipes.toml").read_text(encoding="utf-8"))
PROFILES = list(RECIPES["profiles"])
FULL_DATA = ("overnight", "paper")  # the profiles that use every image, and the published prompts
METHODS = list(RECIPES["methods"])


def _setting(default: Any, meaning: str, **bounds: Any) -> Any:
    return Field(default, description=meaning, **bounds)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: str = _setting("moe", "The learner, and the recipe that fills in the other settings")
    profile: str = _setting("laptop", "demo, laptop, overnight or paper")
    seed: int = _setting(0, "Seeds initial weights, batches and crops; never the class order", ge=0)
    device: str = _setting("auto", "auto, cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "Of the image tower's products; auto takes bfloat16 where it is faster"
    )

    backbone: str = _setting("ViT-B-32", "Such as ViT-B-16, ViT-L-14 or ViT-B-32/laion2b_s34b_b79k, or a folder")
    depth: int = _setting(1, "Experts adapt this many top blocks", ge=1)
    text_depth: int | None = _setting(None, "The same for the text tower; none follows depth", ge=1)
    transform: Literal["clip", "isl", "dia"] = _setting("clip", "CLIP's preprocessing, ISL's for BREEDS, or DIA's")
    augment: bool = _setting(False, "Train on random crops; this bypasses the trunk cache")

    shots: int | None = _setting(None, "Training images per class; none takes all", ge=1)
    test_shots: int | None = _setting(None, "Test images per class; none takes all", ge=1)
    validation: bool = _setting(False, "Score on a held-out quarter of the training images, for tuning")
    stop_after: int | None = _setting(None, "Run and score only this many tasks of the stream; none runs all", ge=1)
    order_seed: int | None = _setting(None, "Shuffles the classes; none keeps the benchmark's order", ge=0, lt=2**32)
    template: str | None = _setting(None, "A prompt with {} for the class name; none takes the benchmark's")

    adapter: Literal["lora", "bottleneck"] = _setting("lora", "What an expert is made of")
    rank: int = _setting(12, "LoRA's rank, the bottleneck's width, or rail's random features", ge=1, le=20_000)
    lr: float = _setting(1e-3, "The peak learning rate", gt=0)
    domain_lr: bool = _setting(False, "Scale lr for each X-TAIL domain, as the authors do")
    batch_size: int = _setting(128, "Images per training step", ge=1)
    iterations: int | None = _setting(None, "Training steps per task; none counts epochs", ge=1)
    epochs: int = _setting(1, "Passes over a task, when iterations is none", ge=1)
    warmup: int = _setting(30, "Steps of linear warm-up before the cosine decay", ge=0)
    smoothing: float = _setting(0.0, "Label smoothing", ge=0, lt=1)
    balance: bool = _setting(False, "Make an expert's loss count large and small classes alike")

    percentile: float = _setting(90.0, "An expert flags confidences from this percentile up", ge=0, le=100)
    flag: Literal["confident", "confident-wrong", "random"] = _setting("confident", "What an earlier expert flags")
    tau_lb: float = _setting(0.8, "Temperature of flagged images (Eq. 4)", gt=0)
    tau_ub: float = _setting(1.0, "Temperature of the other images", gt=0)
    temperature: Literal["loss", "logit"] = _setting("loss", "Divide the loss by tau, or the logits")
    order: Literal["mixed", "two-phase"] = _setting("mixed", "Mix flagged images in, or train on them last")
    flagged_lr: Literal["peak", "cosine"] = _setting("peak", "Phase two's rate: the peak, or one long cosine")

    covariance: Literal["ledoit-wolf", "ridge"] = _setting("ledoit-wolf", "How covariances are regularised")
    ridge: float = _setting(1e-6, "Added to the diagonal by covariance=ridge and by rail", gt=0)
    gaussians: Literal["task", "class"] = _setting("task", "One Gaussian per task (Eq. 7), or per class")
    zeta: float | None = _setting(0.01, "Sharpness of the weights (Eq. 8); none weighs experts alike", gt=0)
    fallback: Literal["softmax", "distance"] = _setting(
        "softmax", "Frozen CLIP answers for unlearned classes by the authors' rule, or by distance, after Appendix G"
    )

    statistics: Literal["frozen", "experts"] | None = _setting(
        None, "Frozen CLIP's class statistics replace Eq. 8, alone or with the experts' votes (moe-plus)"
    )
    blocks: Literal["upper", "last"] = _setting("upper", "What those statistics read: several blocks, or the last")
    consulted: int | None = _setting(3, "Experts that moe-plus runs for an image; none runs all", ge=1)

    shrinkage: float = _setting(0.1, "How far lda shrinks its covariance towards a sphere", gt=0, le=1)
    memory: int = _setting(2000, "Images kept by icarl, proof and clap4clip", ge=1)
    experts: int = _setting(2, "Adapters per block in moe-adapters", ge=2)
    distillation: float = _setting(5.0, "Weight of the teacher in lwf, lwf-vr, icarl, zscl and dia", ge=0)
    consolidation: float = _setting(0.0, "Weight of zscl's pull towards a task's starting weights", ge=0)
    reference: str = _setting("auto", "zscl's reference data: a dataset, or a folder of captioned images")
    placement: Literal["mlp", "mhsa", "mix", "off"] = _setting(
        "mlp", "dia's adapters: beside the MLP, beside Q, K and V, at all four, or nowhere"
    )
    adapter_lr: float | None = _setting(
        None, "For short runs of dia: Adam trains the adapters at this rate, against fixed class means", gt=0
    )
    alignment: Literal["pfr", "sdc", "ldc"] = _setting("pfr", "How dia makes features of old classes")
    margin: float = _setting(0.0, "Taken off the true class's cosine in dia's loss", ge=0, lt=1)
    patches: int | None = _setting(None, "Patches that dia draws for each step's distillation; none takes all", ge=1)

    @field_validator("template")
    @classmethod
    def _has_a_slot(cls, template: str | None) -> str | None:
        if template is not None and "{}" not in template:
            raise ValueError("it needs {} where the class name goes")
        return template

    @classmethod
    def resolve(cls, method: str, profile: str, tags: tuple[str, ...] = (), /, **overrides: Any) -> Self:
        """Layer the method's recipe, then the profile, then `overrides`; see recipes.toml for `tags`."""
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        if misspelt := sorted(overrides.keys() - cls.model_fields.keys()):
            raise unknown("setting", misspelt[0], cls.model_fields)
        if clash := sorted(overrides.keys() & {"method", "profile"}):
            raise InputError(f"The {clash[0]} has an option of its own; it cannot be set among the settings.")
        recipe, chosen = RECIPES["methods"][method], RECIPES["profiles"][profile]
        conditions = {method, recipe.get("family"), profile, *tags}
        conditions.add(f"depth-{(_layer(chosen, conditions) | overrides).get('depth', 1)}")
        parents = RECIPES["families"].get(recipe.get("family"), {}), RECIPES["profiles"].get(chosen.get("extends"), {})
        values: dict[str, Any] = {}
        for table in (parents[0], recipe, parents[1], chosen):
            values |= _layer(table, conditions)
        values = {key: value for key, value in values.items() if key not in ("family", "extends")} | overrides
        values = {key: None if str(value).lower() == "none" else value for key, value in values.items()}
        try:
            return cls(method=method, profile=profile, **values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"Bad setting {problem['loc'][0]}={problem['input']!r}: {problem['msg']}.") from None


def _layer(table: dict[str, Any], conditions: set[str]) -> dict[str, Any]:
    """A table's own values, then those of each sub-table whose name is one of the conditions."""
    values = {key: value for key, value in table.items() if not isinstance(value, dict)}
    for name, nested in table.items():
        if isinstance(nested, dict) and name in conditions:
            values |= _layer(nested, conditions)
    return values

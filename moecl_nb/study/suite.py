"""What each part of the study runs on at each profile."""

from moecl_nb.study.published import NUMBERS

OURS = ["moe-released", "moe", "moe-plus"]
SEEDS = {"demo": 1, "laptop": 3, "overnight": 3, "paper": 3}

_CIL = ["cifar100 10", "cifar100 20", "cifar100 50", "tiny-imagenet 5", "tiny-imagenet 10", "tiny-imagenet 20"]
_BREEDS = ["entity13 5", "entity13 10", "entity13 13", "entity30 4", "entity30 8", "entity30 15"]
_UNTOUCHED = ["cub200 10", "flowers102 10", "stanford-cars 10", "caltech101 10"]
_DIA, _LARGE = ["cifar100 10", "cub200 10"], ["imagenet-r 10", "imagenet-a 10"]
STREAMS = {  # a benchmark and its steps
    "cil": {"demo": ["digits 5"], "laptop": _CIL, "paper": [*_CIL, "imagenet-r 10"]},
    "subpopulation": {
        "demo": ["digits-parity 3", "digits-parity 6"],
        "laptop": ["tiny-entity 4", "tiny-entity 6"],
        "paper": _BREEDS,
    },
    "cross-domain": {"demo": ["digits-styles 3"], "laptop": ["xtail-sample 10"], "paper": ["xtail 11"]},
    "ablation": {"demo": ["digits 5"], "laptop": ["cifar100 10"], "paper": ["cifar100 10"]},
    "untouched": {"demo": [], "laptop": _UNTOUCHED, "paper": _UNTOUCHED},
    "second": {"demo": [], "laptop": ["tiny-imagenet 5"], "paper": ["tiny-imagenet 5"]},
    "dia": {"demo": ["digits 5"], "laptop": _DIA, "paper": [*_DIA, *_LARGE]},
}
STREAMS = {part: streams | {"overnight": streams["paper"]} for part, streams in STREAMS.items()}
IF_SUPPLIED = {("dia", "laptop"): _LARGE}  # run when they are in the data folder, and never downloaded

_MODELS = {"digits": "cifar100 10", "digits-parity": "entity13 5", "tiny-entity": "entity13 5"}
_MODELS |= {"digits-styles": "xtail 11", "xtail-sample": "xtail 11"}


def rivals(stream: str) -> list[str]:
    """The baselines that the paper reports on this stream, or on the one that it stands in for; and lda."""
    benchmark = stream.rsplit(" ", 1)[0]
    reported = NUMBERS.get(stream) or NUMBERS[_MODELS.get(benchmark, "cifar100 20")]
    return [name for name in [*reported, "lda"] if name not in ("zero-shot", "moe-released", "UCIR", "DyTox")]

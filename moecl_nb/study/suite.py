"""What each part of the study runs on at each profile."""

from pathlib import Path

from moecl_nb.data import catalogue
from moecl_nb.study.published import NUMBERS

OURS = ["moe-released", "moe", "moe-plus"]
SEEDS = {"demo": 1, "laptop": 3, "overnight": 3, "paper": 3}
DEMO, DIGITS = "cifar100-sample 5", "digits 5"

_CIL = ["cifar100 10", "cifar100 20", "cifar100 50", "tiny-imagenet 5", "tiny-imagenet 10", "tiny-imagenet 20"]
_BREEDS = ["entity13 5", "entity13 10", "entity13 13", "entity30 4", "entity30 8", "entity30 15"]
_UNTOUCHED = ["cub200 10", "flowers102 10", "stanford-cars 10", "caltech101 10"]
_DIA = ["cifar100 10", "cub200 10", "imagenet-r 10", "imagenet-a 10"]
STREAMS = {  # a benchmark and its steps
    "cil": {"demo": [DEMO], "laptop": _CIL, "paper": [*_CIL, "imagenet-r 10"]},
    "subpopulation": {
        "demo": ["digits-parity 3", "digits-parity 6"],
        "laptop": ["tiny-entity 4", "tiny-entity 6"],
        "paper": _BREEDS,
    },
    "cross-domain": {"demo": ["digits-styles 3"], "laptop": ["xtail-sample 10"], "paper": ["xtail 11"]},
    "ablation": {"demo": [DEMO], "laptop": ["cifar100 10"], "paper": ["cifar100 10"]},
    "untouched": {"demo": [], "laptop": _UNTOUCHED, "paper": _UNTOUCHED},
    "second": {"demo": [], "laptop": ["tiny-imagenet 5"], "paper": ["tiny-imagenet 5"]},
    "dia": {"demo": [DEMO], "laptop": ["cifar100 10"], "paper": _DIA},
}
STREAMS = {part: streams | {"overnight": streams["paper"]} for part, streams in STREAMS.items()}
ON_DEMO_DATA = {part for part, streams in STREAMS.items() if DEMO in streams["demo"]}

_STANDS_FOR = {"digits": "cifar100 10", "cifar100-sample": "cifar100 10"}
_STANDS_FOR |= dict.fromkeys(["digits-parity", "tiny-entity"], "entity13 5")
_STANDS_FOR |= dict.fromkeys(["digits-parity 6", "tiny-entity 6"], "entity13 13")  # the uneven schedules
_STANDS_FOR |= dict.fromkeys(["digits-styles", "xtail-sample"], "xtail 11")


def on_digits(profile: str, data: str | Path | None) -> bool:
    """Whether this is the demo without its CIFAR-100. A notebook never downloads that; `reproduce` tries to."""
    return profile == "demo" and bool(catalogue.pending("cifar100", data, None, None))


def streams(part: str, profile: str, data: str | Path | None) -> list[str]:
    return [DIGITS if stream == DEMO and on_digits(profile, data) else stream for stream in STREAMS[part][profile]]


def published_as(stream: str) -> str | None:
    """The paper's stream that this one is, or stands in for."""
    return stream if stream in NUMBERS else _STANDS_FOR.get(stream) or _STANDS_FOR.get(stream.rsplit(" ", 1)[0])


def rivals(stream: str) -> list[str]:
    """The baselines that the paper reports on this stream, or on the one that it stands in for; and lda."""
    reported = NUMBERS[published_as(stream) or "cifar100 20"]
    return [name for name in [*reported, "lda"] if name not in ("zero-shot", "moe-released", "UCIR", "DyTox")]

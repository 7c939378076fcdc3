"""The paper's empirical claims, our effect for each with its interval, and the rule that gives a verdict."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moecl_nb.runs import metrics
from moecl_nb.study.published import NUMBERS

if TYPE_CHECKING:
    from moecl_nb.runs.record import Record

SMALL, ALIKE = 0.5, 1.0  # accuracy points
RULE = (
    "Each effect has a 95% paired bootstrap interval over seeds and test images. A claim of a gain holds if the "
    f"interval is above 0; otherwise it does not hold if the interval is below {SMALL} points (below 0, for effects "
    f"that are not accuracies). A claim of likeness holds if the interval is within ±{ALIKE:g} point, and does not "
    "hold if it is wholly outside. Anything else is inconclusive. A claim of several comparisons takes the verdict "
    "of its weakest, which is the one shown. Verdicts are for this profile: a null at depth 1 does not refute depth 12."
)
VERDICTS = ["does not hold", "inconclusive", "holds"]


class Effect(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


class Claim(NamedTuple):
    text: str
    published: str
    notebook: str
    rule: str = "gain"  # or "alike"
    unit: str = "points"

    def verdict(self, effect: Effect) -> str:
        if self.rule == "alike":
            holds, fails = effect.low > -ALIKE and effect.high < ALIKE, effect.low > ALIKE or effect.high < -ALIKE
        else:
            holds, fails = effect.low > 0, effect.high < (SMALL if self.unit == "points" else 0)
        return "holds" if holds else "does not hold" if fails else "inconclusive"

    def weakest(self, effects: Mapping[str, Effect]) -> str:
        def strength(name: str) -> tuple[int, float]:
            value = effects[name].value
            return VERDICTS.index(self.verdict(effects[name])), -abs(value) if self.rule == "alike" else value

        return min(effects, key=strength)


def _against_rivals(kind: str, title: str, benchmarks: tuple[str, ...], notebook: str) -> dict[str, Claim]:
    metric, gaps = metrics.HEADLINES[kind], dict[str, list[float]]()
    for name, rows in NUMBERS.items():
        for rival in rows if name.startswith(benchmarks) else []:
            if rival not in ("moe-released", "UCIR", "DyTox"):  # the last two do not use CLIP, and are not rerun
                gaps.setdefault(rival, []).append(rows["moe-released"][metric] - rows[rival][metric])
    return {
        f"{kind} {rival}": Claim(
            f"Beats {rival} on {title} ({metric.title()})",
            " to ".join(dict.fromkeys(f"{gap:+.1f}" for gap in (min(values), max(values)))),
            notebook,
        )
        for rival, values in gaps.items()
    }


CLAIMS = {
    "tau helps": Claim("Temperature helps: τ = 0.8 over τ = 1 (Last)", "+2.7", "05-ablations"),
    "tau peaks": Claim("Accuracy peaks at τ = 0.8 (Last)", "+0.9 over the next best", "05-ablations"),
    "md helps": Claim("Mahalanobis weights help CIL (Last)", "+2.1", "05-ablations"),
    "md leaves til": Claim("The weights leave TIL alone (true by construction)", "0.0", "05-ablations", "alike"),
    "task id": Claim("Temperature and weights together give the best task ID", "shown in Figure 7", "08-task-id"),
    "zeta peaks": Claim("Accuracy peaks at ζ = 0.01 (Last)", "+1.6 over the next best", "05-ablations"),
    "percentiles": Claim("Percentiles 80 to 95 are alike (Last)", "within 0.4", "05-ablations", "alike"),
    "per class": Claim("Per-class Gaussians add nothing (Last)", "-1.2", "05-ablations", "alike"),
    "router": Claim(
        "The distance is cheaper than a router",
        "131 times in time, 6.3 in memory",
        "05-ablations",
        unit="in log₂ of the ratio",
    ),
    "variance": Claim(
        "Temperature shrinks the tail of the predictive variance", "shown in Figure 8", "07-variance", unit="%"
    ),
    "gap": Claim(
        "The new expert is surer of flagged images than the last one (Eq. 6)", "above 0", "06-temperature", unit="%"
    ),
    "resnet": Claim("The lead over moe-adapters carries to a ResNet (Last)", "+9.4", "05-ablations"),
    "language": Claim("Language defeats the colour shortcut", "+50.6 over ResNet-50", "09-colorized-mnist"),
    **_against_rivals("cil", "CIL", ("cifar100", "tiny-imagenet", "imagenet-r"), "02-cil"),
    **_against_rivals("subpopulation", "subpopulations", ("entity",), "03-breeds"),
    **_against_rivals("cross-domain", "many domains", ("xtail",), "04-xtail"),
    "dia beats rapf": Claim("DIA beats rapf, on another backbone (Last)", "+11.3 on CIFAR-100", "13-dia"),
    "dia placement": Claim("DIA is better beside the MLP than the attention (Last)", "+0.5 to +4.4", "13-dia"),
    "dia rank": Claim("DIA's ranks 8 and 64 are alike (Last)", "-1.8 to +0.5", "13-dia", "alike"),
    "dia pfr": Claim("DIA's PFR beats SDC and LDC (Last)", "+1.7 to +3.9", "13-dia"),
}


def bootstrap(*values: Any, statistic: Callable[..., Any] = np.nanmean, draws: int = 1000) -> Effect:
    """Resample each axis of (seeds, images) or (class orders, seeds, images) arrays, all arrays in the same way."""
    arrays, rng = np.broadcast_arrays(*map(np.atleast_2d, values)), np.random.default_rng(0)
    resampled = []
    for _ in range(draws):
        drawn = np.ix_(*(rng.integers(length, size=length) for length in arrays[0].shape))
        resampled.append(statistic(*(array[drawn] for array in arrays)))
    return Effect(float(statistic(*arrays)), *map(float, np.nanpercentile(resampled, [2.5, 97.5])))


def contributions(record: "Record", metric: str | None = None) -> np.ndarray:
    """A number for each test image, whose mean is the metric. Every metric is linear in the accuracy matrix."""
    kind, steps, tasks = record.stream.kind, len(record.steps), record.stream.test_tasks
    unit_matrices = np.eye(steps * steps, dtype=np.float32).reshape(-1, steps, steps)
    weights = metrics.summarise(kind, unit_matrices, record.sizes)[metric or metrics.HEADLINES[kind]]
    return 100 * len(tasks) * ((weights.reshape(steps, steps) / record.sizes)[:, tasks] * record.correct).sum(axis=0)


def gain(
    ours: Sequence["Record"], theirs: Sequence["Record"], measure: Callable[["Record"], Any] = contributions
) -> Effect:
    """How far the first runs are above the second, seed by seed and image by image."""
    first, second = (np.array([measure(record) for record in side], float) for side in (ours, theirs))
    return bootstrap(first - (second if len(first) == len(second) else second.mean(axis=0)))

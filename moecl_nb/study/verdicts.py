"""The rule that gives each claim two answers, its direction and its size, and knows when a run can give neither."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from moecl_nb.runs.metrics import HEADLINES
from moecl_nb.runs.record import Record
from moecl_nb.study import captions, suite, tables
from moecl_nb.study.claims import CLAIMS, Effect, gain, quoted_lead
from moecl_nb.study.text import spelt_out

SMALL, ALIKE, CEILING, COLLAPSE = 0.5, 1.0, 97.0, 1.0  # accuracy points
ENOUGH_SEEDS, SCALES = 3, ["demo", "laptop", "overnight", "paper"]
UNJUDGED, VERDICTS = "cannot be judged", ["does not hold", "inconclusive", "holds"]
DIGITS = "it ran on 8 x 8 digits, which are nothing like the paper's data"
RULE = [
    "Each effect has a 95% paired bootstrap interval over seeds and test images, and over class orders where a run "
    "has several.",
    f"The verdict says whether the effect is there. A gain holds if its interval is above 0, and does not hold if the "
    f"interval is below {SMALL} points (below 0, for effects that are not accuracies). A likeness holds if the "
    f"interval is within ±{ALIKE:g} point, and does not hold if it is wholly outside; for 'adds nothing', only the "
    "upper bound counts. Anything else is inconclusive.",
    "The size says whether our interval reaches the quoted effect, or lies wholly above it.",
    "A comparison cannot be judged if the run could not have shown the effect: it used digits; both sides are above "
    f"{CEILING:g}%; both give the same predictions; their backbones differ; one has collapsed, ending over "
    f"{COLLAPSE:g} point further below zero-shot than in the paper; a model has learned too little; or the verdict "
    "depends on a choice of ours, such as a rival's memory.",
    "A claim takes the weakest verdict among its comparisons that can be judged. It rests on the largest profile at "
    f"which whole streams were run with {ENOUGH_SEEDS} seeds. Other runs stand beside it as evidence. Below the paper "
    "profile, a null does not refute the paper's own scale.",
]
Runs = Sequence[Record]


class Comparison(NamedTuple):
    case: str  # what was set against what, and where
    effect: Effect
    quoted: float | None = None
    seeds: int | None = None  # None where nothing depends on a seed
    whole: bool = True  # no task of the stream was left out
    setup: str = ""
    obstacle: str = ""  # why the run could not have shown the effect
    remark: str = ""  # what bears on its size

    def verdict(self, claim: str) -> str:
        (_, low, high), rule = self.effect, CLAIMS[claim].rule
        holds, fails = {
            "gain": (low > 0, high < (SMALL if CLAIMS[claim].unit == "points" else 0)),
            "no gain": (high < ALIKE, low > ALIKE),
            "alike": (low > -ALIKE and high < ALIKE, low > ALIKE or high < -ALIKE),
        }[rule]
        return UNJUDGED if self.obstacle else "holds" if holds else "does not hold" if fails else "inconclusive"

    def size(self, claim: str) -> str:
        if self.obstacle or self.quoted is None:
            return ""
        if self.effect.low <= self.quoted <= self.effect.high:
            return "reached"
        return "exceeded" if CLAIMS[claim].rule == "gain" and self.effect.low > self.quoted else "not reached"


class Finding(NamedTuple):
    """What one experiment says of one claim."""

    claim: str
    comparisons: tuple[Comparison, ...]
    behind: str  # its table or figure
    profile: str
    stored: bool

    @property
    def judged(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.obstacle]

    @property
    def weakest(self) -> Comparison:
        def strength(comparison: Comparison) -> tuple[int, float]:
            value = comparison.effect.value
            support = {"gain": value, "no gain": -value, "alike": -abs(value)}[CLAIMS[self.claim].rule]
            return [*VERDICTS, UNJUDGED].index(comparison.verdict(self.claim)), support

        return min(self.comparisons, key=strength)

    @property
    def verdict(self) -> str:
        return self.weakest.verdict(self.claim)

    @property
    def size(self) -> str:
        sizes = {comparison.size(self.claim) for comparison in self.comparisons} - {""}
        return "".join(sizes) if len(sizes) < 2 else "partly reached" if "not reached" in sizes else "reached"

    @property
    def reason(self) -> str:
        """Why it cannot be judged; or else what was left out, and what bears on its size."""
        obstacles = [c.obstacle for c in self.comparisons if c.obstacle]
        if self.judged:
            obstacles = [f"{len(obstacles)} of its {len(self.comparisons)} comparisons {UNJUDGED}"] * bool(obstacles)
        remarks = [c.remark for c in self.judged if c.remark and c.size(self.claim) == "not reached"]
        return "; ".join(dict.fromkeys(obstacles + remarks))

    @property
    def seeds(self) -> int | None:
        return min((c.seeds for c in self.comparisons if c.seeds is not None), default=None)

    @property
    def whole(self) -> bool:
        return all(comparison.whole for comparison in self.comparisons)

    @property
    def firm(self) -> bool:
        """Whether whole streams were run with enough seeds."""
        return self.whole and (self.seeds is None or self.seeds >= ENOUGH_SEEDS)

    @property
    def scale(self) -> str:
        most = max(comparison.seeds or 0 for comparison in self.comparisons)
        seeds = " to ".join(map(str, dict.fromkeys([self.seeds, most]))) + " seed" + "s" * (most > 1)
        parts = [self.profile, seeds if self.seeds else "", "" if self.whole else "first tasks only"]
        return ", ".join(filter(None, [*parts, "stored" * self.stored]))

    def __str__(self) -> str:
        claim, weakest = CLAIMS[self.claim], self.weakest
        answer = "; ".join(filter(None, [self.verdict, self.size and f"size {self.size}", self.reason]))
        ours = f"{weakest.effect} {claim.unit} ({weakest.case})"
        return f"{claim.text}: {answer} ({self.scale}). Ours {ours}; quoted {claim.published}."

    def rows(self) -> list[dict[str, Any]]:
        """A flat row for each comparison, from which `of` makes the finding again."""
        return [
            {"claim": self.claim, "case": c.case, "ours": c.effect.value, "low": c.effect.low, "high": c.effect.high}
            | {"quoted": c.quoted, "verdict": c.verdict(self.claim), "size": c.size(self.claim)}
            | {name: getattr(self, name) for name in ("profile", "stored", "behind")}
            | {name: getattr(c, name) for name in Comparison._fields[3:]}
            for c in self.comparisons
        ]

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        comparisons = tuple(
            Comparison(row["case"], Effect(row["ours"], row["low"], row["high"]), *map(row.get, Comparison._fields[2:]))  # type: ignore[arg-type]
            for row in rows
        )
        return cls(rows[0]["claim"], comparisons, rows[0]["behind"], rows[0]["profile"], rows[0]["stored"])


def decisive(findings: Iterable[Finding]) -> Finding | None:
    """The finding that a claim rests on."""

    def weight(found: Finding) -> tuple[int, ...]:
        return (
            found.firm and bool(found.judged),
            found.firm,
            SCALES.index(found.profile),
            found.seeds or 0,
            not found.stored,
        )

    return max(findings, key=weight, default=None)


def compare(
    ours: Runs, theirs: Runs = (), case: str = "", quoted: float | None = None, effect: Effect | None = None
) -> Comparison:
    """How far the first runs are above the second in their headline accuracy, unless another `effect` is given."""
    stream, sides = ours[0].stream, [side for side in (ours, theirs) if side]
    return Comparison(
        case or spelt_out(stream.name),
        effect or gain(ours, theirs),
        quoted,
        seeds=min((len(side) for side in sides if side[0].method != "zero-shot"), default=None),
        whole=ours[0].settings.stop_after is None,
        setup=captions.setup(sides),
        obstacle=DIGITS if stream.name.startswith("digits") else obstacle(*map(Side.of, sides)) if theirs else "",
    )


class Side(NamedTuple):
    """What `obstacle` needs to know of one side's runs."""

    weights: str
    predicted: list[np.ndarray]  # for each seed
    accuracy: float

    @classmethod
    def of(cls, runs: Runs) -> Self:
        return cls(runs[0].summary["weights"], [run.predicted for run in runs], _headline(runs))


def obstacle(ours: Side, theirs: Side) -> str:
    if ours.weights != theirs.weights:
        return f"the backbones differ ({ours.weights} and {theirs.weights})"
    if all(map(np.array_equal, ours.predicted, theirs.predicted)):
        return "both sides give the same predictions"
    if min(ours.accuracy, theirs.accuracy) > CEILING:
        return f"both sides are above {CEILING:g}%, which leaves no room"
    return ""


def _headline(runs: Runs) -> float:
    return tables.mean(runs, HEADLINES[runs[0].stream.kind])


def against_rival(stream: str, ours: Runs, rival: Runs, frozen: Runs, smaller: Runs | None = None) -> list[Comparison]:
    """`frozen` is zero-shot CLIP. `smaller` is the rival with its memory cut as the data was: both must agree."""
    name, kind, printed = rival[0].method, rival[0].stream.kind, suite.published_as(stream) or ""
    metric, comparisons = HEADLINES[kind], []
    quoted = quoted_lead(printed, "moe-released", name, metric)
    for runs in [rival, smaller] if smaller else [rival]:
        case = spelt_out(stream) + f", {runs[0].settings.memory:,} images kept" * bool(smaller)
        comparison = compare(ours, runs, case, quoted)
        for side in (runs, ours) if name != "zero-shot" else ():
            below = _headline(frozen) - _headline(side)
            if below > COLLAPSE + max(0, quoted_lead(printed, "zero-shot", side[0].method, metric) or 0):
                collapsed = f"{side[0].method} ends {below:.1f} points below zero-shot"
                comparison = comparison._replace(obstacle=comparison.obstacle or collapsed)
        if name in tables.PARTLY_TUNED and (untouched := rival[0].summary["frozen_blocks"]):
            remark = f"{name} trains all of CLIP in the paper; here {untouched} blocks are frozen, so it forgets less"
            comparison = comparison._replace(remark=remark)
        comparisons.append(comparison)
    return agreeing(f"{kind} {name}", comparisons, "the rival's memory")


def agreeing(claim: str, comparisons: list[Comparison], choice: str) -> list[Comparison]:
    """One comparison under each value of a `choice` that is ours, and not the paper's. They count if they agree."""
    if len(answers := {comparison.verdict(claim) for comparison in comparisons}) == 1:
        return comparisons
    reason = f"the verdict depends on {choice} ({' or '.join(sorted(answers))})"
    return [comparison._replace(obstacle=comparison.obstacle or reason) for comparison in comparisons]

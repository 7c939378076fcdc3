"""Each claim with all that has been found of it: by this report's notebooks, and in the results that ship."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moecl_nb.study import plots, stored
from moecl_nb.study.claims import CLAIMS, Claim, Effect
from moecl_nb.study.verdicts import DIGITS, Comparison, Finding, decisive

SHIPPED = stored.FOLDER / "comparisons.csv"  # `make figures` copies it from its report
Filed = Mapping[str, Mapping[str, Mapping[str, Any]]]  # entries by notebook and key


class Standing(NamedTuple):
    key: str
    claim: Claim
    findings: dict[Finding, str]  # and the notebook of this report that filed each, if one did

    @property
    def own(self) -> Finding | None:
        return decisive(finding for finding in self.findings if not finding.stored)

    @property
    def stored(self) -> Finding | None:
        return decisive(finding for finding in self.findings if finding.stored)

    @property
    def decisive(self) -> Finding | None:
        return decisive(self.findings)

    @property
    def verdict(self) -> str:
        return self.decisive.verdict if self.decisive else "not run"


def standings(filed: Filed) -> list[Standing]:
    found = {finding: notebook for notebook, entries in filed.items() for finding in _filed(entries)}
    known = set(map(_substance, found))
    found |= {finding: "" for finding in _shipped() if _substance(finding) not in known}
    return [Standing(key, CLAIMS[key], {f: by for f, by in found.items() if f.claim == key}) for key in CLAIMS]


def _filed(entries: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    for key, entry in entries.items():
        if entry["kind"] == "finding":
            yield Finding.of(entry["rows"])
        elif entry["kind"] == "claim" and (old := re.fullmatch(r"(\S+) \[(\S+), (\S+)\] .+? \((.*)\)", entry["ours"])):
            # 0.2.0 kept the weakest comparison as text, and not its count of seeds. Its demo ran on digits.
            effect, obstacle = Effect(*map(float, old.groups()[:3])), DIGITS * (entry["profile"] == "demo")
            yield Finding(key, (Comparison(old[4], effect, seeds=0, obstacle=obstacle),), "", entry["profile"], False)


def _shipped() -> Iterator[Finding]:
    table = pd.read_csv(SHIPPED, dtype={"seeds": "Int64"}).dropna(subset="notebook")
    table = table.astype(object).where(table.notna(), None).assign(stored=True)
    words = table[["setup", "obstacle", "remark"]].map(lambda cell: cell or "")
    for _, rows in table.assign(**words).groupby(["claim", "behind"], sort=False):
        yield Finding.of(rows.to_dict("records"))


def _substance(finding: Finding) -> tuple[Any, ...]:
    effects = np.round([comparison.effect for comparison in finding.comparisons], 4)
    return finding.claim, finding.behind, finding.profile, *effects.ravel()


def claims_table(claims: list[Standing]) -> pd.DataFrame:
    """A row for each claim. Its numbers are those of the weakest comparison."""

    def columns(finding: Finding | None) -> dict[str, Any]:
        if finding is None:
            return {"verdict": "not run"}
        weakest = finding.weakest
        answers = {name: getattr(finding, name) for name in ("verdict", "size", "reason", "profile", "seeds")}
        return dict(zip(("ours", "low", "high"), weakest.effect, strict=True)) | weakest._asdict() | answers

    rows = [
        claim._asdict() | {"claim": claim.text, "rests on": row.decisive.scale if row.decisive else None}
        | columns(row.own)
        | {f"stored {name}": value for name, value in columns(row.stored).items()}
        for row in claims
        for claim in [row.claim]
    ]  # fmt: skip
    each = ["quoted", "ours", "low", "high", "case", "verdict", "size", "reason", "profile", "seeds"]
    order = ["claim", "unit", *each, "notebook", *(f"stored {name}" for name in each), "rests on", "question"]
    return pd.DataFrame(rows).reindex(columns=order).astype({"seeds": "Int64", "stored seeds": "Int64"})


def comparisons_table(claims: list[Standing]) -> pd.DataFrame:
    rows = [row | {"notebook": by} for own in claims for found, by in own.findings.items() for row in found.rows()]
    return pd.DataFrame(rows).astype({"seeds": "Int64"} if rows else {})


def figure(claims: list[Standing]) -> Figure:
    """Each accuracy claim at the scale that it rests on, beside what the paper prints."""
    drawn = [(own.claim, found) for own in claims if (found := own.decisive) and own.claim.unit == "points"]
    labels = list(dict.fromkeys(label for claim, _ in drawn for label in (claim.question, claim)))
    figure = Figure(figsize=(4.8, 0.9 + 0.155 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for claim, found in drawn:
        y = labels.index(claim)
        colour, label = (plots.BLUE, "ours") if found.judged else ("0.6", "cannot be judged")
        shown = found.judged or found.comparisons
        axes.hlines(y, *found.weakest.effect[1:], color=colour, linewidth=1.2)
        axes.plot([c.effect.value for c in shown], [y] * len(shown), "o", color=colour, markersize=3.5, label=label)
        quoted = [c.quoted for c in shown if c.quoted is not None]
        axes.plot(quoted, [y] * len(quoted), "x", color=plots.RED, markersize=4.5, markeredgewidth=1.1, label="quoted")
    for y, question in enumerate(labels):
        if isinstance(question, str):
            look: dict[str, Any] = {"size": 8, "weight": "bold", "va": "center", "bbox": {"color": "white", "pad": 0.5}}
            axes.annotate(question, (0.01, y), xycoords=("figure fraction", "data"), **look).set_in_layout(False)
    rows = {y: claim.short for y, claim in enumerate(labels) if isinstance(claim, Claim)}
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xscale("symlog", linthresh=3)
    axes.set_xticks(ticks := [-10, -3, -1, 0, 1, 3, 10, 30], map(str, ticks))
    axes.set_yticks(list(rows), rows.values())
    axes.set(xlabel="Effect (points of accuracy)", ylim=(max(1, len(labels)) - 0.4, -0.7))
    axes.tick_params(labelsize=8, pad=1)
    return plots.legend(figure)

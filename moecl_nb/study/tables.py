"""The tables that several notebooks make from records. A column "x sd" is the standard deviation of "x" over seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from moecl_nb.data.benchmarks import tags
from moecl_nb.runs import metrics
from moecl_nb.runs.record import Record
from moecl_nb.settings import METHODS, Settings
from moecl_nb.study.captions import resting_on
from moecl_nb.study.published import TOLERANCE, quoted
from moecl_nb.study.text import spelt_out

Runs = Sequence[Record]
PARTLY_TUNED = ("fine-tune", "lwf", "lwf-vr", "icarl", "zscl")


def mean(runs: Runs, metric: str = "last") -> float:
    """Over seeds."""
    return float(np.mean([record.metrics[metric] for record in runs]))


def spread(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Means over seeds, each followed by its standard deviation."""
    table = pd.DataFrame(list(rows))
    return {
        key: value for name in table for key, value in [(name, table[name].mean()), (f"{name} sd", table[name].std())]
    }


def variants(
    runs: Mapping[str, Runs],
    measure: Callable[[Record], Mapping[str, float]] = lambda r: r.accuracies,
    beside: str = "",
) -> pd.DataFrame:
    """A row for each variant, with the paper's table `beside` it where the row names match."""
    table = pd.DataFrame({name: spread(map(measure, records)) for name, records in runs.items()}).T
    return resting_on(table.join(quoted(beside)).rename_axis("variant").reset_index(), runs)


def results(compared: Mapping[str, Mapping[str, Runs]]) -> pd.DataFrame:
    """A row for each stream and method: our metrics, the published ones, and what the method costs."""
    rows = []
    for stream, methods in compared.items():
        published = quoted(stream)
        for method, records in methods.items():
            ours = spread(record.metrics for record in records)
            theirs = published.loc[method].to_dict() if method in published.index else {}
            row = {"stream": stream, "method": method, "seeds": len(records), **ours, **theirs}
            if theirs and is_full_scale(records[0], stream):
                gaps = [abs(ours[name.removeprefix("quoted ")] - value) for name, value in theirs.items()]
                row["reproduced"] = "yes" if max(gaps) <= TOLERANCE else "no"
            rows.append(row | costs(records))
        for method in published.index.intersection(["UCIR", "DyTox"]):
            row = {"stream": stream, "method": method, "seeds": None, **published.loc[method]}
            rows.append(row | {"note": "quoted only: no CLIP"})
    table = pd.DataFrame(rows, columns=None if rows else ["stream", "method", "seeds"]).astype({"seeds": "Int64"})
    late = ["M trained", "MB stored", "keeps images", "train s", "predict s", "note"]
    return resting_on(table[sorted(table, key=lambda name: name in late)], compared)


def is_full_scale(record: Record, stream: str) -> bool:
    """Only the paper's recipe, unchanged and on all of the data, may say that it reproduced a number."""
    benchmark, _, steps = stream.rpartition(" ")
    settings = record.settings
    recipe = Settings.resolve(
        settings.method, "paper", tags(benchmark, int(steps)), seed=settings.seed, device=settings.device
    )
    return record.stream.complete and settings == recipe


def costs(records: Runs) -> dict[str, Any]:
    first, notes = records[0], []
    if first.method not in METHODS:
        notes.append("your own")
    if first.method == "moe-plus":
        notes.append("ours, not the paper's")
    if first.settings.method in PARTLY_TUNED and first.summary["frozen_blocks"]:
        notes.append("trains the top blocks only")
    if first.settings.method == "dia":
        notes.append(f"its own backbone: {first.summary['weights']}, {first.settings.shots or 'all'} shots")
    if first.stream.reference:
        notes.append(f"reference: {first.stream.reference.name}")
    if first.settings.method == "moe-adapters" and first.settings.experts > 2:
        notes.append("selector reads CLIP's features")
    return {
        "M trained": np.float64(first.summary["trainable_parameters"]) / 1e6,
        "MB stored": np.float64(first.summary["stored_bytes"]) / 1e6,
        "keeps images": {True: "yes", False: "no", None: ""}[first.summary["keeps_images"]],
        "train s": np.mean([record.costs["train_seconds"] for record in records]),
        "predict s": np.mean([record.costs["predict_seconds"] for record in records]),
        "note": "; ".join(notes),
    }


def leaders(compared: Mapping[str, Mapping[str, Runs]]) -> list[str]:
    """A sentence for each stream: its methods from best to worst."""
    sentences = []
    for stream, methods in compared.items():
        metric = metrics.HEADLINES[next(iter(methods.values()))[0].stream.kind]
        means = pd.Series({name: mean(records, metric) for name, records in methods.items()})
        ranking = ", ".join(f"{name} {value:.1f}" for name, value in means.sort_values(ascending=False).items())
        sentences.append(f"{spelt_out(stream)}, {metric.title()}: {ranking}.")
    return sentences

"""Tables from records. A column "x sd" is the standard deviation of "x" over seeds."""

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

Runs = Sequence[Record]
PARTLY_TUNED = ("fine-tune", "lwf", "lwf-vr", "icarl", "zscl")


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
            rows.append({"stream": stream, "method": method, **published.loc[method], "note": "quoted only: no CLIP"})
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
    if first.settings.method in PARTLY_TUNED and first.settings.depth < 12:
        notes.append("trains the top blocks only")
    if first.settings.method == "dia":
        notes.append(
            f"its backbone and sample differ: {first.summary['weights']}, {first.settings.shots or 'all'} shots"
        )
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


def task_classes(record: Record) -> pd.DataFrame:
    names = [", ".join(label.name for label in task.classes) for task in record.stream.tasks]
    return pd.DataFrame({"expert": range(1, len(names) + 1), "classes": names})


def seen_and_unseen(stream: str, methods: Mapping[str, Runs]) -> pd.DataFrame:
    """BREEDS' layout: Seen and Unseen after each step, then All."""
    rows = []
    for method, records in methods.items():
        steps = metrics.curves(np.mean([record.matrix for record in records], axis=0), records[0].sizes)
        for part in ("seen", "unseen"):
            rows.append({"method": method, "part": part, **{f"step {t}": value for t, value in enumerate(steps[part])}})
        rows[-2] |= spread({"all": record.metrics["all"]} for record in records)
    table = pd.DataFrame(rows).join(quoted(stream), on="method")
    table.loc[table.part == "unseen", table.filter(like="quoted").columns] = np.nan
    return table


def by_domain(methods: Mapping[str, Runs]) -> pd.DataFrame:
    """X-TAIL's layout: Transfer, Average and Last for each domain. The full benchmark gets the paper's rows too."""
    rows, published = [], quoted("Table 19").rename(columns=lambda name: name.removeprefix("quoted "))
    for metric in ("transfer", "average", "last"):
        for method, records in methods.items():
            values = metrics.per_domain(np.mean([record.matrix for record in records], axis=0))[metric]
            names = [task.name for task in records[0].stream.tasks]
            cells = dict.fromkeys(names, np.nan) | dict(zip(names[-len(values) :], values, strict=True))
            rows.append({"metric": metric, "method": method, **cells, "mean": values.mean()})
            if records[0].stream.name == "xtail" and (key := f"{method} {metric}") in published.index:
                row = published.loc[key]
                rows.append({"metric": metric, "method": f"quoted {method}", **row, "mean": row.mean()})
    return pd.DataFrame(rows)


def by_model(parts: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Accuracy on each part of some rows of (model, run, right)."""
    accuracy = pd.DataFrame({name: rows.groupby(["model", "run"]).right.mean() for name, rows in parts.items()})
    return pd.DataFrame(
        {"model": model, **spread(runs.to_dict("records"))} for model, runs in accuracy.groupby("model")
    )


def leaders(compared: Mapping[str, Mapping[str, Runs]]) -> list[str]:
    """A sentence for each stream: its methods from best to worst."""
    sentences = []
    for stream, methods in compared.items():
        metric = metrics.HEADLINES[next(iter(methods.values()))[0].stream.kind]
        means = pd.Series({name: np.mean([r.metrics[metric] for r in records]) for name, records in methods.items()})
        ranking = ", ".join(f"{name} {value:.1f}" for name, value in means.sort_values(ascending=False).items())
        sentences.append(f"{stream}, {metric.title()}: {ranking}.")
    return sentences

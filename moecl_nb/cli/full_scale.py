"""CIFAR-100 at the paper's scale in one command: a check of the fast path, then timed and scored runs.

The runs are ordinary records, so `reproduce --profile paper` finds them.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch.nn.functional as F

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.data.images import Source
from moecl_nb.errors import MoeclError
from moecl_nb.runs import metrics
from moecl_nb.runs.job import Job, run
from moecl_nb.runs.record import Record
from moecl_nb.settings import Settings
from moecl_nb.study import tables, text
from moecl_nb.study.claims import gain
from moecl_nb.study.report_folder import report_folder

LEAST_COSINE = 0.995
RUNS: list[tuple[str, dict[str, Any]]] = [("zero-shot", {}), ("lda", {}), ("moe-plus", {})]
RUNS += [("moe-released", {"seed": seed, "tau_lb": tau}) for seed in range(3) for tau in (0.8, 1.0)]


def agreement(images: list[Source], settings: Settings) -> float:
    """The least cosine between the device's embedding of an image and the CPU's in float32."""
    pair = (
        Inputs(Backbone(own), images).frozen.cpu()
        for own in (settings, settings.model_copy(update={"device": "cpu", "precision": "float32"}))
    )
    return float(F.cosine_similarity(next(pair), next(pair)).min())


def check_and_run(data: Path | None, out: Path, overrides: Mapping[str, Any]) -> None:
    folder = report_folder(out).claim()
    job = Job("cifar100", None, "moe-released", "paper", data, dict(overrides))
    stream, settings = job.stream(), job.settings
    if not (cosine := agreement(stream.test.images[:16], settings)) >= LEAST_COSINE:
        raise MoeclError(f"This device's embeddings differ from the CPU's (cosine {cosine:.4f}). Try another device.")
    print(f"Least cosine to the CPU's embeddings: {cosine:.4f}")
    rows, by_tau = [], dict[float, list[Record]]()
    for method, changes in RUNS:
        start = time.perf_counter()
        record = run("cifar100", method, profile="paper", data=data, **{**overrides, **changes})
        by_tau.setdefault(changes.get("tau_lb", 0), []).append(record)
        rows.append(
            {"method": method, **changes, **record.metrics}
            | {"ECE": metrics.calibration_error(record.confidence, record.correct[-1])}
            | {"seconds": sum(step["seconds"].sum() for step in record.steps), "hardware": record.summary["hardware"]}
            | {"weights": record.summary["weights"], "full data": stream.complete}
        )
        print(f"{rows[-1]} in {time.perf_counter() - start:.0f} s")
        folder.write("tables/full-scale-runs.csv", text.csv(pd.DataFrame(rows), 2).encode())
    variants = {f"tau_ub=1.0, tau_lb={tau}": by_tau[tau] for tau in (1.0, 0.8)}
    table = tables.variants(variants, beside="Table 7").assign(
        **{"Last over tau_lb=1.0": ["", f"Δ {gain(by_tau[0.8], by_tau[1.0])}"]}
    )
    folder.write("tables/full-scale-tau.csv", text.csv(table, 2).encode())
    print(text.readable(table).to_string(index=False))

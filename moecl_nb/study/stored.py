"""Runs that take hours, shipped in the package as their predictions and labels, with how each was made."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from moecl_nb.files import write_whole
from moecl_nb.runs.job import Job
from moecl_nb.study.captions import Source
from moecl_nb.study.text import spelt_out

FOLDER = Path(__file__).with_name("shipped")


class StoredRun(NamedTuple):
    """Of a class-incremental stream. It holds no accuracy: whoever reads it scores it.

    Test images are sorted by the name of their class, so that runs in different class orders can be paired.
    """

    predicted: np.ndarray  # (steps, test images) classes; -1 for the images of tasks still to come
    labels: np.ndarray  # (test images,)
    tasks: np.ndarray  # (test images,) the task of each, from 0
    about: dict[str, Any]

    @classmethod
    def made_by(cls, job: Job) -> Self:
        record = job.result()
        stream, settings = record.stream, record.settings
        predicted = np.where(stream.test_tasks <= np.arange(len(record.steps))[:, None], record.predicted, -1)
        about: dict[str, Any] = {name: getattr(job, name) for name in ("benchmark", "steps", "method", "profile")}
        about |= {"seed": settings.seed, "settings": settings.model_dump(), "full_data": stream.complete}
        about |= {name: record.summary[name] for name in ("weights", "hardware", "precision", "versions")}
        about |= {"hours": sum(float(step["seconds"].sum()) for step in record.steps) / 3600}
        order = np.argsort([stream.classes[c].name for c in stream.test.targets], kind="stable")
        return cls(predicted[:, order], stream.test.targets[order], stream.test_tasks[order], about)

    def job(self, data: str | None) -> Job:
        """What makes it again: today's code with its own settings, on whatever device there is."""
        about, left_out = self.about, ("method", "profile", "device")
        settings = {name: value for name, value in about["settings"].items() if name not in left_out}
        return Job(about["benchmark"], about["steps"], about["method"], about["profile"], data or None, settings)

    @property
    def stream(self) -> str:
        """Its benchmark and steps, as a notebook names them."""
        return " ".join(str(self.about[name]) for name in ("benchmark", "steps") if self.about[name])

    @property
    def right(self) -> np.ndarray:
        """100 for each test image that is right after the last step, and 0 for the others. Its mean is Last."""
        return 100.0 * (self.predicted[-1] == self.labels)

    @property
    def pooled(self) -> list[float]:
        """The accuracy after each step, on the test images of every class so far. Its mean is Avg."""
        return [100 * np.mean((row == self.labels)[self.tasks <= t]) for t, row in enumerate(self.predicted)]

    @property
    def source(self) -> Source:
        """For captions. Only a run that was shipped has a commit."""
        about = self.about
        made = "stored predictions" if "commit" in about else "runs made here"
        model = f"{about['profile']} profile: {about['weights']}, depth {about['settings']['depth']}"
        amount = "in full" if about["full_data"] else "a sample"
        return Source(model, f"{made} for {spelt_out(about['benchmark'])} ({amount})")


def load(name: str, rerun: bool | str = False, data: str | None = None) -> list[StoredRun]:
    """The runs that ship under a name or, with `rerun`, the same runs made on this machine."""
    rows = pd.read_parquet(FOLDER / f"{name}.parquet").itertuples()
    runs = [StoredRun(np.stack(row.predicted), row.labels, row.tasks, json.loads(row.about)) for row in rows]
    return [StoredRun.made_by(run.job(data)) for run in runs] if str(rerun).lower() == "true" else runs


def ship(name: str, jobs: Iterable[Job]) -> None:
    """Make these runs, and store them in place of any with the same settings. It records a git checkout's commit."""
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=FOLDER.parent, text=True).strip()
    made = [run._replace(about=run.about | {"commit": commit}) for run in map(StoredRun.made_by, jobs)]
    kept = load(name) if (FOLDER / f"{name}.parquet").exists() else []
    _write(name, {run.job(None).identity: run for run in kept + made}.values())


def _write(name: str, runs: Iterable[StoredRun]) -> None:
    table = pd.DataFrame(
        run._asdict() | {"predicted": list(run.predicted.astype(np.int16)), "about": json.dumps(run.about)}
        for run in runs
    )
    packing = {"compression": "zstd", "compression_level": 15, "use_dictionary": False, "data_page_size": 2**27}
    write_whole(FOLDER / f"{name}.parquet", table.to_parquet(**packing))

"""Runs that take hours, shipped in the package as their predictions and labels, with how each was made."""

import io
import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from moecl_nb.files import write_whole
from moecl_nb.runs.job import Job
from moecl_nb.runs.record import Record

FOLDER = Path(__file__).with_name("shipped")


class StoredRun(NamedTuple):
    """Of a class-incremental stream. It holds no accuracy: whoever reads it scores it."""

    predicted: np.ndarray  # (steps, test images) classes; -1 for the images of tasks still to come
    labels: np.ndarray  # (test images,)
    tasks: np.ndarray  # (test images,) the task of each, from 0
    about: dict[str, Any]

    @classmethod
    def of(cls, job: Job, record: Record) -> Self:
        tasks, settings = record.stream.test_tasks, record.settings
        predicted = np.where(tasks <= np.arange(len(record.steps))[:, None], record.predicted, -1)
        about: dict[str, Any] = {name: getattr(job, name) for name in ("benchmark", "steps", "method", "profile")}
        about |= {"seed": settings.seed, "changes": job.overrides, "settings": settings.model_dump()}
        about |= {name: record.summary[name] for name in ("weights", "hardware", "precision", "versions")}
        about |= {"hours": sum(float(step["seconds"].sum()) for step in record.steps) / 3600}
        about |= {"full_data": record.stream.complete}
        return cls(predicted.astype(np.int16), record.stream.test.targets, tasks, about)

    def job(self, data: str | None) -> Job:
        """What makes it again, with today's code and recipe."""
        about = self.about
        return Job(about["benchmark"], about["steps"], about["method"], about["profile"], data, about["changes"])


def load() -> list[StoredRun]:
    runs = []
    for file in sorted(FOLDER.glob("*.npz")):
        with np.load(file) as arrays:
            runs.append(StoredRun(**arrays, about=json.loads(file.with_suffix(".json").read_bytes())))
    return runs


def ship(job: Job) -> None:
    """Make the run and store it. For a git checkout, whose commit it records."""
    about = (arrays := StoredRun.of(job, job.result())._asdict()).pop("about")
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=FOLDER.parent, text=True).strip()
    name = "-".join(str(about[key]) for key in ("benchmark", "steps", "profile", "method", "seed"))
    np.savez_compressed(content := io.BytesIO(), **arrays)
    write_whole(FOLDER / f"{name}.json", json.dumps({"commit": commit, **about}, indent=1).encode())
    write_whole(FOLDER / f"{name}.npz", content.getvalue())

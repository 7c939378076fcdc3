"""What the first notebook shows: the notebooks with their cost, and the data at hand."""

from pathlib import Path

import pandas as pd

from moecl_nb.data.benchmarks import BENCHMARKS
from moecl_nb.data.catalogue import CATALOGUE, data_folder
from moecl_nb.study import notebooks, suite

MINUTES: dict[str, tuple[float, float]] = {}  # at demo and at laptop
COSTS_CAPTION = (
    "The notebooks in order. Minutes were measured on 2 cores, at laptop with the trunk already cached. "
    "The paper profile needs a GPU, and its runs are counted, not timed."
)


def contents() -> pd.DataFrame:
    rows = [(path.stem, notebooks.title(path), *MINUTES.get(path.stem, (None, None))) for path in notebooks.find([])]
    return pd.DataFrame(rows, columns=["notebook", "question", "demo minutes", "laptop minutes"])


def datasets(profile: str, data: str | Path | None) -> pd.DataFrame:
    streams = [stream for part in suite.STREAMS.values() for stream in part[profile]]
    needed = {name for stream in streams for name in BENCHMARKS[stream.split()[0]].datasets}
    needed |= set() if profile == "demo" else {"colorized-mnist"}
    root = data_folder(data)
    return pd.DataFrame(
        {
            "dataset": name,
            "needed": "yes" if name in needed else "",
            "found": "data folder" if root and (root / name).is_dir() else "",
            "source": entry.get("hub") or entry.get("archive") or "torchvision",
        }
        for name, entry in CATALOGUE.items()
    )

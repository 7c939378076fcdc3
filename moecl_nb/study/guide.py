"""What the first notebook shows: the notebooks with their cost, and the data at hand."""

from pathlib import Path

import pandas as pd

from moecl_nb.data.benchmarks import BENCHMARKS
from moecl_nb.data.catalogue import CATALOGUE, source, supplied
from moecl_nb.report import notebooks
from moecl_nb.study import suite

SECONDS = {  # measured at demo and at laptop
    "00-start-here": (6, 7),
    "01-method": (19, 13),
    "02-cil": (114, 3600),
    "03-breeds": (40, 200),
    "04-xtail": (28, 350),
    "05-ablations": (38, 210),
    "06-temperature": (15, 150),
    "07-variance": (14, 74),
    "08-task-id": (11, 36),
    "09-colorized-mnist": (35, 90),
    "10-playground": (12, 19),
    "11-beyond-the-paper": (73, 1000),
    "12-your-own-images": (13, 12),
    "13-dia": (119, 2100),
    "14-published-numbers": (9, 9),
}
COSTS_CAPTION = (
    "The notebooks in order, with their time on one or two CPU cores. At laptop, filling the trunk cache first takes "
    "37 minutes more. The paper profile needs a GPU, and has not been timed."
)


def contents() -> pd.DataFrame:
    rows = [(path.stem, notebooks.title(path), *SECONDS.get(path.stem, (None, None))) for path in notebooks.find([])]
    return pd.DataFrame(rows, columns=["notebook", "question", "demo seconds", "laptop seconds"])


def datasets(profile: str, data: str | Path | None) -> pd.DataFrame:
    streams = [stream for part in suite.STREAMS.values() for stream in part[profile]]
    needed = {name for stream in streams for name in BENCHMARKS[stream.split()[0]].datasets}
    needed |= set() if profile == "demo" else {"colorized-mnist"}
    return pd.DataFrame(
        {
            "dataset": name,
            "needed": "yes" if name in needed else "",
            "found": "data folder" if supplied(name, data) else "",
            "source": source(name),
        }
        for name in CATALOGUE
    )

"""The paper's numbers. They only ever appear in columns whose names begin with "quoted"."""

import tomllib
from pathlib import Path

import pandas as pd

NUMBERS = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
AUTHORS_LOG, BEST_KNOWN = NUMBERS.pop("log"), NUMBERS.pop("best-known")
PRINTED = tomllib.loads(Path(__file__).with_name("printed.toml").read_text(encoding="utf-8"))
for _table in PRINTED.values():
    _table["rows"] = [[cell.strip() for cell in line.split("|")] for line in _table.get("rows", "").splitlines()]
ITEMS = sorted([*PRINTED, *(f"Figure {n}" for n in range(1, 12))], key=lambda item: item.startswith("DIA"))
TOLERANCE = 1.0  # points within which a full-scale run reproduces a published number


def quoted(name: str) -> pd.DataFrame:
    """By table ("Table 7") or by benchmark and steps ("cifar100 10"); empty where the paper gives none."""
    return pd.DataFrame(NUMBERS.get(name, {})).T.add_prefix("quoted ")

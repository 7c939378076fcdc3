"""What a table or figure rests on, worked out from the runs in it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from moecl_nb.backbone.weights import backbone_id
from moecl_nb.data.tasks import Stream
from moecl_nb.runs.record import Record
from moecl_nb.settings import Settings
from moecl_nb.study.text import in_words, spelt_out


class Source(NamedTuple):
    model: str = ""
    data: str = ""
    changes: tuple[str, ...] = ()  # to the recipe


def sources(runs: Any) -> Iterator[Source]:
    """From records, streams, settings, tables made from those and plain words, however they are nested."""
    match runs:
        case Source():
            yield runs
        case Record():
            changed = runs.settings.model_dump(include=set(runs.changed) - {"seed", "backbone", "depth", "device"})
            (model,), (data,) = sources(runs.settings), sources(runs.stream)
            yield Source(model.model, data.data, tuple(in_words(f"{name}={value}") for name, value in changed.items()))
        case Settings():
            yield Source(model=f"{runs.profile} profile: {backbone_id(runs.backbone)}, depth {runs.depth}")
        case Stream():
            yield Source(data=f"{spelt_out(runs.name)} ({'in full' if runs.complete else 'a sample'})")
        case str():
            yield Source(data=runs)
        case pd.DataFrame():
            yield from (Source(model, data, tuple(changes)) for model, data, changes in runs.attrs.get("sources", ()))
        case Mapping():
            yield from sources(runs.values())
        case Iterable():
            yield from (source for part in runs for source in sources(part))


def resting_on(table: pd.DataFrame, runs: Any) -> pd.DataFrame:
    """The table, which now carries its sources."""
    table.attrs["sources"] = list(dict.fromkeys(sources(runs)))
    return table


def setup(runs: Any) -> str:
    """Each profile, backbone and dataset once, and the changes that all of the runs share."""
    found = list(dict.fromkeys(sources(runs)))
    trained = [source for source in found if source.model]
    shared = [change for change in (trained[0].changes if trained else ()) if all(change in s.changes for s in trained)]
    data = ", ".join(dict.fromkeys(source.data for source in found if source.data))
    return "; ".join(filter(None, [*dict.fromkeys(source.model for source in found), ", ".join(shared), data]))

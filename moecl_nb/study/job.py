"""A run that has been asked for. It can be named, sized and sent to another machine before any data is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from moecl_nb.data import benchmarks, catalogue
from moecl_nb.data.reference import reference_name, reference_shots
from moecl_nb.data.tasks import Stream
from moecl_nb.settings import Settings
from moecl_nb.study import loop, run


class Size(NamedTuple):
    tasks: int
    train: int  # images
    test: int


@dataclass(frozen=True, eq=False)
class Job:
    stream: str  # a benchmark and its steps, or a folder
    method: str
    profile: str
    data: str | None
    overrides: dict[str, Any]
    table: Callable[..., pd.DataFrame] | None = None  # makes a table from the stream and settings, and not a record
    arguments: tuple[Any, ...] = ()  # the table's others

    def __str__(self) -> str:
        recipe = Settings.resolve(self.method, self.profile, self._tags)
        changed = [f"{name}={value}" for name, value in self.settings if value != getattr(recipe, name)]
        return ", ".join([f"{self.table.__name__ if self.table else self.method} on {self.stream}", *changed])

    @cached_property
    def _source(self) -> tuple[str, int | None]:
        benchmark, _, steps = self.stream.rpartition(" ")
        return (self.stream, None) if Path(self.stream).is_dir() or not steps.isdigit() else (benchmark, int(steps))

    @property
    def _tags(self) -> tuple[str, ...]:
        return benchmarks.tags(*self._source)

    @cached_property
    def settings(self) -> Settings:
        return Settings.resolve(self.method, self.profile, self._tags, **self.overrides)

    @property
    def identity(self) -> str:
        """Equal for two jobs that give the same result."""
        benchmark = self._tags if self._source[0] in benchmarks.BENCHMARKS else self._source
        return repr([benchmark, run.decisive(self.settings), self.table, self.arguments])

    @property
    def datasets(self) -> list[str]:
        return known.datasets if (known := benchmarks.BENCHMARKS.get(self._source[0])) else []

    @property
    def downloads(self) -> list[str]:
        """The datasets that it needs and that are not on this machine."""
        settings = self.settings
        needs = dict.fromkeys(self.datasets, (settings.shots, settings.test_shots))
        if self.method == "zscl":
            needs[reference_name(self._source[0], self._tags[1], settings, self.data)] = reference_shots(settings)
        return [n for n in needs if n in catalogue.CATALOGUE and not catalogue.is_at_hand(n, self.data, *needs[n])]

    @cached_property
    def size(self) -> Size:
        """Counted if the data is at hand, and otherwise worked out from its published counts."""
        if not self.downloads:
            stream = self.prepare()[0]
            return Size(len(stream.tasks), sum(len(task.images) for task in stream.tasks), len(stream.test.images))
        return Size(*benchmarks.published_size(*self._source, self.settings))

    def prepare(self) -> tuple[Stream, Settings]:
        benchmark, steps = self._source
        return run.prepare(benchmark, self.method, steps=steps, profile=self.profile, data=self.data, **self.overrides)

    def file(self) -> Path:
        """It exists once the job has finished."""
        stream, settings = self.prepare()
        if self.table:
            return run.table_file(self.table, settings, stream, settings, *self.arguments)
        return run.run_folder(stream, settings) / loop.SUMMARY

    def result(self) -> Any:
        """Loaded if it is stored, and otherwise made now."""
        stream, settings = self.prepare()
        if self.table:
            return run.stored_table(self.table, settings, stream, settings, *self.arguments)
        return run.run_stream(stream, settings)

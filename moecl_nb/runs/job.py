"""A run that has been asked for. It can be named, sized and sent to another machine before any data is read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock

from moecl_nb.backbone.weights import backbone_id
from moecl_nb.data import benchmarks, catalogue
from moecl_nb.data.downloads import Download
from moecl_nb.data.reference import load_reference, reference_name, reference_shots
from moecl_nb.data.tasks import Stream
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder, digest, write_whole
from moecl_nb.learning.learner import Learner
from moecl_nb.runs import loop, record
from moecl_nb.runs.fingerprint import INERT, code_digest, fingerprint
from moecl_nb.runs.guest import Guest, blaming_the_user
from moecl_nb.runs.methods import Method, learner_class, method_name
from moecl_nb.runs.record import Record
from moecl_nb.settings import METHODS, Settings

DATA = {"shots", "test_shots", "validation", "order_seed", "template", "reference"}  # settings that shape the stream


class Size(NamedTuple):
    tasks: int
    train: int  # images
    test: int


@dataclass(frozen=True, eq=False)
class Job:
    benchmark: str  # or a folder
    steps: int | None
    method: Method
    profile: str
    data: str | Path | None
    overrides: dict[str, Any]
    table: Callable[..., pd.DataFrame] | None = None  # makes a table from the stream and settings, and not a record
    arguments: tuple[Any, ...] = ()  # the table's others

    def __str__(self) -> str:
        recipe = Settings.resolve(self.settings.method, self.profile, self._tags)
        changed = [f"{name}={value}" for name, value in self.settings if value != getattr(recipe, name)]
        what = self.table.__name__ if self.table else method_name(self.method)
        return ", ".join([f"{what} on {self.benchmark}{f' {self.steps}' if self.steps else ''}", *changed])

    @property
    def _tags(self) -> tuple[str, ...]:
        return benchmarks.tags(self.benchmark, self.steps)

    @cached_property
    def kind(self) -> type[Learner]:
        return learner_class(self.method)

    @cached_property
    def settings(self) -> Settings:
        recipe = str(self.method) if self.method in METHODS else self.kind.recipe or self.kind.methods[0]
        return Settings.resolve(recipe, self.profile, self._tags, **self.overrides)

    @cached_property
    def reads(self) -> set[str]:
        """A table, or a user's subclass of a learner, may read any setting."""
        if self.table is None and (self.method in METHODS or issubclass(self.kind, Guest)):
            return self.kind(**self.settings.model_dump()).reads
        return set(Settings.model_fields) - DATA - {"profile", "device"} - (set() if self.table else {"stop_after"})

    @cached_property
    def _recipe(self) -> str:
        """All that decides the result, besides the data: the settings that are read, the weights and the code."""
        values = self.settings.model_dump(include=self.reads) | {"backbone": backbone_id(self.settings.backbone)}
        if self.table:
            return repr([values, fingerprint(self.table, self.settings, self.arguments)])
        code = code_digest(self.kind.__module__, INERT) if self.method in METHODS else fingerprint(self.kind)
        return repr([values, code, code_digest(loop.__name__, INERT)])

    @property
    def identity(self) -> str:
        """Equal for two jobs that give the same result."""
        data = self.settings.model_dump(include=DATA | {"stop_after"})
        return repr([self.benchmark, self.steps, data, self._recipe])

    @property
    def datasets(self) -> list[str]:
        return known.datasets if (known := benchmarks.BENCHMARKS.get(self.benchmark)) else []

    @property
    def pending(self) -> list[Download]:
        """The datasets that it needs and that are not on this machine."""
        settings = self.settings
        needs = dict.fromkeys(self.datasets, (settings.shots, settings.test_shots))
        if settings.method == "zscl":
            needs[reference_name(self.benchmark, self._tags[1], settings, self.data)] = reference_shots(settings)
        public = [name for name in needs if name in catalogue.CATALOGUE]
        return [download for name in public for download in catalogue.pending(name, self.data, *needs[name])]

    @property
    def downloads(self) -> list[str]:
        return [download.name for download in self.pending]

    @cached_property
    def size(self) -> Size:
        """Counted if the data is at hand, and otherwise worked out from its published counts."""
        if set(self.datasets) & set(self.downloads):
            return Size(*benchmarks.published_size(self.benchmark, self.steps, self.settings))
        stream = benchmarks.load_stream(self.benchmark, self.settings, self.steps, self.data)
        return Size(len(stream.tasks), sum(len(task.images) for task in stream.tasks), len(stream.test.images))

    def stream(self) -> Stream:
        backbone_id(self.settings.backbone)  # fail before any download
        stream = benchmarks.load_stream(self.benchmark, self.settings, self.steps, self.data)
        if self.settings.method == "zscl":
            return replace(stream, reference=load_reference(stream, self.settings, self.data))
        return stream

    def path(self, stream: Stream) -> Path:
        """The folder of its record, or the file of its table."""
        return cache_folder("runs") / (digest(self._recipe + stream.fingerprint) + ".parquet" * bool(self.table))

    def file(self) -> Path:
        """It exists once the job has finished."""
        path = self.path(stream := self.stream())
        return path if self.table else record.finished(path, stream, self.settings)

    def result(self, stream: Stream | None = None) -> Any:
        """Loaded if it is stored, resumed if it was interrupted, and otherwise made now."""
        path = self.path(stream := stream or self.stream())
        if table := self.table:
            return stored_table(path, lambda: table(stream, self.settings, *self.arguments))
        about = stream, self.settings, method_name(self.method), tuple(self.overrides)
        with suppress(*loop.DAMAGE):  # with no lock, so that a read-only cache serves
            return Record.read(path, *about)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), blaming_the_user():
            with suppress(*loop.DAMAGE):  # another process may have made it meanwhile
                return Record.read(path, *about)
            loop.execute(self.kind, stream, self.settings, path, resumable=self.method in METHODS)
            return Record.read(path, *about)


def run(
    benchmark: str | Path,
    method: Method = "moe-released",
    *,
    steps: int | None = None,
    profile: str = "laptop",
    data: str | Path | None = None,
    **settings: Any,
) -> Record:
    return Job(str(benchmark), steps, method, profile, data, settings).result()


def stored_table(file: Path, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    with suppress(OSError, ValueError):
        return pd.read_parquet(file)
    if not isinstance(table := compute(), pd.DataFrame):
        raise InputError(f"A stored result must be a pandas DataFrame, not {type(table).__name__}.")
    write_whole(file, table.to_parquet())
    return table

"""How a notebook asks for runs. A Study fetches them, and a plan only writes them down."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from moecl_nb.data.benchmarks import BENCHMARKS
from moecl_nb.data.catalogue import supplied
from moecl_nb.errors import MissingError, unknown
from moecl_nb.settings import METHODS, Settings
from moecl_nb.study import suite, text
from moecl_nb.study.job import Job
from moecl_nb.study.learners import learner_class
from moecl_nb.study.record import Record

Runs = list[Record]  # one for each seed


class Experiment(ABC):
    def __init__(self, profile: str, data: str | None, settings: Mapping[str, Any] | None, seeds: int) -> None:
        """`settings` apply to every run. `seeds` = 0 takes the profile's count."""
        self.profile, self.data, self.overrides = profile, data or None, dict(settings or {})
        self.settings = Settings.resolve("moe-released", profile, **self.overrides)
        self.seeds, self.seeds_asked = int(seeds) or suite.SEEDS[profile], int(seeds)

    def streams(self, part: str, named: str = "") -> list[str]:
        """The profile's streams whose data can be had, or those `named`, as in "cifar100 10, imagenet-r"."""
        extra = [s for s in suite.IF_SUPPLIED.get((part, self.profile), []) if supplied(s.split()[0], self.data)]
        available = []
        for stream in text.listed(named) or suite.STREAMS[part][self.profile] + extra:
            stream = f"{stream} {BENCHMARKS[stream].steps}" if stream in BENCHMARKS else stream
            try:
                self._check(stream)
                available.append(stream)
            except MissingError as error:
                self.missing(stream, error)
        return available

    def need(self, part: str, named: str = "") -> str:
        """The one stream without which a notebook has nothing to say."""
        self._check(stream := named or suite.STREAMS[part][self.profile][0])
        return stream

    def job(self, stream: str, method: str = "moe-released", steps: int | None = None, **settings: Any) -> Job:
        """`stream` is a benchmark or a folder, and may end with its steps."""
        benchmark, _, count = stream.rpartition(" ")
        if Path(stream).is_dir() or not count.isdigit():
            return Job(stream, steps, method, self.profile, self.data, self.overrides | settings)
        return self.job(benchmark, method, int(count) if steps is None else steps, **settings)

    def runs(self, stream: str, method: str = "moe-released", seeds: int = 0, **settings: Any) -> Runs:
        """Stored runs are loaded, and the rest are made now. The notebook's own `seeds` outranks this one."""
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        jobs = [self.job(stream, method, **settings, seed=seed) for seed in self._seeds(seeds)]
        return list(map(self._fetch, jobs if learner_class(method).seeded else jobs[:1]))

    def compare(self, streams: Sequence[str], methods: str = "all") -> dict[str, dict[str, Runs]]:
        """Runs by stream and method. `methods` is "all", "paper" (no rivals) or a list.

        To keep a laptop within three hours, rivals get one seed on the streams after the first.
        """
        results: dict[str, dict[str, Runs]] = {stream: {} for stream in streams}
        for stream in streams:
            groups = {
                "all": [*suite.OURS, "zero-shot", *suite.rivals(stream)],
                "paper": ["moe-released", "moe", "zero-shot"],
            }
            for method in groups.get(methods) or text.listed(methods):
                once = self.profile != "paper" and method not in suite.OURS and stream != streams[0]
                try:
                    results[stream][method] = self.runs(stream, method, seeds=int(once))
                except MissingError as error:
                    self.missing(f"{method} on {stream}", error)
        return results

    def per_seed(
        self, compute: Callable[..., Any], stream: str, *arguments: Any, method: str = "moe-released", seeds: int = 0
    ) -> list[pd.DataFrame]:
        """`compute(stream, settings, *arguments)` for each seed, stored and shared out like a run."""
        jobs = (self.job(stream, method, seed=seed) for seed in self._seeds(seeds))
        return [self._fetch(replace(job, table=compute, arguments=arguments)) for job in jobs]

    def _seeds(self, count: int) -> range:
        return range(self.settings.seed, self.settings.seed + (self.seeds_asked or count or self.seeds))

    @abstractmethod
    def _fetch(self, job: Job) -> Any:
        """The job's result."""

    def _check(self, stream: str) -> None:
        """Raises MissingError if the stream's data cannot be had. A plan assumes that it can."""
        return

    def missing(self, what: str, error: Exception) -> None:
        print(f"Not run: {what}. {error}")

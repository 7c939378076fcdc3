"""A notebook's assistant: it fetches runs at a profile, and files what the notebook makes of them."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from IPython import get_ipython

from moecl_nb.data.benchmarks import BENCHMARKS
from moecl_nb.data.tasks import Stream
from moecl_nb.errors import InputError, MissingError, unknown
from moecl_nb.files import cache_folder
from moecl_nb.runs.fingerprint import fingerprint
from moecl_nb.runs.job import Job, stored_table
from moecl_nb.runs.methods import Method, method_name
from moecl_nb.runs.record import Record
from moecl_nb.settings import Settings
from moecl_nb.study import captions, suite, text, verdicts
from moecl_nb.study.claims import CLAIMS
from moecl_nb.study.filing import Filing

Runs = list[Record]  # one for each seed
Compared = Mapping[str, Mapping[str, Runs]]  # by stream and method
PLAN: ContextVar[dict[str, Job] | None] = ContextVar("plan", default=None)  # while set, jobs go here and are not run


class Study(Filing):
    def __init__(
        self,
        name: str,
        profile: str,
        data: str = "",
        out: str | Path = "report",
        settings: Mapping[str, Any] | None = None,
        seeds: int = 0,
    ) -> None:
        """`settings` apply to every run. `seeds` = 0 takes the profile's count."""
        _refuse_unknown_parameters()
        super().__init__(name, profile, out)
        self.data, self.overrides = data or None, dict(settings or {})
        self.settings = Settings.resolve("moe-released", profile, **self.overrides)
        self.seeds, self._seeds_asked = int(seeds) or suite.SEEDS[profile], int(seeds)
        self.on_digits = suite.on_digits(profile, self.data)
        self._file("versions", kind="setup", text=repr(self), digits=self.on_digits)

    def __repr__(self) -> str:
        return ", ".join([captions.setup(self.settings), *(f"{key}={value}" for key, value in self.overrides.items())])

    def streams(self, part: str, named: str = "") -> list[str]:
        """The profile's streams whose data can be had, or those `named`, as in "cifar100 10, imagenet-r"."""
        available = []
        for stream in text.listed(named) or suite.streams(part, self.profile, self.data):
            stream = f"{stream} {BENCHMARKS[stream].steps}" if stream in BENCHMARKS else stream
            try:
                available.append(self.need(part, stream))
            except MissingError as error:
                self.missing(stream, error)
        return available

    def need(self, part: str, named: str = "") -> str:
        """The one stream without which a notebook has nothing to say. A plan assumes that its data can be had."""
        stream = named or suite.streams(part, self.profile, self.data)[0]
        if PLAN.get() is None:
            self.job(stream).stream()
        return stream

    def job(
        self, stream: str | Path, method: Method = "moe-released", steps: int | None = None, **settings: Any
    ) -> Job:
        """`stream` is a benchmark or a folder, and may end with its steps."""
        benchmark, _, count = str(stream).rpartition(" ")
        if Path(stream).is_dir() or not count.isdigit():
            return Job(str(stream), steps, method, self.profile, self.data, self.overrides | settings)
        return self.job(benchmark, method, int(count) if steps is None else steps, **settings)

    def prepare(self, stream: str, method: Method = "moe-released", **settings: Any) -> tuple[Stream, Settings]:
        job = self.job(stream, method, **settings)
        return job.stream(), job.settings

    def runs(self, stream: str, method: Method = "moe-released", seeds: int = 0, **settings: Any) -> Runs:
        """Stored runs are loaded, and the rest are made now. The notebook's own `seeds` outranks this one."""
        jobs = [self.job(stream, method, **settings | {"seed": seed}) for seed in self._seeds(seeds, settings)]
        jobs = jobs if "seed" in jobs[0].reads else jobs[:1]
        if (plan := PLAN.get()) is not None:
            return [plan.setdefault(job.identity, job) for job in jobs]  # type: ignore[misc]
        return [job.result() for job in jobs]

    def compare(self, streams: Sequence[str], methods: Method | Sequence[Method] = "all") -> dict[str, dict[str, Runs]]:
        """Runs by stream and method. `methods` is "all", "paper" (no rivals), or a list of names and classes."""
        streams = [streams] if isinstance(streams, str) else streams
        asked = (
            text.listed(methods) if isinstance(methods, str) else [methods] if isinstance(methods, type) else methods
        )
        if len(set(map(method_name, asked))) < len(set(asked)):
            raise InputError("Two of these methods have one name, so a table could not tell them apart. Rename one.")
        results: dict[str, dict[str, Runs]] = {stream: {} for stream in streams}
        for stream in streams:
            groups: dict[Method, Sequence[Method]] = {"paper": ["moe-released", "moe", "zero-shot"]}
            groups["all"] = [*suite.OURS, "zero-shot", *suite.rivals(str(stream))]
            for method in (method for name in asked for method in groups.get(name, [name])):
                try:
                    results[stream][method_name(method)] = self.runs(stream, method)
                except MissingError as error:
                    self.missing(f"{method_name(method)} on {stream}", error)
        return results

    def claim(self, key: str, comparisons: Iterable[verdicts.Comparison], behind: str, stored_at: str = "") -> None:
        if self.on_digits and not stored_at:
            comparisons = (comparison._replace(obstacle=verdicts.DIGITS) for comparison in comparisons)
        super().claim(key, comparisons, behind, stored_at)

    def judge_rivals(self, results: Compared, smaller: Compared | None = None) -> None:
        """Does moe-released beat each rival, on each stream that both ran? `smaller` has rivals with less memory."""
        found: dict[str, list[verdicts.Comparison]] = {}
        for stream, runs in results.items():
            for rival in runs if "moe-released" in runs else []:
                if (key := f"{runs[rival][0].stream.kind} {rival}") in CLAIMS:
                    frozen = runs.get("zero-shot") or self.runs(stream, "zero-shot")
                    cut = (smaller or {}).get(stream, {}).get(rival)
                    against = verdicts.against_rival(stream, runs["moe-released"], runs[rival], frozen, cut)
                    found.setdefault(key, []).extend(against)
        for key, comparisons in found.items():
            self.claim(key, comparisons, f"table-{CLAIMS[key].notebook[3:]}")  # its notebook's main table

    def per_seed(
        self, compute: Callable[..., Any], stream: str, *arguments: Any, method: str = "moe-released", seeds: int = 0
    ) -> list[pd.DataFrame]:
        """The table `compute(stream, settings, *arguments)` for each seed, stored and shared out like a run."""
        jobs = (self.job(stream, method, seed=seed) for seed in self._seeds(seeds, {}))
        tables = [replace(job, table=compute, arguments=arguments) for job in jobs]
        if (plan := PLAN.get()) is not None:
            return [plan.setdefault(job.identity, job) for job in tables]
        return [captions.resting_on(job.result(loaded := job.stream()), [loaded, job.settings]) for job in tables]

    def remember(self, compute: Callable[..., pd.DataFrame], *arguments: Any) -> pd.DataFrame:
        """The table `compute(*arguments)`, stored until its code, or anything that it uses, changes."""
        file = cache_folder("runs") / f"{fingerprint(compute, arguments)}.parquet"
        table = stored_table(file, lambda: compute(*arguments))
        used = [argument for argument in arguments if isinstance(argument, Settings | Stream | Record)]
        return captions.resting_on(table, [table, *used])

    def _seeds(self, count: int, settings: Mapping[str, Any]) -> range:
        first = int(settings.get("seed", self.settings.seed))
        return range(first, first + (self._seeds_asked or count or self.seeds))


def is_headless() -> bool:
    """papermill and nbmake run cells with nobody to answer a prompt."""
    return not getattr(getattr(get_ipython(), "kernel", None), "_allow_stdin", False)


def _refuse_unknown_parameters() -> None:
    """papermill only warns of a misspelt parameter. The cell that it injects follows the notebook's own."""
    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    for declared, injected in zip(cells, cells[1:], strict=False):
        if injected.startswith("# Parameters\n") and (extra := _assigned(injected) - _assigned(declared)):
            raise unknown("notebook parameter", min(extra), sorted(_assigned(declared)))


def _assigned(cell: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name)}

"""Which runs the notebooks will ask for. Their cells tagged `plan` are executed, and no run is made."""

import tempfile
from typing import Any

from moecl_nb.study import notebooks
from moecl_nb.study.experiment import Experiment
from moecl_nb.study.job import Job
from moecl_nb.study.notebook import Study


class Planner(Experiment):
    """Stands in for a notebook's Study. It hands back each job in place of its result."""

    def __init__(self, study: Study, found: dict[str, Job]) -> None:
        super().__init__(study.profile, study.data, study.overrides, study.seeds_asked)
        self.found = found

    def _fetch(self, job: Job) -> Job:
        return self.found.setdefault(job.identity, job)


def jobs(configured: notebooks.Configured) -> list[Job]:
    """Each distinct run once, in the order that the notebooks ask."""
    found: dict[str, Job] = {}
    for path, parameters in configured.items():
        names: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as scratch:  # a Study files its setup there, and not in the report
            for cell in notebooks.read(path).cells:
                if {"parameters", "plan"} & set(tags := cell.metadata.get("tags", [])):
                    exec(compile(cell.source, path, "exec"), names)
                if "parameters" in tags:
                    names |= parameters | {"out": scratch}
                if isinstance(study := names.get("study"), Study):
                    names["study"] = Planner(study, found)
    return list(found.values())

"""Which runs the notebooks will ask for. Their cells tagged `plan` are executed, and no run is made."""

import ast
import tempfile
from typing import Any

from moecl_nb.report import notebooks
from moecl_nb.runs.job import Job
from moecl_nb.study.notebook import PLAN


def jobs(configured: notebooks.Configured) -> list[Job]:
    """Each distinct run once, in the order that the notebooks ask."""
    token = PLAN.set(found := dict[str, Job]())
    try:
        for path, parameters in configured.items():
            names: dict[str, Any] = {"__name__": "__main__"}
            with tempfile.TemporaryDirectory() as scratch:  # a Study files its setup there, and not in the report
                for cell in notebooks.read(path).cells:
                    if {"parameters", "plan"} & set(tags := cell.metadata.get("tags", [])):
                        _execute(cell.source, names)
                    if "parameters" in tags:
                        names |= parameters | {"out": scratch}
    finally:
        PLAN.reset(token)
    return list(found.values())


def _execute(cell: str, names: dict[str, Any]) -> None:
    """A statement at a time, as IPython does: a function then gets the same bytecode, and so the same key."""
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), names)

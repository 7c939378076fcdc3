"""Run notebooks through papermill, and rebuild the report after each."""

import json
import logging
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import papermill

from moecl_nb.data.catalogue import data_folder
from moecl_nb.errors import InputError, unknown
from moecl_nb.files import write_whole
from moecl_nb.settings import Settings
from moecl_nb.study import notebooks, report


def configure(
    names: Sequence[str], profile: str, data: Path | None, out: Path, assignments: Mapping[str, str]
) -> notebooks.Configured:
    """`assignments` are settings, or parameters of the chosen notebooks."""
    common = {"profile": profile, "data": str(data_folder(data) or ""), "out": str(out.resolve())}
    paths = notebooks.find(names)
    declared = {path: set(papermill.inspect_notebook(path)) for path in paths}
    parameters = set().union(*declared.values()) - {*common, "settings"}
    settings = {key: value for key, value in assignments.items() if key not in parameters}
    if misspelt := sorted(settings.keys() - Settings.model_fields.keys()):
        raise unknown("setting or notebook parameter", misspelt[0], [*Settings.model_fields, *sorted(parameters)])
    Settings.resolve("moe-released", profile, **settings)
    if (out / "index.html").exists() and not (out / "entries").is_dir():
        raise InputError(f"{out} holds an index.html that is not a report. Choose another --out.")
    given = common | {"settings": settings} | {key: assignments[key] for key in parameters & assignments.keys()}
    return {path: {key: value for key, value in given.items() if key in declared[path]} for path in paths}


def reproduce(configured: notebooks.Configured, out: Path) -> list[str]:
    """Returns what failed or was missing."""
    failures = []
    for number, (path, parameters) in enumerate(configured.items(), 1):
        print(f"[{number}/{len(configured)}] {path.stem}", file=sys.stderr)
        start = time.perf_counter()
        entries = _execute(path, parameters, out)
        report.write(out)
        failures += [entry["text"] for entry in entries.values() if entry["kind"] in ("missing", "failed")]
        for line in [*entries.get("answer", {}).get("findings", []), f"{time.perf_counter() - start:.0f} s"]:
            print(f"    {line}", file=sys.stderr)
    return list(dict.fromkeys(failures))


def _execute(path: Path, parameters: dict[str, Any], out: Path) -> dict[str, Any]:
    """Run one notebook, keep the executed copy even if it fails, and return what it filed for the report."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    file, failure = out / "entries" / f"{path.stem}.json", {}
    file.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        executed = Path(scratch, path.name)
        try:
            papermill.execute_notebook(
                path,
                executed,
                parameters,
                progress_bar=False,
                log_output=True,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                extra_arguments=["--log-level=ERROR"],
            )
        except (papermill.PapermillExecutionError, RuntimeError) as error:  # the second is a kernel that died
            failure = {"failure": {"kind": "failed", "text": f"{path.stem}: {getattr(error, 'evalue', error)}"}}
        notebook = notebooks.read(executed)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress bars have been shown already
            cell.outputs = [output for output in cell.outputs if "\r" not in output.get("text", "")]
    notebooks.write(notebook, out / "notebooks" / path.name)
    report.write_notebook_page(notebook, out / "notebooks" / f"{path.stem}.html")
    entries = (json.loads(file.read_bytes()) if file.exists() else {}) | failure
    write_whole(file, json.dumps(entries, indent=1).encode())
    return entries

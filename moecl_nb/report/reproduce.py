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
from moecl_nb.errors import unknown
from moecl_nb.files import writing
from moecl_nb.ownership import OwnedFolder
from moecl_nb.progress import without_progress
from moecl_nb.report import notebooks, pages
from moecl_nb.settings import Settings
from moecl_nb.study.report_folder import report_folder


def configure(
    names: Sequence[str], profile: str, data: Path | None, out: Path, assignments: Mapping[str, str]
) -> notebooks.Configured:
    """`assignments` are settings, or parameters of the chosen notebooks."""
    common = {"profile": profile, "data": str(data_folder(data) or ""), "out": str(out.resolve())}
    paths = notebooks.find(names)
    declared = {path: set(papermill.inspect_notebook(_literal(path))) for path in paths}
    parameters = set().union(*declared.values()) - {*common, "settings"}
    settings = {key: value for key, value in assignments.items() if key not in parameters}
    if misspelt := sorted(settings.keys() - Settings.model_fields.keys()):
        raise unknown("setting or notebook parameter", misspelt[0], [*Settings.model_fields, *sorted(parameters)])
    Settings.resolve("moe-released", profile, **settings)
    report_folder(out).check()
    given = common | {"settings": settings} | {key: assignments[key] for key in parameters & assignments.keys()}
    return {path: {key: value for key, value in given.items() if key in declared[path]} for path in paths}


def reproduce(configured: notebooks.Configured, out: Path) -> list[str]:
    """Returns what failed or was missing."""
    failures = []
    for number, (path, parameters) in enumerate(configured.items(), 1):
        print(f"[{number}/{len(configured)}] {path.stem}", file=sys.stderr)
        start = time.perf_counter()
        entries = _execute(path, parameters, report_folder(out))
        pages.write(out)
        failures += [entry["text"] for entry in entries.values() if entry["kind"] in ("missing", "failed")]
        for line in [*entries.get("answer", {}).get("findings", []), f"{time.perf_counter() - start:.0f} s"]:
            print(f"    {line}", file=sys.stderr)
    return list(dict.fromkeys(failures))


def _literal(path: Path) -> str:
    """papermill takes a path for a format string."""
    return str(path.resolve()).replace("{", "{{").replace("}", "}}")


def _execute(path: Path, parameters: dict[str, Any], folder: OwnedFolder) -> dict[str, Any]:
    """Run one notebook, keep the executed copy even if it fails, and return what it filed for the report."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    filed, failure = f"entries/{path.stem}.json", {}
    folder.remove([filed])
    with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)), notebooks.own_kernel():
        executed = Path(scratch, path.name)
        try:
            papermill.execute_notebook(
                _literal(path),
                _literal(executed),
                parameters,
                kernel_name="python3",
                progress_bar=False,
                log_output=True,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                # After Ctrl-C, the kernel would log that it was shut down in mid-cell.
                extra_arguments=["--log-level=CRITICAL", "--IPKernelApp.capture_fd_output=False"],
            )
        except (papermill.PapermillExecutionError, RuntimeError) as error:  # the second is a kernel that died
            failure = {"failure": {"kind": "failed", "text": f"{path.stem}: {getattr(error, 'evalue', error)}"}}
        notebook = notebooks.read(executed)
    for cell in notebook.cells:
        for output in cell.get("outputs", [])[:]:
            if output.get("name") == "stderr":  # progress has been shown already
                output.text = without_progress(output.text)
                if not output.text:
                    cell.outputs.remove(output)
    folder.write(f"notebooks/{path.name}", notebooks.stamped(notebook))
    pages.write_notebook_page(notebook, path.stem, folder)
    entries = pages.filed_by(path.stem, folder) | failure
    folder.write(filed, json.dumps(entries, indent=1).encode())
    return entries

"""Run notebooks through papermill, and rebuild the report after each."""

import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any

import nbformat
import papermill
import psutil
import torch

from moecl_nb.data import catalogue
from moecl_nb.data.downloads import Download
from moecl_nb.errors import MissingError, unknown
from moecl_nb.files import writing
from moecl_nb.ownership import OwnedFolder
from moecl_nb.progress import without_progress
from moecl_nb.report import notebooks, pages
from moecl_nb.report.paths import without_paths
from moecl_nb.settings import Settings
from moecl_nb.study import suite
from moecl_nb.study.report_folder import report_folder

NOTEBOOK_BYTES = 3e9  # of memory, at `demo`


def configure(
    names: Sequence[str], profile: str, data: Path | None, out: Path, assignments: Mapping[str, str]
) -> notebooks.Configured:
    """`assignments` are settings, or parameters of the chosen notebooks."""
    common = {"profile": profile, "data": str(catalogue.data_folder(data) or ""), "out": str(out.resolve())}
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


def demo_downloads(configured: notebooks.Configured) -> list[Download]:
    """The demo's CIFAR-100, if a notebook would use it and it is not at hand."""
    for path, given in configured.items():
        own_stream = given.get("stream") or given.get("streams")
        if given.get("profile") == "demo" and not own_stream and notebooks.parts_run(path) & suite.ON_DEMO_DATA:
            return catalogue.pending("cifar100", given.get("data"), None, None)
    return []


def fetch_demo_data(configured: notebooks.Configured) -> None:
    """A notebook at `demo` never downloads a dataset: without CIFAR-100 it takes digits."""
    try:
        for download in demo_downloads(configured):
            catalogue.load(download.name, None)
    except MissingError as error:
        print(f"The demo will run on digits, which can judge no claim. {error}", file=sys.stderr)


def reproduce(configured: notebooks.Configured, out: Path) -> list[str]:
    """Returns what failed or was missing."""

    def timed(number: int, path: Path) -> tuple[Path, dict[str, Any], float]:
        sys.stderr.write(f"[{number}/{len(configured)}] {path.stem}\n")
        start = time.perf_counter()
        return path, _execute(path, configured[path], report_folder(out)), time.perf_counter() - start

    failures, cores = [], torch.get_num_threads()
    workers = _at_once(configured, cores)
    with notebooks.own_kernel(cores // workers if workers > 1 else None), _mapping(workers) as each:
        for path, entries, seconds in each(timed, count(1), configured):
            pages.write(out)
            failures += [entry["text"] for entry in entries.values() if entry["kind"] in ("missing", "failed")]
            lines = [f"{path.stem} took {seconds:.0f} s", *entries.get("answer", {}).get("findings", [])]
            print("\n    ".join(lines), file=sys.stderr)
    return list(dict.fromkeys(failures))


def _at_once(configured: notebooks.Configured, cores: int) -> int:
    """The demo's work is too small to fill several cores, so its notebooks run side by side."""
    if any(given.get("profile") != "demo" or given.get("settings") for given in configured.values()):
        return 1
    return max(1, min(cores, len(configured), int(psutil.virtual_memory().available / NOTEBOOK_BYTES), 4))


@contextmanager
def _mapping(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    if workers == 1:
        yield map
        return
    with ThreadPoolExecutor(workers) as pool:
        try:
            yield pool.map
        except BaseException:  # Ctrl-C reaches neither the other threads nor their kernels
            logging.disable()  # each would report that its kernel died
            (stopping := Thread(target=pool.shutdown, kwargs={"cancel_futures": True})).start()
            while stopping.is_alive():  # a thread may be about to start its kernel
                for kernel in psutil.Process().children():
                    with suppress(psutil.NoSuchProcess):
                        kernel.kill()
                stopping.join(0.1)
            raise


def _literal(path: Path) -> str:
    """papermill takes a path for a format string."""
    return str(path.resolve()).replace("{", "{{").replace("}", "}}")


def _execute(path: Path, parameters: dict[str, Any], folder: OwnedFolder) -> dict[str, Any]:
    """Run one notebook, keep the executed copy even if it fails, and return what it filed for the report."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    filed, failure = f"entries/{path.stem}.json", {}
    folder.remove([filed])
    with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)):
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
    del notebook.metadata["papermill"]  # it lists paths
    for cell in notebook.cells:
        for output in cell.get("outputs", [])[:]:
            if output.get("name") == "stderr":  # progress has been shown already
                output.text = without_progress(output.text)
                if not output.text:
                    cell.outputs.remove(output)
    notebook = nbformat.from_dict(without_paths(notebook, parameters))
    folder.write(f"notebooks/{path.name}", notebooks.stamped(notebook))
    pages.write_notebook_page(notebook, path.stem, folder)
    entries = pages.filed_by(path.stem, folder) | failure
    folder.write(filed, json.dumps(without_paths(entries, parameters), indent=1).encode())
    return entries

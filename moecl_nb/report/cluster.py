"""Make runs side by side through submitit: on this machine's GPUs or cores, or on Slurm."""

import copyreg
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import submitit
import torch
from threadpoolctl import threadpool_limits

from moecl_nb.backbone.devices import pick_device
from moecl_nb.backbone.weights import download, hub_file
from moecl_nb.errors import InputError, MissingError
from moecl_nb.progress import progress
from moecl_nb.runs.job import Job
from moecl_nb.settings import Settings
from moecl_nb.study.report_folder import report_folder

WORKER_BYTES = 3e9  # of memory, at the laptop profile
LARGEST_ARRAY = 1000  # Slurm's default limit
# Slurm's own SBATCH_ variables override these, and name the partition and account.
SLURM = {
    "gpu": {"gpus_per_node": 1, "cpus_per_task": 8, "mem": "32G", "time": 240},
    "cpu": {"cpus_per_task": 1, "mem": "4G", "time": 240},
}
Claims = list[tuple[Path, Job]]  # whoever creates the file makes the run, and writes any error in it

# cloudpickle takes a function that names both `torch` and `.classes` to need this module, which it cannot send.
_classes: Any = type(torch.classes)
copyreg.pickle(_classes, lambda _: (import_module, ("torch.classes",)))


def fan_out(jobs: Sequence[Job], slurm: bool, out: Path) -> list[str]:
    """Make the unfinished runs, and name those that failed. Each call logs to a new folder under `out`/logs."""
    if slurm and not shutil.which("sbatch"):
        raise InputError("There is no sbatch on this machine. Start from a Slurm login node, or use --fan-out local.")
    report_folder(out).claim()
    if not (files := _unfinished(jobs)):
        return []
    (logs := out / "logs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=logs)).resolve()
    claims = [(folder / f"run-{number}.txt", job) for number, job in enumerate(files)]
    workers = (_submit_to_slurm if slurm else _submit_here)(claims, folder)
    print(f"Making {len(files)} of {len(jobs)} runs, in {len(workers)} processes.", file=sys.stderr)
    try:
        with progress(None, "Runs", "run", total=len(files)) as bar:
            while _queued(workers) if slurm else not all(worker.done() for worker in workers):
                time.sleep(10 if slurm else 0.5)
                bar.update(sum(file.exists() for file in files.values()) - bar.n)
    except KeyboardInterrupt:
        for worker in workers:
            worker.cancel(check=False)
        raise
    errors = {job: claim.exists() and claim.read_text("utf-8") for claim, job in claims if not files[job].exists()}
    return [f"{job}: {error or 'its process stopped'}" for job, error in errors.items()]


def _unfinished(jobs: Sequence[Job]) -> dict[Job, Path]:
    """Downloads happen here, since a cluster's nodes may be offline. The notebooks report what cannot be had."""
    files, absent = {}, list[list[str]]()  # a download that failed is not tried again for each run
    for job in jobs:
        try:
            if job.downloads not in absent and not (file := job.file()).exists():
                if weights := hub_file(job.settings.backbone):
                    download(*weights)
                files[job] = file
        except MissingError:
            if job.downloads:
                absent.append(job.downloads)
    return files


def _work(claims: Claims, threads: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    for claim, job in claims:
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            continue
        print(job, file=sys.stderr, flush=True)
        try:
            job.result()
        except Exception as error:
            traceback.print_exc()
            claim.write_text(str(error) or type(error).__name__, "utf-8")


def _submit_here(claims: Claims, folder: Path) -> list[Any]:
    """Each worker takes the next free run."""
    executor, gpus = submitit.LocalExecutor(folder), _places(claims[0][1].settings)[: len(claims)]
    executor.update_parameters(timeout_min=60 * 24 * 365)
    threads = max(1, torch.get_num_threads() // len(gpus))
    return [executor.submit(_work, claims, threads, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in gpus]


def _places(settings: Settings) -> list[str]:
    """The GPU that each local worker sees: a worker for each GPU or, without one, for each core that memory allows."""
    device = pick_device(settings.device)
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        return visible.split(",") if device.index is None else [visible]
    fitting = int(psutil.virtual_memory().available / WORKER_BYTES)
    return [""] * (max(1, min(torch.get_num_threads(), fitting)) if device.type == "cpu" else 1)


def _submit_to_slurm(claims: Claims, folder: Path) -> list[Any]:
    """One array, with a task for each run."""
    settings, count = claims[0][1].settings, min(len(claims), LARGEST_ARRAY)
    needs_gpu = settings.device.startswith("cuda") or (settings.device, settings.profile) == ("auto", "paper")
    executor, resources = submitit.SlurmExecutor(folder), SLURM["gpu" if needs_gpu else "cpu"]
    executor.update_parameters(job_name="moecl-nb", **resources)
    try:
        with executor.batch():
            return [executor.submit(_work, claims[i::count], resources["cpus_per_task"], {}) for i in range(count)]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the runs: {error}") from None


def _queued(workers: list[Any]) -> bool:
    """submitit would ask sacct, and wait for ever for a killed task on a cluster that keeps no accounts."""
    queue = subprocess.run(["squeue", "--me", "--noheader", "--format=%F"], capture_output=True, text=True)
    return queue.returncode != 0 or workers[0].job_id.split("_")[0] in queue.stdout.split()

"""Planning a reproduction, and making its runs side by side."""

import re
import subprocess
import sys

import pandas as pd
import psutil
import pytest
import torch
from conftest import cli, command, wait_for_a_checkpoint
from one_node_slurm import slurm  # noqa: F401

from moecl_nb.cli import app
from moecl_nb.errors import InputError, MoeclError
from moecl_nb.files import cache_folder
from moecl_nb.report import notebooks, plan, reproduce
from moecl_nb.runs.job import Size
from moecl_nb.settings import Settings

needs_submitit = pytest.mark.skipif(sys.platform == "win32", reason="submitit needs Linux or macOS")


def planned(names, profile, tmp_path, **assignments):
    return plan.jobs(reproduce.configure(names, profile, None, tmp_path / "report", assignments))


def records():
    return {file: file.stat().st_mtime_ns for file in cache_folder("runs").glob("*/record.json")}


def test_notebooks_ask_for_runs_only_in_cells_that_the_plan_sees():
    cells = [cell for path in notebooks.find([]) for cell in notebooks.read(path).cells if cell.cell_type == "code"]
    asking = [cell for cell in cells if re.search(r"study\.(runs|compare|per_seed)\(", cell.source)]
    assert asking and all("plan" in cell.metadata.get("tags", []) for cell in asking)


def test_the_plan_lists_a_shared_run_once_and_touches_nothing(tmp_path):
    names = list(map(str, planned(["cil", "ablations"], "paper", tmp_path, streams="cifar100 10", methods="paper")))
    assert len(names) == len(set(names)) and names.count("moe-released on cifar100 10") == 1
    assert "moe-released on cifar100 10, seed=2, tau_lb=0.7" in names
    assert "zero-shot on cifar100 10, seed=1" not in names
    assert not list(tmp_path.iterdir())


def test_the_demo_needs_no_dataset_but_cifar(tmp_path, monkeypatch):
    monkeypatch.setattr("moecl_nb.study.suite.on_digits", lambda *_: False)
    monkeypatch.setattr("moecl_nb.runs.job.Job.size", Size(5, 480, 240))
    assert {name for job in planned([], "demo", tmp_path) for name in job.downloads} == {"cifar100"}


def test_a_dry_run_of_the_whole_paper_needs_no_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = cli("reproduce", "--profile=paper", "--dry-run", "--out", tmp_path / "report")
    assert result.returncode == 0 and not list(tmp_path.iterdir())
    assert "zscl on entity30 15" in result.stdout and "Download: imagenet from ILSVRC/imagenet-1k" in result.stdout
    assert "Download: colorized-mnist" in result.stdout
    assert int(re.search(r"Runs: (\d+), of which 0 are finished", result.stdout)[1]) > 300


@pytest.fixture(params=["local", "slurm"])
def where(request):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return f"--fan-out={request.param}"


@needs_submitit
def test_failed_runs_are_named_and_retried_and_finished_ones_are_skipped(where, quick, colours, tmp_path):
    arguments = "reproduce", "cil", "--out", tmp_path / "report"
    settings = quick | {"streams": colours, "methods": "moe-released, lda, zero-shot"}
    (blocked,) = (job.file().parent for job in planned(["cil"], "demo", tmp_path, **settings) if job.method == "lda")
    blocked.parent.mkdir(parents=True)
    blocked.touch()  # a file where the record's folder must go

    result = cli(*arguments, where, **settings)
    assert result.returncode == 1 and re.findall(r"^- (\S+) on", result.stderr, re.MULTILINE) == ["lda"]
    assert len(before := records()) == 2 and not (tmp_path / "report/index.html").exists()
    assert "Runs: 3, of which 2 are finished" in cli(*arguments, "--dry-run", **settings).stdout

    blocked.unlink()
    result = cli(*arguments, where, **settings)
    assert result.returncode == 0 and "Making 1 of 3 runs" in result.stderr
    assert len(records()) == 3 and before.items() <= records().items()
    assert pd.read_csv(tmp_path / "report/tables/cil.csv").method.tolist() == ["moe-released", "lda", "zero-shot"]


@needs_submitit
def test_a_killed_worker_is_named(where, quick, colours, tmp_path):
    settings = quick | {"streams": colours, "methods": "moe-released", "iterations": 1500}
    arguments = command("reproduce", "cil", where, "--out", tmp_path / "report", **settings)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, encoding="utf-8") as process:
        wait_for_a_checkpoint(process)
        for other in psutil.process_iter(["cmdline"]):
            if "submitit.core._submit" in (words := other.info["cmdline"] or []) and str(tmp_path) in words[-1]:
                other.kill()
        assert "its process stopped" in process.communicate(timeout=120)[1]


def test_on_windows_fan_out_says_what_it_needs(monkeypatch, tmp_path):
    with monkeypatch.context() as windows, pytest.raises(InputError, match="^--fan-out needs Linux or macOS[^\n]*$"):
        windows.setattr("sys.platform", "win32")
        app(["reproduce", "0", "--fan-out=local", f"--out={tmp_path}"], standalone_mode=False)


@needs_submitit
def test_a_login_node_without_a_gpu_sends_cuda_to_the_workers_alone(quick, colours, tmp_path, monkeypatch):
    sent, started = [], {}
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr(
        "submitit.SlurmExecutor._internal_process_submissions", lambda _, calls: sent.extend(calls) or []
    )
    monkeypatch.setattr("moecl_nb.report.cluster._queued", lambda workers: False)
    monkeypatch.setattr(reproduce, "reproduce", lambda configured, out: started.update(configured))
    settings = quick | {"device": "cuda", "streams": colours, "methods": "zero-shot"}
    arguments = command("reproduce", "cil", "--fan-out=slurm", "--out", tmp_path / "report", **settings)[3:]
    with pytest.raises(MoeclError, match="its process stopped"):  # this Slurm starts nothing
        app(arguments, standalone_mode=False)
    ((_, job),) = sent[0].args[0]
    assert job.settings.device == "cuda"

    job.file().parent.mkdir(parents=True)
    job.file().touch()
    app(arguments, standalone_mode=False)
    assert [given["settings"].keys() for given in started.values()] == [quick.keys() - {"device"}]


@needs_submitit
def test_each_visible_gpu_gets_one_worker(monkeypatch):
    from moecl_nb.report import cluster

    monkeypatch.setattr(cluster, "pick_device", lambda name: torch.device("cuda" if name == "auto" else name))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert cluster._places(Settings()) == ["2", "5"]
    assert cluster._places(Settings(device="cuda:1")) == ["2,5"]
    assert set(cluster._places(Settings(device="cpu"))) == {""}

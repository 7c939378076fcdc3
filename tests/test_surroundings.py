"""Odd paths, another environment's kernel, Ctrl-C, and a cache that is limited or read-only."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from conftest import command, job
from stand_in_hub import parquet, picture

from moecl_nb.backbone.cache import TrunkCache
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder
from moecl_nb.report import notebooks, reproduce

ODD = "copy {1} [old]"


def write_notebook(path, code):
    cells = [nbformat.v4.new_markdown_cell("# Mine"), nbformat.v4.new_code_cell(code)]
    cells.insert(1, nbformat.v4.new_code_cell('out = ""\nprofile = "demo"', metadata={"tags": ["parameters"]}))
    kernel = {"name": "python3", "display_name": "Python", "language": "python"}
    path.parent.mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


@pytest.fixture
def stale_kernel(tmp_path, monkeypatch):
    (folder := tmp_path / "jupyter/kernels/python3").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": ["removed/python"], "display_name": "old"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))


def test_a_notebook_at_an_odd_path_runs_in_our_python(tmp_path, stale_kernel):
    path, out = (
        write_notebook(tmp_path / ODD / f"{ODD}.ipynb", "import sys; print(sys.prefix.encode().hex())"),
        tmp_path / ODD / ODD,
    )
    assert reproduce.reproduce(reproduce.configure([str(path)], "demo", None, out, {}), out) == []
    assert notebooks.read(out / "notebooks" / path.name).cells[-1].outputs[0].text.strip() == sys.prefix.encode().hex()
    assert os.environ["JUPYTER_PATH"] == str(tmp_path / "jupyter")


def test_lab_offers_our_python(tmp_path, stale_kernel, monkeypatch):
    from jupyter_client.kernelspec import get_kernel_spec

    monkeypatch.setattr(subprocess, "call", lambda _: get_kernel_spec("python3").argv[0])
    assert notebooks.open_lab(tmp_path / "lab", []) == sys.executable


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_stops_reproduce_and_its_kernels_without_a_traceback(count, tmp_path, monkeypatch):
    import psutil

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    threads = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    started, at_once = (
        [tmp_path / f"started-{n}" for n in range(count)],
        min(count, int(subprocess.check_output(threads))),
    )
    paths = [
        write_notebook(tmp_path / f"slow{n}.ipynb", f"import time; open({str(file)!r}, 'w'); time.sleep(300)")
        for n, file in enumerate(started)
    ]
    words = command("reproduce", *paths, "--out", tmp_path / "report")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, inherited)
        while not all(file.exists() for file in started[:at_once]):
            assert process.poll() is None
            time.sleep(0.05)
        kernels = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and sorted(said.splitlines()) == [
        f"[{n + 1}/{count}] slow{n}" for n in range(at_once)
    ]
    assert kernels and not any(kernel.is_running() for kernel in kernels)


def test_a_read_only_cache_serves_a_finished_run_on_parquet_at_an_odd_path(tmp_path, tiny_clip, monkeypatch):
    (folder := tmp_path / ODD).mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.parquet").write_bytes(parquet([(picture(n), n) for n in (0, 1)], ["cat", "dog"]))
    first = job(folder, "zero-shot", backbone=tiny_clip).result()
    assert sorted(label.name for label in first.stream.classes) == ["cat", "dog"]

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)  # every write and lock starts with it; root ignores permissions
    assert job(folder, "zero-shot", backbone=tiny_clip).result().metrics == first.metrics
    (folder / "test.parquet").touch()
    with pytest.raises(OSError, match="Cannot write to .*tables: Read-only"):
        job(folder, "zero-shot", backbone=tiny_clip).result()
    assert len(list(cache_folder("tables").iterdir())) == 2


@pytest.mark.parametrize(
    ("text", "size"), [("10GB", 10**10), ("10 g", 10**10), ("0.5", 5 * 10**8), ("500MB", 5 * 10**8), ("", 10**10)]
)
def test_the_cache_limit_may_have_a_unit(monkeypatch, text, size):
    monkeypatch.setenv("MOECL_CACHE_GB", text)
    assert TrunkCache("cut", np.dtype("f4")).cap == size


@pytest.mark.parametrize("text", ["lots", "-1", "1,5", "1,5GB", "nan"])
def test_a_cache_limit_that_is_no_size_is_named(monkeypatch, text):
    monkeypatch.setenv("MOECL_CACHE_GB", text)
    with pytest.raises(InputError, match="MOECL_CACHE_GB must be a size"):
        TrunkCache("cut", np.dtype("f4"))

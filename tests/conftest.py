import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from moecl_nb.files import cache_folder

TINY = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 12, "width": 32, "patch_size": 16, "head_width": 16},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 24, "heads": 2, "layers": 12},
}
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
COLOURS |= {"yellow": (220, 220, 30), "white": (230, 230, 230), "black": (20, 20, 20)}
TASKS = [("red", "green"), ("blue", "yellow"), ("white", "black")]
DATA = os.environ.get("MOECL_DATA")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_data = pytest.mark.skipif(not DATA, reason="MOECL_DATA is not set")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A 12-block CLIP with seeded random weights, as a folder. The stored format-1 model depends on its bytes."""
    import open_clip

    folder, draw, weights = tmp_path_factory.mktemp("tiny-clip"), np.random.RandomState(0), {}
    for name, tensor in sorted(open_clip.CLIP(**TINY).state_dict().items()):
        is_gain = "ln_" in name and name.endswith("weight")
        weights[name] = np.asarray(is_gain + 0.08 * draw.standard_normal(tensor.shape), np.float32)
    weights["logit_scale"] = np.array(3.0, np.float32)
    save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    return str(folder)


@pytest.fixture
def quick(tiny_clip):
    """Settings that make a learner take a moment."""
    return {
        "backbone": tiny_clip,
        "iterations": 6,
        "batch_size": 16,
        "rank": 4,
        "device": "cpu",
        "precision": "float32",
    }


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MOECL_DATA", raising=False)


def swatches(names, count=8, seed=0):
    """Noisy patches of colour, and their names."""
    rng, labels = np.random.default_rng(seed), [name for name in names for _ in range(count)]
    return [(COLOURS[name] + rng.normal(0, 25, (20, 24, 3))).clip(0, 255).astype(np.uint8) for name in labels], labels


def write_classes(folder, names, count=4, seed=0):
    for i, (image, name) in enumerate(zip(*swatches(names, count, seed), strict=True)):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, name, f"{i}.png"))
    return Path(folder)


@pytest.fixture
def colours(tmp_path):
    """A benchmark folder of six classes."""
    write_classes(tmp_path / "colours/train", COLOURS, 8)
    return write_classes(tmp_path / "colours/test", COLOURS, 4, seed=1).parent


def command(*arguments, **settings):
    return [sys.executable, "-m", "moecl_nb", *map(str, arguments), *(f"--set={k}={v}" for k, v in settings.items())]


def cli(*arguments, **settings):
    return subprocess.run(command(*arguments, **settings), capture_output=True, encoding="utf-8")


def wait_for_a_checkpoint(process):
    """The folder of a run that has finished a task, and is still going."""
    while not (saved := list(cache_folder("runs").glob("*/model/model.json"))):
        assert process.poll() is None
        time.sleep(0.01)
    return saved[0].parents[1]


def job(benchmark, method="moe-released", steps=None, profile="laptop", data=None, **settings):
    from moecl_nb.runs.job import Job

    return Job(str(benchmark), steps, method, profile, data, settings)


def prepare(*arguments, **options):
    """A run's stream and settings."""
    return (asked := job(*arguments, **options)).stream(), asked.settings


def cells(notebook, *tags, **parameters):
    """The names that a shipped notebook defines, after its parameters and its cells with any of these tags have run."""
    from moecl_nb.report import notebooks

    names = {"__name__": "__main__"}
    for cell in notebooks.read(*notebooks.find([notebook])).cells:
        if {"parameters", *tags} & set(own := cell.metadata.get("tags", [])):
            exec(compile(cell.source, notebook, "exec"), names)
        if "parameters" in own:
            names |= parameters
    return names

"""What a reproduction will take: its runs, its downloads and, roughly, its time on this machine."""

import math
import re
from collections.abc import Sequence
from typing import Any

from huggingface_hub import try_to_load_from_cache

from moecl_nb.backbone.devices import pick_device
from moecl_nb.backbone.weights import backbone_id, hub_file
from moecl_nb.cli.speed import product_rate
from moecl_nb.data import catalogue
from moecl_nb.data.downloads import Download
from moecl_nb.report import notebooks, plan
from moecl_nb.runs.estimate import duration
from moecl_nb.runs.job import Job
from moecl_nb.settings import RECIPES
from moecl_nb.study.suite import OURS, STREAMS

BLOCK = 24 * 768**2  # operations for one token in one block of a ViT-B
CPU_SHARE, GPU_SHARE = 0.85, 0.4  # of a large product's rate; the second is a guess
STEP_SECONDS = 0.012  # for each training step, beyond its arithmetic
UNTRAINED = ("zero-shot", "lda", "rail")
ON_EMBEDDINGS = (*UNTRAINED, "rapf", "proof", "clap4clip")  # they see each image once
CLIP_GB, RESNET_GB, WEIGHTS_GB = 0.6, 0.1, {"RN50": 0.4, "ViT-B-16-in21k": 0.4}
RESNET_FILE = "timm/resnet50.a1_in1k", "model.safetensors"  # notebook 09's
# Notebooks that use CLIP and plan no run, and whether each reads a benchmark.
WITHOUT_RUNS = {"01-method": True, "09-colorized-mnist": False, "10-playground": True, "12-your-own-images": False}


def _operations(job: Job) -> tuple[float, float]:
    """For one image: in the trunk, and above it. A bottleneck shares nearly all of its first block."""
    settings = job.settings
    tokens = 197 if "16" in backbone_id(settings.backbone).split("/")[0] else 50
    above = settings.depth - (0.7 if job.method == "dia" else 1)
    first = 0.1 if settings.adapter == "bottleneck" or job.method == "moe-adapters" else 0.5
    return BLOCK * tokens * (11.5 - above), BLOCK * (tokens * above + first)


def seconds(job: Job, rate: float) -> float:
    """One run, with the trunk cached where it can be."""
    settings, (tasks, train, test), (trunk, top) = job.settings, job.size, _operations(job)
    steps = tasks * (settings.iterations or settings.epochs * math.ceil(train / tasks / settings.batch_size))
    passes = float(train + test)
    if job.method not in ON_EMBEDDINGS:
        whole = RECIPES["methods"][job.method].get("family") == "distiller"  # weight gradients, and a teacher
        passes += steps * min(settings.batch_size, train / tasks) * (7 if whole else 2.3)
        passes += tasks * (train / 2 + test if job.method in OURS else test / 2)
    return passes * (top + trunk * settings.augment) / rate + (job.method not in UNTRAINED) * steps * STEP_SECONDS


def trunk_seconds(jobs: Sequence[Job], rate: float) -> float:
    """Filling the cache once for each dataset, backbone and cut."""
    operations: dict[tuple, float] = {}
    for job in jobs:
        settings = job.settings
        key = tuple(job.datasets) or job.benchmark, settings.backbone, settings.depth, settings.transform
        needed = 0 if settings.augment else (job.size.train + job.size.test) * _operations(job)[0]
        operations[key] = max(operations.get(key, 0), needed)
    return sum(operations.values()) / rate


def downloads(jobs: Sequence[Job], configured: notebooks.Configured) -> list[Download]:
    """The datasets and weights that are not on this machine."""
    jobs = [*jobs, *(_like_a_run(path.stem, given) for path, given in configured.items() if path.stem in WITHOUT_RUNS)]
    needed = [download for job in jobs for download in job.pending]
    backbones = dict.fromkeys(job.settings.backbone for job in jobs)
    weights = {hub_file(backbone): WEIGHTS_GB.get(backbone, CLIP_GB) for backbone in backbones}
    for given in (own for path, own in configured.items() if path.stem == "09-colorized-mnist"):
        weights[RESNET_FILE] = RESNET_GB
        if given["profile"] != "demo":
            needed += catalogue.pending("colorized-mnist", given["data"], None, None)
    for file, gigabytes in weights.items():
        if file and not try_to_load_from_cache(*file):
            needed.append(Download("weights", file[0], gigabytes))
    return list(dict.fromkeys(needed))


def _like_a_run(notebook: str, given: dict[str, Any]) -> Job:
    """A job that needs the benchmark and the weights that this notebook does."""
    default = STREAMS["ablation"][given["profile"]][0] if WITHOUT_RUNS[notebook] else "digits"
    benchmark = re.sub(r" \d+$", "", given.get("stream") or default)
    return Job(benchmark, None, "moe-released", given["profile"], given.get("data"), given["settings"])


def download_total(configured: notebooks.Configured) -> str:
    """One line, or none if all is on this machine. No data is read, and no server is asked."""
    return _total(downloads(plan.jobs(configured), configured))


def _total(needed: Sequence[Download]) -> str:
    total = sum(download.gigabytes for download in needed)
    return f"To download: up to {total:.1f} GB in all. --data names local copies of datasets." if needed else ""


def describe(configured: notebooks.Configured) -> str:
    """Nothing is downloaded or run, so a job whose data is absent counts as unfinished."""
    jobs = plan.jobs(configured)
    device = pick_device("cpu" if any(job.settings.device == "cpu" for job in jobs) else "auto")
    rate = product_rate(device) * (CPU_SHARE if device.type == "cpu" else GPU_SHARE)
    left = {job: seconds(job, rate) for job in jobs if job.downloads or not job.file().exists()}
    lines = [f"{duration(left[job]) if job in left else 'finished':>9}  {job}" for job in jobs]
    needed = downloads(jobs, configured)
    lines += ["", *(f"Download: {name} from {source}, up to {size:.2f} GB" for name, source, size in needed)]
    lines += [_total(needed) or "Download: nothing"]
    lines += [f"Runs: {len(jobs)}, of which {len(jobs) - len(left)} are finished."]
    lines += [
        f"Time: about {duration(sum(left.values()))} one after another on this machine's {device.type}, and up to "
        f"{duration(trunk_seconds(list(left), rate))} to fill the trunk cache. This is rough, and leaves out the "
        "notebooks' own work."
    ]
    return "\n".join(lines)

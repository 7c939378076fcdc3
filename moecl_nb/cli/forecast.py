"""What a reproduction will take: its runs, its downloads and, roughly, its time on this machine."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.devices import pick_device
from moecl_nb.backbone.weights import find_weights, forms, hub_file
from moecl_nb.data import catalogue
from moecl_nb.data.benchmarks import BENCHMARKS
from moecl_nb.data.downloads import Download
from moecl_nb.report import notebooks, plan, reproduce
from moecl_nb.runs.estimate import Work, duration, trained_part, unit_costs, work
from moecl_nb.runs.job import Job
from moecl_nb.study.suite import STREAMS

RESNET_FILE, RESNET_GB = ("timm/resnet50.a1_in1k", "model.safetensors"), 0.1  # notebook 09's
# Notebooks that use CLIP and plan no run, and whether each reads a benchmark.
WITHOUT_RUNS = {"01-method": True, "09-colorized-mnist": False, "12-your-own-images": False}


def times(jobs: Sequence[Job], device: str) -> tuple[dict[Job, float], float]:
    """Seconds for each run on a full trunk cache, and to fill that once for each dataset, backbone and cut."""
    runs, filling, measured = {}, dict[tuple, float](), dict[tuple, Work]()
    images = [np.zeros((256, 256, 3), np.uint8)] * (4 if device == "cpu" else 256)
    for job in jobs:
        learner, (tasks, train, test) = job.kind(**job.settings.model_dump()), job.size
        depth = job.settings.depth if "depth" in learner.reads else 1
        settings = job.settings.model_copy(update={"depth": depth, "device": device})
        backbone = Backbone(settings, whole_blocks=settings.method == "dia", stand_in=True)
        cut = backbone.id, depth, backbone.image.whole_blocks, settings.precision
        if (shape := (*cut, settings.text_depth, trained_part(learner)[0])) not in measured:
            measured[shape] = unit_costs(learner, backbone, images)
        trains, tests = ([max(1, total // tasks)] * tasks for total in (train, test))
        cil = job.benchmark not in BENCHMARKS or BENCHMARKS[job.benchmark].kind == "cil"
        count = partial(work, learner, backbone, trains[: settings.stop_after], tests[: settings.stop_after], cil)
        runs[job], cold = (float(np.dot(count([lacking] * 2), measured[shape])) for lacking in (0, 1))
        cache = tuple(job.datasets) or job.benchmark, settings.transform, cut
        filling[cache] = max(filling.get(cache, 0), cold - runs[job])
    return runs, sum(filling.values())


def downloads(jobs: Sequence[Job], configured: notebooks.Configured) -> list[Download]:
    """The datasets and weights that are not on this machine."""
    jobs = [*jobs, *(_like_a_run(path.stem, given) for path, given in configured.items() if path.stem in WITHOUT_RUNS)]
    needed = [download for job in jobs for download in job.pending] + reproduce.demo_downloads(configured)
    for backbone in dict.fromkeys(job.settings.backbone for job in jobs):
        if (file := hub_file(backbone)) and _absent(*file):
            size = sum(tensor.nbytes for tensor in find_weights(backbone).skeleton().parameters())
            needed.append(Download("weights", file[0], size / 1e9))
    for given in (own for path, own in configured.items() if path.stem == "09-colorized-mnist"):
        if _absent(*RESNET_FILE):
            needed.append(Download("weights", RESNET_FILE[0], RESNET_GB))
        if given["profile"] != "demo":
            needed += catalogue.pending("colorized-mnist", given["data"], None, None)
    return list(dict.fromkeys(needed))


def _absent(repository: str, filename: str) -> bool:
    return not any(isinstance(try_to_load_from_cache(repository, form), str) for form in forms(filename))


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
    left, filling = times([job for job in jobs if job.downloads or not job.file().exists()], device.type)
    lines = [f"{duration(left[job]) if job in left else 'finished':>9}  {job}" for job in jobs]
    needed = downloads(jobs, configured)
    lines += ["", *(f"Download: {name} from {source}, up to {size:.2f} GB" for name, source, size in needed)]
    lines += [_total(needed) or "Download: nothing"]
    lines += [f"Runs: {len(jobs)}, of which {len(jobs) - len(left)} are finished."]
    lines += [
        f"Time: about {duration(sum(left.values()))} one after another on this machine's {device.type}, and up to "
        f"{duration(filling)} to fill the trunk cache. This is rough, and leaves out the "
        "notebooks' own work."
    ]
    return "\n".join(lines)

"""What a reproduction will take: its runs, its downloads and, roughly, its time on this machine."""

import math
from collections.abc import Sequence

from huggingface_hub import try_to_load_from_cache

from moecl_nb.backbone.weights import backbone_id, hub_file, pick_device
from moecl_nb.data import catalogue
from moecl_nb.settings import RECIPES
from moecl_nb.study.job import Job
from moecl_nb.study.speed import product_rate
from moecl_nb.study.suite import OURS

BLOCK = 24 * 768**2  # operations for one token in one block of a ViT-B
SHARE_OF_RATE = {"cpu": 0.85, "cuda": 0.4, "mps": 0.4}  # of a large product's; only the first is measured
STEP_SECONDS = 0.02  # for each training step, beyond its arithmetic
UNTRAINED = ("zero-shot", "lda", "rail")
ON_EMBEDDINGS = (*UNTRAINED, "rapf", "proof", "clap4clip")  # they see each image once


def _blocks(job: Job) -> tuple[float, float]:
    """Operations for one image: in the trunk, and above it."""
    depth, tokens = job.settings.depth, 197 if "16" in backbone_id(job.settings.backbone).split("/")[0] else 50
    above = depth - 0.5 if job.method == "dia" else depth - 1
    return BLOCK * tokens * (11.2 - above), BLOCK * (tokens * above + 1)


def seconds(job: Job, rate: float) -> float:
    """One run, with the trunk cached where it can be."""
    settings, (tasks, train, test), (trunk, top) = job.settings, job.size, _blocks(job)
    steps = tasks * (settings.iterations or settings.epochs * math.ceil(train / tasks / settings.batch_size))
    steps = 0 if job.method in UNTRAINED else steps
    if job.method in ON_EMBEDDINGS:
        passes = float(train + test)
    else:
        taught = job.method == "dia" or RECIPES["methods"][job.method].get("family") == "distiller"
        training = steps * min(settings.batch_size, train / tasks) * (6 if taught and job.method != "dia" else 2.3)
        passes = training + (train * tasks / 2 + test * tasks if job.method in OURS else train + test * tasks / 2)
    operations = passes * (top + trunk * settings.augment)
    return (2 if job.table else 1) * (operations / rate + steps * STEP_SECONDS)


def trunk_seconds(jobs: Sequence[Job], rate: float) -> float:
    """Filling the cache once for each dataset, backbone and cut."""
    operations: dict[tuple, float] = {}
    for job in jobs:
        key = tuple(job.datasets) or job.benchmark, job.settings.backbone, job.settings.depth, job.settings.transform
        needed = 0 if job.settings.augment else (job.size.train + job.size.test) * _blocks(job)[0]
        operations[key] = max(operations.get(key, 0), needed)
    return sum(operations.values()) / rate


def downloads(jobs: Sequence[Job]) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for job in jobs for name in job.downloads):
        size = catalogue.CATALOGUE[name].get("gigabytes")
        lines.append(f"{name} from {catalogue.source(name)}" + (f", up to {size} GB" if size else ""))
    weights = filter(None, map(hub_file, dict.fromkeys(job.settings.backbone for job in jobs)))
    return lines + [f"the weights {file[0]}, about 0.5 GB" for file in weights if not try_to_load_from_cache(*file)]


def describe(jobs: Sequence[Job]) -> str:
    """Nothing is downloaded or run, so a job whose data is absent counts as unfinished."""
    if not jobs:
        return "These notebooks ask for no runs."
    device = pick_device(jobs[0].settings.device if not jobs[0].settings.device.startswith("cuda") else "auto")
    rate = product_rate(device) * SHARE_OF_RATE[device.type]
    left = {job: seconds(job, rate) for job in jobs if job.downloads or not job.file().exists()}
    lines = [f"{_duration(left[job]) if job in left else 'finished':>9}  {job}" for job in jobs]
    lines += ["", *(f"Download: {line}" for line in downloads(list(left)) or ["nothing"])]
    lines += [f"Runs: {len(jobs)}, of which {len(jobs) - len(left)} are finished."]
    lines += [
        f"Time: about {_duration(sum(left.values()))} one after another on this machine's {device.type}, and up to "
        f"{_duration(trunk_seconds(list(left), rate))} to fill the trunk cache. This is rough, and leaves out the "
        "notebooks' own work."
    ]
    return "\n".join(lines)


def _duration(time: float) -> str:
    size, unit = next(pair for pair in [(86400, "days"), (3600, "h"), (60, "min"), (0, "s")] if time >= 2 * pair[0])
    return f"{time / (size or 1):.0f} {unit}"

"""The benchmarks: how each dataset is cut into a stream of tasks."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moecl_nb.data import catalogue, digits
from moecl_nb.data.catalogue import CATALOGUE, Dataset
from moecl_nb.data.names import protocol
from moecl_nb.data.tasks import Kind, Label, Stream, Task
from moecl_nb.errors import InputError, MissingError, unknown
from moecl_nb.settings import FULL_DATA, Settings

XTAIL = [
    *("aircraft", "caltech101", "cifar100", "dtd", "eurosat", "flowers102"),
    *("food101", "mnist", "oxford-pets", "stanford-cars", "sun397"),
]
STAND_INS = ("cifar100-sample", "tiny-entity", "xtail-sample")
SAMPLED_CLASSES = 20  # cifar100-sample has the first classes of the published order
DIGIT_GROUPS = {"chalk": "012", "ink": "345", "neon": "6789"}


class Benchmark(NamedTuple):
    kind: Kind
    steps: int  # the default; a base task (TinyImageNet, subpopulations) is not counted
    datasets: list[str]


BENCHMARKS = {
    "digits": Benchmark("cil", 5, []),
    "digits-parity": Benchmark("subpopulation", 3, []),
    "digits-styles": Benchmark("cross-domain", 3, []),
    **{name: Benchmark("cil", 10, [name]) for name in [*XTAIL, "tiny-imagenet", "imagenet-r", "imagenet-a", "cub200"]},
    "cifar100-sample": Benchmark("cil", 5, ["cifar100"]),
    "entity13": Benchmark("subpopulation", 5, ["imagenet"]),
    "entity30": Benchmark("subpopulation", 4, ["imagenet"]),
    "tiny-entity": Benchmark("subpopulation", 4, ["tiny-imagenet"]),
    "xtail": Benchmark("cross-domain", 11, XTAIL),
    "xtail-sample": Benchmark("cross-domain", 10, XTAIL[1:]),
}


class _Step(NamedTuple):
    """One task before its images are gathered."""

    dataset: Dataset
    labels: dict[str, Label]  # the dataset's classes that arrive, and what each is called
    classes: list[Label]  # what the task's expert chooses among
    name: str = ""
    lr_scale: float = 1.0


class _Request(NamedTuple):
    """All that decides a stream."""

    name: str
    steps: int | None
    data: Path | None
    shots: int | None
    test_shots: int | None
    validation: bool
    order_seed: int | None
    template: str | None
    profile: str

    def sample(self, dataset: Dataset) -> Dataset:
        dataset = dataset.first(self.shots, self.test_shots)
        return dataset.held_out() if self.validation else dataset

    def shuffler(self) -> np.random.RandomState:
        """1993 is the seed that class-incremental papers use where they print no order."""
        return np.random.RandomState(1993 if self.order_seed is None else self.order_seed)

    def load(self, name: str) -> Dataset:
        return self.sample(catalogue.load(name, self.data, self.shots, self.test_shots))


def tags(name: str, steps: int | None) -> tuple[str, ...]:
    """What a recipe may depend on."""
    if name in BENCHMARKS:
        return name, BENCHMARKS[name].kind, f"{steps or BENCHMARKS[name].steps}-steps"
    if not Path(name).exists():
        raise unknown("benchmark or folder", name, BENCHMARKS)
    return "folder", "cil"


def published_size(name: str, steps: int | None, settings: Settings) -> tuple[int, int, int]:
    """About how many tasks, training images and test images a stream has, without its data."""
    kind, default, datasets = BENCHMARKS[name]
    images = np.zeros(2)
    for entry in map(CATALOGUE.__getitem__, datasets):
        rows = np.multiply(entry["rows"], [0.8, 0.2] if len(entry["rows"]) == 1 else 1)
        each = np.minimum(rows / entry["classes"], [settings.shots or np.inf, settings.test_shots or np.inf])
        members = protocol(name).get("superclasses", {}).values()
        images += each * (SAMPLED_CLASSES if name == "cifar100-sample" else sum(map(len, members)) or entry["classes"])
    base_task = kind == "subpopulation" or name == "tiny-imagenet"
    return (steps or default) + base_task, int(images[0]), int(images[1])


def load_stream(name: str, settings: Settings, steps: int | None = None, data: str | Path | None = None) -> Stream:
    """A benchmark by name, or a user's folder or CSV."""
    tags(name, steps)
    if steps is not None and steps < 1:
        raise InputError(f"A stream needs at least one step, not {steps}.")
    chosen = (getattr(settings, field) for field in _Request._fields[3:])
    request = _Request(name, steps, catalogue.data_folder(data), *chosen)
    if name not in BENCHMARKS:  # a user's folder may change at any time
        return _stream(Path(name).resolve().name, "cil", _class_incremental(request))
    roots = [request.data / dataset for dataset in BENCHMARKS[name].datasets if request.data]
    state = [(str(file), file.stat().st_mtime_ns) for root in roots for file in root.rglob("*")]
    return _benchmark(request, hash(tuple(state)))


@lru_cache(maxsize=16)
def _benchmark(request: _Request, _files: int) -> Stream:
    kind, default, _ = BENCHMARKS[request.name]
    if kind == "cil":
        return _stream(request.name, kind, _class_incremental(request))
    build = _subpopulations if kind == "subpopulation" else _domains
    return _stream(request.name, kind, build(request._replace(steps=request.steps or default)))


def _class_incremental(request: _Request) -> list[_Step]:
    name, template = request.name, None
    if name == "digits":
        dataset, template = request.sample(digits.load()), digits.TEMPLATE
    elif name in BENCHMARKS:
        (name,) = BENCHMARKS[name].datasets
        dataset, template = request.load(name), CATALOGUE[name].get("cil_template", CATALOGUE[name]["template"])
    else:
        dataset, name = request.sample(catalogue.load_own(Path(name))), "folder"
    labels = _labels(name, dataset.classes, request.template or template)
    if (order := protocol(name).get("order")) and request.profile in FULL_DATA:  # published with underscores
        prompt = request.template or template or ""
        labels = {key: label._replace(prompt=prompt.replace("{}", label.name)) for key, label in labels.items()}
    order = dataset.classes if name == "digits" else order
    order = order[:SAMPLED_CLASSES] if order and request.name == "cifar100-sample" else order
    if not order or request.order_seed is not None:
        order = request.shuffler().permutation(order or dataset.classes).tolist()
    base = [order[:100]] if name == "tiny-imagenet" else []
    rest = order[100:] if base else order
    steps = request.steps or min(BENCHMARKS[request.name].steps if name in BENCHMARKS else 10, max(1, len(rest) // 2))
    if steps > len(rest):
        raise InputError(f"{len(rest)} classes cannot fill {steps} steps. Ask for at most {len(rest)}.")
    groups = base + [group.tolist() for group in np.array_split(rest, steps)]
    return [_Step(dataset, {key: labels[key] for key in group}, [labels[key] for key in group]) for group in groups]


def _labels(dataset: str, keys: Sequence[str], template: str | None, domain: str = "") -> dict[str, Label]:
    names = protocol(dataset).get("prompt_names", {})
    return {key: Label.named(names.get(key, key), template, domain) for key in keys}


def _subpopulations(request: _Request) -> list[_Step]:
    """Superclasses stay the same; each step brings subclasses that no earlier step had."""
    name, template = request.name, CATALOGUE["imagenet"]["template"]
    members: dict[str, list[str]]
    if name == "digits-parity":
        dataset, template = request.sample(digits.load()), "a photo of an {} number."
        members = {"even": list("02468"), "odd": list("13579")}
        schedules = _take_turns(members, first=2, counts=(3, 6))
    elif name == "tiny-entity":
        dataset, draw = request.load("tiny-imagenet"), request.shuffler()
        members = {key: draw.permutation(ids)[:8].tolist() for key, ids in protocol(name)["superclasses"].items()}
        schedules = _take_turns(members, first=4, counts=(4, 6))
    else:
        dataset, members = request.load("imagenet"), protocol(name)["superclasses"]
        base = [key for keys in members.values() for key in keys[: len(keys) // 2]]
        schedules = {int(count): [base, *later] for count, later in protocol(name)["schedules"].items()}
    if request.steps not in schedules:
        raise InputError(f"{name} has schedules of {', '.join(map(str, schedules))} steps, not {request.steps}.")
    superclasses = {key: Label.named(key, request.template or template) for key in members}
    labels = {key: superclasses[superclass] for superclass, keys in members.items() for key in keys}
    if absent := sorted(labels.keys() - set(dataset.classes)):
        raise MissingError(f"{name} needs ImageNet's classes by WordNet id, and {absent[:3]} are missing.")
    groups = schedules[request.steps]
    return [_Step(dataset, {key: labels[key] for key in group}, list(superclasses.values())) for group in groups]


def _take_turns(members: dict[str, list[str]], first: int, counts: Sequence[int]) -> dict[int, list[list[str]]]:
    """Step 0 has `first` subclasses of each superclass; the rest cycle through the superclasses, as in ISL."""
    turns, start = np.array(list(members.values())).T.ravel(), first * len(members)
    return {n: [part.tolist() for part in [turns[:start], *np.split(turns[start:], n)]] for n in counts}


def _domains(request: _Request) -> list[_Step]:
    _, count, names = BENCHMARKS[request.name]
    if request.steps != count:
        raise InputError(f"{request.name} has one step for each of its {count} domains. Leave out the step count.")
    steps = []
    for name in names or DIGIT_GROUPS:
        keys = DIGIT_GROUPS.get(name)
        entry = CATALOGUE.get(name, {"template": f"a photo of the number {{}} in {name}."})
        dataset = request.sample(digits.load(name)) if keys else request.load(name)
        if request.name == "xtail" and len(dataset.classes) != entry["classes"]:
            raise MissingError(
                f"xtail needs all {entry['classes']} classes of {name}, and found {len(dataset.classes)}. "
                "Supply the full dataset, or run xtail-sample."
            )
        labels = _labels(name, keys or dataset.classes, request.template or entry["template"], domain=name)
        steps.append(_Step(dataset, labels, list(labels.values()), name, entry.get("lr_scale", 1.0)))
    return steps


def _stream(name: str, kind: Kind, steps: list[_Step]) -> Stream:
    classes = list(dict.fromkeys(label for step in steps for label in step.classes))
    tasks, test = [], []
    for t, step in enumerate(steps):
        own = {key: step.classes.index(label) for key, label in step.labels.items()}
        images, targets = zip(*[(image, own[key]) for image, key in step.dataset.train if key in own], strict=True)
        tasks.append(Task(list(images), np.array(targets), step.classes, step.name, step.lr_scale))
        overall = {key: classes.index(label) for key, label in step.labels.items()}
        if not (rows := [(image, overall[key], t) for image, key in step.dataset.test if key in overall]):
            raise InputError(f"Task {t + 1} of {name} ({', '.join(own)}) has no test images. Add some.")
        test += rows
    images, targets, owners = zip(*test, strict=True)
    origin = "; ".join(dict.fromkeys(step.dataset.origin for step in steps))
    complete = all(step.dataset.complete for step in steps) and name not in STAND_INS
    return Stream(name, kind, tasks, Task(list(images), np.array(targets), classes), np.array(owners), origin, complete)

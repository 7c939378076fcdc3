"""The one loop that takes any learner through any stream, saving its place as it goes."""

import io
import json
import platform
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from scipy.special import softmax

from moecl_nb.backbone.cache import stopwatch
from moecl_nb.backbone.devices import release_memory
from moecl_nb.backbone.inputs import Inputs
from moecl_nb.backbone.journal import INTERVAL, Journal
from moecl_nb.data.tasks import Stream
from moecl_nb.errors import MoeclError
from moecl_nb.files import write_whole
from moecl_nb.learning.learner import Learner
from moecl_nb.learning.saving import FIXED
from moecl_nb.method.mixture import votes
from moecl_nb.ownership import clear_cached
from moecl_nb.progress import progress
from moecl_nb.runs.estimate import expected_time
from moecl_nb.settings import Settings

DAMAGE = OSError, ValueError, KeyError, EOFError, BadZipFile, MoeclError  # what a missing or broken file raises
SAVING_SHARE = 0.05  # of a run's time, at most: after a very quick task, doing it again is cheaper than saving
SUMMARY = "record.json"
Arrays = dict[str, np.ndarray]


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:03}.npz"


def read_step(folder: Path, step: int) -> Arrays:
    with np.load(step_file(folder, step)) as arrays:
        return dict(arrays)


def start(kind: type[Learner], stream: Stream, settings: Settings) -> Learner:
    learner = kind(**settings.model_dump())
    if stream.kind == "cross-domain":
        learner.know(stream.classes)
    return learner


def summary_file(folder: Path, stream: Stream, settings: Settings) -> Path:
    """It exists once the run has come as far as the settings ask."""
    stopped = stream.first(settings.stop_after)
    return folder / (SUMMARY if stopped is stream else f"record-{len(stopped.tasks)}.json")


def execute(kind: type[Learner], whole: Stream, settings: Settings, folder: Path, resumable: bool = True) -> None:
    """A run that stops early keeps its model, so that it can go on. A user's class may hold more than we can save."""
    stream, checkpoint, journal = whole.first(settings.stop_after), folder / "model", Journal(folder / "journal")
    if not resumable:
        clear_cached(journal.folder)
    learner = _resumed(kind, stream, settings, folder)
    label = f"{settings.method if resumable else kind.__name__} on {stream.name}"
    if taken := expected_time(learner, stream):
        rest = ". It resumes if stopped." if resumable else ", besides your own code."
        print(f"{label} will take about {taken}{rest}", file=sys.stderr)
    # Outside CIL a step scores the tasks still to come, which only an expert's vote can make up for later.
    scored = stream if stream.kind == "cil" or learner.votes_once else whole
    next_save = 0.0
    for done in _steps(learner, len(stream.tasks), scored, folder, journal, label):
        now = time.perf_counter()
        if resumable and done < len(whole.tasks) and (now >= next_save or done == len(stream.tasks)):
            learner.save(checkpoint, durable=False)
            next_save = now + min((time.perf_counter() - now) / SAVING_SHARE, INTERVAL)
            journal.discard("task-*")
    write_whole(summary_file(folder, whole, settings), json.dumps(_summary(learner), indent=1).encode())
    for finished in [journal.folder, checkpoint][: 1 + (stream is whole)]:
        clear_cached(finished)


def _steps(learner: Learner, total: int, stream: Stream, folder: Path, journal: Journal, label: str) -> Iterator[int]:
    """Learn and score each task that is left of the first `total`, and yield how many are done."""
    with journal.chapter(f"test-{len(stream.tasks)}"):
        test = learner.inputs(stream.test.images)
    done = len(learner.tasks_)
    for step in range(done if learner.votes_once else 0):  # an earlier stop left them fewer test images
        if len((earlier := read_step(folder, step))["distance"]) < len(test):
            with journal.chapter(f"vote-{step}-{total}"):
                _write_step(folder, step, earlier | _vote(learner, step, test, stream))
    for step in progress(range(done, total), label, "task", initial=done, total=total):
        laps: list[float] = []
        with journal.chapter(f"task-{step}/learning"), stopwatch(laps):
            learner.learn(stream.tasks[step])
        with journal.chapter(f"task-{step}/scoring-{total}"), stopwatch(laps):
            if step + 1 == total and not learner.votes_once:  # its time is reported, so it may reuse no earlier work
                test = learner.inputs(stream.test.images)
            observed = observe(learner, test, stream)
        _write_step(folder, step, observed | {"seconds": np.array(laps)})
        release_memory()
        yield step + 1


def observe(learner: Any, test: Inputs, stream: Stream) -> Arrays:
    """What a record holds of the latest task. If experts vote once, the older ones' votes are on record already."""
    if learner.votes_once:
        return _vote(learner, len(learner.tasks_) - 1, test, stream) | learner.flags_._asdict()
    if stream.kind == "cil":  # it does not score the images of tasks still to come
        test = test.first(int(np.sum(stream.test_tasks < len(learner.tasks_))))
    probabilities = softmax(learner.scores(test), axis=1)
    return {"predicted": probabilities.argmax(axis=1), "confidence": probabilities.max(axis=1)}


def _vote(mixture: Any, step: int, test: Inputs, stream: Stream) -> Arrays:
    """What a step's expert says of the test images. With the first comes frozen CLIP's answer, if it is needed."""
    (vote,) = votes([mixture.members_[step]], test, mixture.prompts(stream.classes), stream.known)
    if step == 0 and stream.known[0] > len(vote.classes):
        return vote._asdict() | {"frozen": mixture.zero_shot(test.frozen).cpu().numpy()}
    return vote._asdict()


def _resumed(kind: type[Learner], stream: Stream, settings: Settings, folder: Path) -> Learner:
    """From its last saved task or, failing that, from the start."""
    try:
        learner = kind.load(folder / "model", **settings.model_dump(exclude=FIXED))
        for step in range(len(learner.tasks_)):
            read_step(folder, step)
    except DAMAGE:
        clear_cached(folder / "model")
        learner = start(kind, stream, settings)
    learner.reference_data = stream.reference
    return learner


def _write_step(folder: Path, step: int, arrays: Arrays) -> None:
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    write_whole(step_file(folder, step), file.getvalue())


def _summary(learner: Learner) -> dict[str, Any]:
    device = learner.encoder.device
    return {
        "tasks": len(learner.tasks_),
        "weights": learner.encoder.id,
        "frozen_blocks": len(learner.encoder.image.below),
        **learner.costs(),
        "hardware": hardware(device),
        "precision": learner.encoder.image.arithmetic.precision,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("moecl-nb", "torch", "open_clip_torch", "peft", "numpy")},
        "settings": learner.settings.model_dump(),
    }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} {platform.machine()} threads"

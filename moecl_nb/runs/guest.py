"""A user's own class as a learner. It needs only `partial_fit`, `predict_proba` and `classes_`."""

import linecache
import random
import re
import traceback
from collections import UserList
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.baselines.zero_shot import ZeroShot
from moecl_nb.data.images import open_image
from moecl_nb.data.tasks import Task
from moecl_nb.errors import InputError, checked, located
from moecl_nb.learning.learner import ENCODING, Learner
from moecl_nb.runs.fingerprint import is_users

_in_run: ContextVar[dict[str, Any]] = ContextVar("in_run")  # the settings of the run that is calling a user's class


class Pictures(UserList):
    """A list of RGB PIL images, each decoded when it is asked for, so that a large task takes no memory."""

    def __getitem__(self, index: Any) -> Any:
        return type(self)(self.data[index]) if isinstance(index, slice) else open_image(self.data[index])


def features(images: Any, **settings: Any) -> np.ndarray:
    """Frozen CLIP's embeddings (images, width), not normalised, from the trunk cache.

    Within a run they are from the run's backbone. `settings` can name another `backbone`, `device` or `precision`.
    """
    chunks = ZeroShot(**_in_run.get({}) | settings).in_chunks(images)
    return np.concatenate([inputs.frozen.cpu().numpy() for inputs in chunks] or [np.empty((0, 0), np.float32)])


class Guest(Learner):
    methods = ("zero-shot",)  # whose recipe sets the data and nothing else
    guest: ClassVar[type]
    model_: Any = None

    @property
    def reads(self) -> set[str]:
        return ENCODING | {"seed"}

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """The run's seed reaches `random` and NumPy's global generator, as it does torch's."""
        states, seed = (random.getstate(), np.random.get_state()), [self.settings.seed, len(self.tasks_)]  # noqa: NPY002
        random.seed(repr(seed))
        np.random.seed(seed)  # noqa: NPY002
        token = _in_run.set(self.settings.model_dump(include=ENCODING - {"method"} | {"device"}))
        try:
            yield
        finally:
            _in_run.reset(token)
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        with self._calling(), blaming_the_user(self.guest):
            self.model_ = self.guest() if self.model_ is None else self.model_
            self.model_.partial_fit(Pictures(task.images), self.values[classes[task.targets]].tolist())

    def _scores(self, inputs: Inputs) -> np.ndarray:
        """A class that the user's model does not list gets no probability."""
        with self._calling(), blaming_the_user(self.guest):
            theirs, position = getattr(self.model_, "classes_", None), {name: i for i, name in enumerate(self.values)}
            if theirs is None or isinstance(theirs, set):
                raise InputError(f"{located(self.model_.partial_fit)}: partial_fit must set classes_ to a list.")
            if len(set(theirs := list(theirs)) & position.keys()) != len(theirs):
                raise InputError(
                    f"{located(self.model_.partial_fit)}: classes_ must hold names that partial_fit was given, "
                    f"each once, and holds {theirs[:20]}."
                )
            given = checked(self.model_.predict_proba, (len(inputs), len(theirs)), Pictures(inputs.images))
        if not np.isfinite(given).all() or (given < 0).any() or not given.any(axis=1).all():
            raise InputError(
                f"{located(self.model_.predict_proba)}: predict_proba must give probabilities, and gave a negative "
                "or infinite value, or a row of zeros. Put scores through a softmax."
            )
        scores = np.full((len(inputs), len(position)), -np.inf)
        with np.errstate(divide="ignore"):
            scores[:, [position[name] for name in theirs]] = np.log(given.astype(float))
        return scores

    def costs(self) -> dict[str, Any]:
        return dict.fromkeys(super().costs())


def hosted(guest: type) -> type[Guest]:
    for name, arguments in {"partial_fit": "images, labels", "predict_proba": "images"}.items():
        if not callable(getattr(guest, name, None)):
            raise InputError(f"{_class_line(guest)}: {guest.__name__} needs the method {name}(self, {arguments}).")
    return type(guest.__name__, (Guest,), {"guest": guest})


def _class_line(guest: type) -> str:
    """Found from one of its methods, since `inspect` cannot find a class that a cell or a script defined."""
    for code in (own.__code__ for own in vars(guest).values() if hasattr(own, "__code__")):
        for line in range(code.co_firstlineno, 0, -1):
            if re.match(rf"\s*class {guest.__name__}\b", linecache.getline(code.co_filename, line)):
                return f"{code.co_filename}, line {line}"
    return f"The class {guest.__name__}"


class UsersError(InputError):
    """An exception that came out of a user's own code."""


@contextmanager
def blaming_the_user(guest: type | None = None) -> Iterator[None]:
    """Name the last line of a user's own code that an exception passed through or, failing that, their class."""
    try:
        yield
    except UsersError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)  # compiled code's have relative paths
        frames[:] = [f for f in frames if is_users(f.filename) and Path(f.filename).is_absolute()]
        what = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        if isinstance(error, SyntaxError):
            raise UsersError(f"{error.filename}, line {error.lineno}: {what}") from error
        if frames:
            last = frames[-1]
            raise UsersError(f"{last.filename}, line {last.lineno}, in {last.name}: {what}\n    {last.line}") from error
        if guest and not isinstance(error, InputError):
            raise UsersError(f"{_class_line(guest)}: {what}") from error
        raise

"""Frozen CLIP, choosing among the classes known so far (Radford et al., 2021)."""

import numpy as np

from moecl_nb.backbone.inputs import Inputs
from moecl_nb.data.tasks import Task
from moecl_nb.learning.learner import Learner


class ZeroShot(Learner):
    methods = ("zero-shot",)

    def _learn(self, task: Task, classes: np.ndarray, rng: np.random.Generator) -> None:
        """The names are all that it learns."""

    def _scores(self, inputs: Inputs) -> np.ndarray:
        return self.zero_shot(inputs.frozen).cpu().numpy()

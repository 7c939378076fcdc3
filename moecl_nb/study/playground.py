"""The temperature playground: sliders over one stream's experts."""

import copy
import io
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from moecl_nb.data.tasks import Stream
from moecl_nb.method import weighting
from moecl_nb.model import ExpertMixture
from moecl_nb.runs.loop import observe
from moecl_nb.runs.record import Record
from moecl_nb.settings import Settings
from moecl_nb.study import diagnostics, pictures, plots

REDRAWS = {  # the panels that each control changes
    "tau": ["confidence", "task_id", "path"],
    "percentile": ["flagged", "confidence", "task_id", "path"],
    "task": ["flagged", "confidence", "task_id", "path"],
    "zeta": ["task_id", "path"],
    "image": ["path"],
}


class Playground:
    """τ and the percentile retrain the chosen task's expert alone; the others keep the recipe's values."""

    def __init__(self, stream: Stream, settings: Settings) -> None:
        self.stream, self.model = stream, ExpertMixture(**settings.model_dump())
        self.test = self.model.inputs(stream.test.images)
        self.steps = [observe(self.model.learn(task), self.test, stream) for task in stream.tasks]
        self.state: dict[str, Any] = {
            "tau": settings.tau_lb,
            "percentile": settings.percentile,
            "zeta": settings.zeta or 0.01,
        }
        self.state |= {"task": min(3, len(stream.tasks)), "image": 0}
        self._retrained = lru_cache(maxsize=64)(self._retrain)
        self.panels: dict[str, Any] = {}

    def _retrain(self, task: int, tau: float, percentile: float) -> dict[str, np.ndarray]:
        model = copy.copy(self.model)
        model.set_params(tau_lb=tau, percentile=percentile)
        model.members_, model.tasks_ = model.members_[:task], model.tasks_[:task]
        model.labels_ = model.labels_[: self.stream.known[task]]
        return observe(model.learn(self.stream.tasks[task]), self.test, self.stream)

    @property
    def record(self) -> Record:
        """The run as the controls now have it."""
        task, steps = self.state["task"] - 1, list(self.steps)
        steps[task] = self._retrained(task, self.state["tau"], self.state["percentile"])
        return Record(self.stream, self.model.settings, steps, {}).reweighted(zeta=self.state["zeta"])

    def change(self, control: str, value: Any) -> None:
        """The callback of every control."""
        self.state[control] = value
        for name in REDRAWS[control]:
            if name in self.panels:
                self.panels[name].value = self.png(name)

    def png(self, panel: str) -> bytes:
        getattr(self, panel)().savefig(file := io.BytesIO(), format="png", dpi=90, pil_kwargs={"compress_level": 1})
        return file.getvalue()

    def flagged(self) -> Figure:
        record, task = self.record, self.state["task"]
        share = 100 * record.steps[task - 1]["flags"].any(axis=0).mean()
        title = f"Task {task}: earlier experts flag {share:.0f}% of its training images"
        return pictures.sheet({title: pictures.flagged(record, task - 1, count=6)})

    def confidence(self) -> Figure:
        confidence, (figure, axes) = 100 * diagnostics.own_confidence(self.record), _panel()
        experts = np.arange(1, len(confidence) + 1)
        inside = self.stream.test_tasks == experts[:, None] - 1
        for shift, images, label, colour in [
            (-0.2, inside, "inside", plots.BLUE),
            (0.2, ~inside, "outside", plots.ORANGE),
        ]:
            axes.bar(
                experts + shift, confidence.mean(axis=1, where=images), 0.4, label=f"{label} its task", color=colour
            )
        axes.set(xlabel="Expert", ylabel="Mean confidence (%)", ylim=(0, 115), title="Does an expert know its limits?")
        axes.set(xticks=experts[:: max(1, len(experts) // 10)], yticks=range(0, 101, 20))
        axes.legend(loc="upper center", ncols=2, borderaxespad=0)
        return figure

    def task_id(self) -> Figure:
        record, (figure, axes) = self.record, _panel()
        predicted = record.scores().argmax(axis=1)
        chosen = diagnostics.class_tasks(record)[predicted]
        right = 100 * np.mean(chosen == self.stream.test_tasks), 100 * np.mean(predicted == self.stream.test.targets)
        plots.heatmap(
            axes,
            diagnostics.task_confusion(record, chosen),
            "Task ID {:.1f}%, Last {:.1f}%".format(*right),
            annotate=False,
        )
        return figure

    def path(self) -> Figure:
        i, test, names = self.state["image"], self.stream.test, self.model.classes_
        votes = [
            v._replace(logits=v.logits[[i]], normalisers=v.normalisers[[i]], distance=v.distance[[i]])
            for v in self.record.votes
        ]
        weights = weighting.log_weights(np.stack([vote.distance for vote in votes]), self.state["zeta"])
        table = weighting.explain(votes, names, weights).nlargest(5, "score")[::-1]
        figure = Figure(figsize=(8.7, 2.4))
        picture, axes = figure.add_axes((0.01, 0.1, 0.2, 0.73)), figure.add_axes((0.46, 0.19, 0.52, 0.68))
        picture.imshow(pictures.thumbnail(test.images[i]))
        picture.set_axis_off()
        picture.set_title(f"{names[test.targets[i]]} (task {self.stream.test_tasks[i] + 1})")
        rows = np.arange(len(table))
        for shift, column, colour in [
            (0.27, "probability", plots.BLUE),
            (0, "weight", plots.GREEN),
            (-0.27, "score", plots.RED),
        ]:
            axes.barh(rows + shift, table[column], 0.27, label=column, color=colour)
        labels = [f"E{row.expert}: {row.best_class[:18]}, MD {row.distance:.0f}" for row in table.itertuples()]
        axes.set(
            yticks=rows, yticklabels=labels, xlim=(0, 1), xlabel="score = probability × weight; the top expert wins"
        )
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=3)
        return figure

    def widget(self) -> Any:
        import ipywidgets as ui

        options = {"continuous_update": False, "style": {"description_width": "6em"}}
        self.controls = {
            "tau": ui.FloatSlider(self.state["tau"], min=0.1, max=2, step=0.05, description="τ", **options),
            "percentile": ui.FloatSlider(
                self.state["percentile"], min=50, max=100, step=1, description="percentile", **options
            ),
            "task": ui.IntSlider(self.state["task"], min=1, max=len(self.steps), description="task", **options),
            "zeta": ui.FloatLogSlider(self.state["zeta"], min=-4, max=0, step=0.25, description="ζ", **options),
            "image": ui.IntSlider(self.state["image"], max=len(self.test) - 1, description="test image", **options),
        }
        for name, control in self.controls.items():
            control.observe(lambda event, name=name: self.change(name, event.new), "value")
        self.panels = {
            name: ui.Image(value=self.png(name), layout={"object_fit": "contain"}) for name in REDRAWS["task"]
        }
        flagged, confidence, task_id, path = self.panels.values()
        sliders = list(self.controls.values())
        return ui.VBox(
            [ui.HBox(sliders[:3]), ui.HBox(sliders[3:]), flagged, ui.HBox([confidence, task_id]), path],
            layout={"align_items": "flex-start"},
        )


def _panel() -> tuple[Figure, Any]:
    """Fixed margins: working out a layout would take longer than drawing."""
    figure = Figure(figsize=(4.3, 3.1))
    return figure, figure.add_axes((0.15, 0.16, 0.8, 0.74))

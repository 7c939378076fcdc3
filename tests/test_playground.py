"""The playground of notebook 10."""

import numpy as np
from conftest import prepare

from moecl_nb.runs.job import run
from moecl_nb.study.playground import Playground


def test_each_playground_control_redraws_its_panels(quick):
    stream, settings = prepare("digits", profile="demo", lr=0.05, **quick)
    playground = Playground(stream, settings)
    playground.widget()
    assert np.array_equal(playground.record.scores(), run("digits", profile="demo", lr=0.05, **quick).scores())
    for control, value, moved, still in [
        ("image", 50, "path", "task_id"),
        ("tau", 0.1, "confidence", "flagged"),
        ("zeta", 1.0, "task_id", "confidence"),
        ("percentile", 50, "flagged", None),
        ("task", 1, "flagged", None),
    ]:
        before = {name: bytes(panel.value) for name, panel in playground.panels.items()}
        playground.change(control, value)
        assert playground.panels[moved].value != before[moved]
        assert still is None or playground.png(still) == before[still]
    playground.controls["image"].value = 7
    assert playground.state["image"] == 7

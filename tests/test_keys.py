"""A stored result is never stale, and never thrown away for a change that cannot affect it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import TASKS, job, swatches, write_classes

from moecl_nb import Study
from moecl_nb.errors import InputError
from moecl_nb.runs import fingerprint as module
from moecl_nb.runs.fingerprint import INERT, code_digest, fingerprint
from moecl_nb.runs.job import DATA, run
from moecl_nb.runs.methods import learner_class
from moecl_nb.settings import METHODS, Settings
from moecl_nb.study import tables

CELL = """
import dataclasses, functools, numpy as np, pandas as pd, torch
from moecl_nb import features
NUMBER, WORDS, ARRAY, TENSOR, FRAME = 1, {"a", "b"}, np.array([1]), torch.tensor([1]), pd.DataFrame({"x": [1]})
UNUSED = 1
def helper(n, default=1):
    return helper(n - 1) if n else default + len([i for i in range(1)])
@functools.lru_cache
def cached(): return 1 + 0
@torch.no_grad()
def wrapped(): return 1 - 0
def enclosing(held): return lambda: held
closure, partial = enclosing(1), functools.partial(helper, default=-1)
class Base:
    level = 1
    @property
    def one(self): return 1 * 1
    @classmethod
    def two(cls): return 2 // 1
    def __len__(self): return 1 ** 1
@dataclasses.dataclass
class Box(Base):
    size: int = 1
    @torch.no_grad()
    def grown(self): return self.size
BOX, bound = Box(size=1), Box(3).grown
class Scaled:
    def __init__(self, function, by): functools.update_wrapper(self, function).by = by
    def __call__(self): return self.by
scaled = Scaled(helper, 5)
def compute():
    used = NUMBER, sorted(WORDS), ARRAY, TENSOR, FRAME, BOX, features, bound, scaled
    return [used, helper(2), cached(), wrapped(), closure(), partial(0), np.sum([1])]
"""
EDITS = [
    *(("= 1, {", "= 2, {"), ('"b"}', '"c"}'), ("array([1])", "array([2])"), ("tensor([1])", "tensor([2])")),
    *(('"x": [1]', '"x": [2]'), ("n, default=1", "n, default=2"), ("range(1)", "range(2)"), ("1 + 0", "1 + 1")),
    *(("1 - 0", "1 - 1"), ("enclosing(1)", "enclosing(2)"), ("default=-1", "default=-2"), ("level = 1", "level = 2")),
    *(("1 * 1", "1 * 2"), ("2 // 1", "2 // 2"), ("1 ** 1", "2 ** 1"), ("(size=1)", "(size=2)"), ("np.sum", "np.max")),
    *(("Box(3)", "Box(4)"), ("helper, 5", "helper, 6")),
]


def defined(source, name="compute"):
    exec(compile(source, "/cell.py", "exec"), names := {"__name__": "__main__"})
    return names[name]


def test_any_edit_to_a_function_or_what_it_uses_gives_a_new_key_and_no_other_does():
    assert all(CELL.count(old) == 1 for old, _ in EDITS)
    keys = [fingerprint(defined(CELL.replace(*edit))) for edit in EDITS]
    harmless = [CELL, "# A remark\n\n" + CELL.replace("UNUSED = 1", "UNUSED = 2")]
    (same,) = {fingerprint(defined(source)) for source in harmless}
    assert len({*keys, same}) == len(EDITS) + 1


def test_a_key_is_the_same_in_another_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    code = CELL + "from moecl_nb.runs.fingerprint import fingerprint; print(fingerprint(compute))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == fingerprint(defined(CELL))


def test_a_neighbouring_module_and_a_named_file_count(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "neighbour.py").write_text("SCALE = 1")
    (file := tmp_path / "data/values.csv").parent.mkdir()
    file.write_text("1")
    sources = ["import neighbour\ndef compute(): return neighbour.SCALE", "def compute():\n import neighbour"]
    sources += [f"def compute(): return {str(path)!r}" for path in (file, file.parent)]
    before, again = ([fingerprint(defined(source)) for source in sources] for _ in range(2))
    sys.modules["neighbour"].SCALE = 2
    file.write_text("2")
    assert before == again and not {*before} & {fingerprint(defined(source)) for source in sources}


@pytest.mark.parametrize(
    "body", ["open(name()).read()", "pd.read_csv(name())", "os.environ['A']", "eval('x')", "next(STREAM)"]
)
def test_what_cannot_be_known_is_computed_again_and_says_why(body, capsys):
    function = defined(f"import os, pandas as pd\nSTREAM = (i for i in [1])\ndef compute(): return {body}")
    assert fingerprint(function) != fingerprint(function) and "cannot be reused" in capsys.readouterr().err


def test_remember_and_per_seed_follow_an_edit(quick, tmp_path, capsys):
    study = Study("mine", "demo", out=tmp_path / "report", settings=quick)
    cell = (
        "import pandas as pd\nSCALE = {}\ndef compute(*_):\n print('ran')\n return pd.DataFrame([SCALE], columns=['x'])"
    )
    for scale, runs in [(1, 2), (1, 0), (2, 2), (1, 0)]:
        compute = defined(cell.format(scale))
        assert study.remember(compute).x[0] == study.per_seed(compute, "digits")[0].x[0] == scale
        assert capsys.readouterr().out.count("ran") == runs


OTHERS = {"seed": 5, "depth": 2, "text_depth": 2, "augment": True, "adapter": "bottleneck", "rank": 3, "lr": 0.02}
OTHERS |= {"domain_lr": True, "batch_size": 5, "iterations": 2, "epochs": 2, "warmup": 1, "smoothing": 0.3}
OTHERS |= {"balance": True, "percentile": 40, "flag": "random", "tau_lb": 0.3, "tau_ub": 2, "temperature": "logit"}
OTHERS |= {"order": "two-phase", "flagged_lr": "cosine", "covariance": "ridge", "ridge": 3, "gaussians": "class"}
OTHERS |= {"zeta": 1, "fallback": "distance", "statistics": "frozen", "blocks": "last", "consulted": 1}
OTHERS |= {"shrinkage": 0.9, "memory": 3, "experts": 4, "distillation": 50, "consolidation": 9, "placement": "mix"}
OTHERS |= {"alignment": "sdc", "margin": 0.5, "patches": 1, "adapter_lr": 0.1}


def test_every_setting_is_tried_below():
    everywhere = {"method", "profile", "device", "precision", "backbone", "transform", "stop_after"}
    assert {*OTHERS, *DATA, *everywhere} == Settings.model_fields.keys()


@pytest.mark.parametrize("method", METHODS)
def test_the_settings_that_a_learner_does_not_declare_change_nothing(quick, colours, method, monkeypatch, tmp_path):
    quick |= {"steps": 2, "iterations": 3, "reference": "sample-photos"}
    plain = job(colours, method, **quick)
    changed = job(colours, method, **quick | {name: OTHERS[name] for name in OTHERS.keys() - plain.reads})
    assert changed.file() == plain.file()
    first = plain.result()
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "another"))
    for ours, expected in zip(changed.result().steps, first.steps, strict=True):
        np.testing.assert_equal(ours | {"seconds": 0, "reach": 0}, expected | {"seconds": 0, "reach": 0})


def test_the_key_follows_what_is_read_and_the_data(quick, colours):
    keys = [job(colours, **quick | change).file() for change in ({}, {"seed": 1}, {"tau_lb": 0.7}, {"steps": 2})]
    write_classes(colours / "test", ["red"], 1, seed=7)  # replaces one image
    assert len({*keys, job(colours, **quick).file()}) == 5


def test_the_key_follows_imported_code_but_not_comments_or_a_new_setting(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("from moecl_nb import b\nfrom moecl_nb.settings import Settings")
    monkeypatch.setattr(module, "PACKAGE", tmp_path)
    digests = []
    for source in ('"""One."""\nx = 1', '"""Two."""\nx = 1  # a remark', '"""One."""\nx = 2'):
        (tmp_path / "b.py").write_text(source)
        (tmp_path / "settings.py").write_text(f"setting_{len(digests)} = 0")
        digests.append(code_digest.__wrapped__("moecl_nb.a", INERT))
    assert digests[0] == digests[1] != digests[2]


def test_reweighted_refuses_what_it_cannot_do(quick, colours):
    record = run(colours, **quick)
    for change, message in [({"zetta": 1}, "not 'zetta'"), ({"tau_lb": 1}, "needs a run"), ({"zeta": -1}, "zeta=-1")]:
        with pytest.raises(InputError, match=message):
            record.reweighted(**change)
    with pytest.raises(InputError, match="moe-plus holds no votes"):
        run(colours, "moe-plus", **quick).reweighted(zeta=1)


def test_a_caption_names_its_own_runs_whatever_ran_since(quick, colours, tmp_path):
    study = Study("mine", "demo", out=tmp_path / "report", settings=quick)
    first = study.compare([str(colours)], "lda")
    second = {"deep": study.runs("digits", depth=2, tau_lb=0.5), "again": study.runs("digits", depth=2, tau_lb=0.6)}
    study.table("first", tables.results(first), "")
    study.table("second", pd.DataFrame({"x": [1]}), "", runs=second)
    one, two = (pd.read_csv(tmp_path / f"report/tables/{name}.csv").setup[0] for name in ("first", "second"))
    assert "depth 1" in one and "colours" in one and "depth 2" not in one and "digits" not in one
    assert "depth 2" in two and "digits" in two and "iterations = 6" in two
    assert "colours" not in two and "τ" not in two


def test_an_order_seed_shuffles_any_class_incremental_stream(quick):
    orders = [[label.name for label in job("digits", order_seed=seed).stream().classes] for seed in (None, 0, 1993)]
    assert orders[0] == list("0123456789") and len(set(map(tuple, orders))) == 3
    assert all(sorted(order) == orders[0] for order in orders)


def test_random_flags_are_as_many_and_other_images(quick):
    flags = []
    for flag in ("confident", "random"):
        model = learner_class("moe")("moe", flag=flag, **quick).partial_fit(*swatches(TASKS[0]))
        flags.append(model.partial_fit(*swatches(TASKS[1], 30)).flags_.flags)
    assert flags[0].sum() == flags[1].sum() == 6 and (flags[0] != flags[1]).any()


def test_a_job_keeps_its_table_and_key_on_the_way_to_a_worker():
    import cloudpickle

    import moecl_nb.report.cluster  # noqa: F401

    cell = "import torch, pandas as pd\ndef compute(s, _): return pd.DataFrame({'n': torch.ones(len(s.classes))})"
    sent = replace(job("digits"), table=defined(cell))
    assert not sent.file().exists()
    assert len(cloudpickle.loads(cloudpickle.dumps(sent)).result()) == 10 and sent.file().exists()

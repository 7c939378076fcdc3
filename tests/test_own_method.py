"""A user's own method: a plain class, or a subclass of ExpertMixture."""

import json

import numpy as np
import pytest
import torch
from conftest import TASKS, cli, job, swatches
from scipy.special import log_softmax
from sklearn.neighbors import NearestCentroid

from moecl_nb import ExpertMixture, Study, features
from moecl_nb.errors import InputError
from moecl_nb.files import cache_folder
from moecl_nb.runs import loop, metrics
from moecl_nb.runs.job import run
from moecl_nb.study import plots, tables
from moecl_nb.study.claims import gain

SOURCE = """import numpy as np
from scipy.special import softmax
from moecl_nb import features

class Nearest:
    def __init__(self):
        self.means = {}

    def partial_fit(self, images, labels):
        assert images[0].mode == "RGB" and isinstance(labels[0], str)
        print("learning")
        x, labels = features(images), np.array(labels)
        self.means |= {name: x[labels == name].mean(0) for name in labels}
        self.classes_ = sorted(self.means, reverse=True)

    def predict_proba(self, images):
        means = np.array([self.means[name] for name in self.classes_])
        return softmax(-np.linalg.norm(features(images)[:, None] - means, axis=2), axis=1)
"""


@pytest.fixture
def mine(tmp_path):
    def write(*edit):
        (tmp_path / "mine.py").write_text(SOURCE.replace(*edit) if edit else SOURCE)
        return f"{tmp_path / 'mine.py'}:Nearest"

    return write


@pytest.mark.parametrize("benchmark", ["digits", "digits-styles"])
def test_a_plain_class_is_scored_as_scikit_learn_would_score_it(quick, mine, benchmark):
    record, clip = run(benchmark, mine(), profile="demo", **quick), {k: quick[k] for k in ("backbone", "precision")}
    stream = record.stream
    train = features([image for task in stream.tasks for image in task.images], **clip)
    truth = [stream.classes.index(task.classes[k]) for task in stream.tasks for k in task.targets]
    expected = NearestCentroid().fit(train, truth).predict(features(stream.test.images, **clip))
    assert np.array_equal(record.predicted[-1], expected) and record.method == "Nearest"


def test_the_command_line_runs_it_and_keeps_its_prints_off_stdout(quick, colours, mine):
    result = json.loads(cli("run", colours, "--method", mine(), "--json", **quick).stdout)
    assert (result["method"], result["tasks"]) == ("Nearest", 3)
    assert result["bwt"] == pytest.approx(np.mean([result["matrix"][2][t] - result["matrix"][t][t] for t in (0, 1)]))


def test_its_record_is_reused_until_it_is_edited_and_it_shares_the_trunk(quick, colours, mine, capsys):
    run(colours, "lda", **quick)
    entries = len(list(cache_folder("trunk").rglob("*")))
    first = run(colours, mine(), **quick)
    assert capsys.readouterr().out and len(list(cache_folder("trunk").rglob("*"))) == entries
    assert run(colours, mine(), **quick | {"lr": 0.5}).metrics == first.metrics and not capsys.readouterr().out
    assert run(colours, mine("(-np", "(np"), **quick).metrics["last"] == 0 < first.metrics["last"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("axis=1)", "axis=1)[:, 0]"), r"mine.py, line 16: predict_proba must return the shape \(8, 2\), .* \(8,\)"),
        (("return softmax", "softmax"), "mine.py, line 16: .* gave NoneType"),
        (("return softmax", "return -softmax"), "mine.py, line 16: .*must give probabilities"),
        (("def predict_proba", "def predict"), r"mine.py, line 5: Nearest needs the method predict_proba"),
        (("self.classes_ =", "self.names ="), "mine.py, line 9: partial_fit must set classes_"),
        (("sorted(self.means, reverse=True)", "[0, 1]"), r"mine.py, line 9: classes_ must hold names .* \[0, 1\]"),
        ((".mean(0)", ".mean(5)"), r"mine.py, line 13, in .*AxisError"),
        (("(self):", "(self, size):"), "mine.py, line 5: TypeError"),
        (("self.means = {}", "self.means = {"), "mine.py, line 7: SyntaxError"),
        (("import numpy", "import numpi"), "mine.py, line 1, .*numpi"),
        (("class Nearest", "class Neares"), "Did you mean 'Neares'"),
    ],
)
def test_a_mistake_points_at_the_users_line(quick, colours, mine, edit, message):
    with pytest.raises(InputError, match=message):
        run(colours, mine(*edit), **quick)


class Guesser:
    def partial_fit(self, images, labels):
        self.classes_ = [*getattr(self, "classes_", []), *sorted(set(labels))]

    def predict_proba(self, images):
        return np.random.dirichlet([1] * len(self.classes_), len(images))  # noqa: NPY002


def test_it_stands_beside_ours_in_tables_plots_and_intervals_with_seeds(quick, colours, tmp_path, monkeypatch):
    study = Study("mine", "demo", out=tmp_path / "report", settings=quick, seeds=2)
    compared = study.compare([str(colours)], [Guesser, "lda"])
    guesses, lda = compared[str(colours)].values()
    assert tables.results(compared).method.tolist() == ["Guesser", "lda"] and gain(lda, guesses).low > 0
    assert "Guesser" in [line.get_label() for line in plots.curves(compared).axes[0].lines]
    monkeypatch.setenv("MOECL_CACHE", str(tmp_path / "another"))
    again = study.runs(str(colours), Guesser)
    assert np.array_equal(again[0].predicted, guesses[0].predicted)
    assert not np.array_equal(again[1].predicted, guesses[0].predicted)


class Same(ExpertMixture):
    recipe = "moe-released"


class EvenWeights(Same):
    def weigh_experts(self, distance, confidence):
        return log_softmax(np.zeros_like(distance), axis=0)


class NoFlags(Same):
    def flag_images(self, confidence, wrong):
        return np.zeros_like(wrong)


class NoTemperature(Same):
    def loss(self, logits, targets, tau):
        return torch.nn.functional.cross_entropy(logits, targets)


@pytest.mark.parametrize(
    ("kind", "equal"),
    [(Same, {}), (EvenWeights, {"zeta": None}), (NoFlags, {"tau_lb": 1}), (NoTemperature, {"tau_lb": 1})],
)
def test_each_replaced_part_equals_the_setting_that_does_the_same(quick, kind, equal):
    options = quick | {"profile": "demo", "order": "mixed", "tau_lb": 0.2, "lr": 0.03}
    ours, expected, plain = (
        run("digits", m, **options | own) for m, own in [(kind, {}), ("moe-released", equal), ("moe-released", {})]
    )
    np.testing.assert_allclose(ours.confidence, expected.confidence, atol=1e-5)
    assert not equal or not np.allclose(ours.confidence, plain.confidence, atol=1e-4)


def test_a_subclass_inherits_the_recipe_and_a_part_that_it_would_ignore_is_refused(quick):
    class Plain(ExpertMixture):
        pass

    class Ignored(ExpertMixture):
        weigh_experts = EvenWeights.weigh_experts

    assert job("cifar100", Plain).settings == job("cifar100", "moe-plus").settings
    assert job("cifar100", Same, profile="paper").settings == job("cifar100", profile="paper").settings
    with pytest.raises(InputError, match=r"test_own_method.py, line \d+: moe-plus never calls weigh_experts"):
        Ignored(**quick).fit(*swatches(TASKS[0]))


def test_a_subclass_is_stored_and_may_read_any_setting(quick, colours, monkeypatch):
    assert job(colours, Same, margin=0.1, **quick).file() != job(colours, Same, **quick).file()
    first = run(colours, EvenWeights, **quick)
    monkeypatch.setattr(loop, "execute", None)
    assert run(colours, EvenWeights, **quick).metrics == first.metrics


def test_forgetting_and_backward_transfer_by_hand():
    """Task 1 peaks at 90 after step 2 and ends at 60. Task 2 ends above its 70; its 99 came before it was learned."""
    matrix = np.array([[80.0, 99, 0], [90, 70, 0], [60, 74, 50]])
    assert metrics.retention(matrix) == {"forgetting": (30 - 4) / 2, "bwt": (-20 + 4) / 2}
    assert metrics.retention(matrix[:1, :1]) == {}

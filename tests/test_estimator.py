"""ExpertMixture as a scikit-learn classifier."""

import copy
import json
import pickle
import shutil
import unicodedata
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import COLOURS, TASKS, TINY, swatches
from sklearn import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from moecl_nb import ExpertMixture
from moecl_nb.errors import InputError
from moecl_nb.files import digest
from moecl_nb.learning import store
from moecl_nb.runs.methods import learner_class
from moecl_nb.settings import Settings

NAMES = list(COLOURS)  # not in alphabetical order
TRAIN, TEST = swatches(NAMES), swatches(NAMES, 4, seed=1)


def numbers(labels):
    return np.array([NAMES.index(label) for label in labels])


def taught(model):
    for task in TASKS:
        model.partial_fit(*swatches(task))
    return model


# docs/estimator.md lists the other checks, and why they do not apply.
@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_tags_renamed",
        "valid_tag_types",
        "estimator_repr",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "do_not_raise_errors_in_init_or_set_params",
        "mixin_order",
        "estimators_unfitted",
    ],
)
def test_scikit_learns_checks_that_need_no_data(check):
    getattr(estimator_checks, f"check_{check}")("ExpertMixture", ExpertMixture())


class OnTables(ExpertMixture):
    """scikit-learn's checks give tables of numbers. This draws each row as a picture."""

    def _drawn(self, table):
        return [np.uint8(127 + 127 * np.tanh(np.resize(row, (6, 6, 3)) / 3)) for row in np.asarray(table, float)]

    def partial_fit(self, images, labels=None, classes=None, **options):
        return super().partial_fit(self._drawn(images), labels, classes, **options)

    def chunks(self, images, trained=False):
        return super().chunks(self._drawn(images), trained)


@pytest.mark.parametrize(
    "check",
    [
        "estimators_fit_returns_self",
        "estimators_overwrite_params",
        "dont_overwrite_parameters",
        "dict_unchanged",
        "fit_idempotent",
        "fit_check_is_fitted",
        "estimators_pickle",
        "pipeline_consistency",
        "classifiers_classes",
        "classifiers_one_label",
        "methods_sample_order_invariance",
        "classifier_data_not_an_array",
        "fit2d_1sample",
        "readonly_memmap_input",
        "supervised_y_no_nan",
        "classifiers_regression_target",
    ],
)
def test_scikit_learns_checks_on_rows_drawn_as_pictures(quick, check):
    getattr(estimator_checks, f"check_{check}")("ExpertMixture", OnTables(**quick | {"iterations": 1}))


def test_every_setting_is_a_parameter_and_the_recipe_follows_a_change():
    model = ExpertMixture(rank=5)
    assert model.get_params().keys() == {*Settings.model_fields, "class_names"}
    assert clone(model).set_params(method="moe", depth=2).settings == Settings.resolve("moe", "laptop", depth=2, rank=5)
    with pytest.raises(NotFittedError):
        model.predict(TEST[0])


def test_a_fitted_model_takes_only_changes_that_leave_its_experts_valid(quick):
    model = taught(ExpertMixture("moe-released", **quick))
    before = model.predict_proba(TEST[0])
    assert not np.allclose(model.set_params(zeta=None).predict_proba(TEST[0]), before)
    with pytest.raises(InputError, match="learned with depth=1"):
        model.set_params(depth=2).predict(TEST[0])
    assert len(model.fit(*TRAIN).members_[0].expert.image) == 2 and len(model.tasks_) == 1


def test_metrics_read_the_columns_rightly_after_classes_arrive_out_of_order(quick):
    model = taught(ExpertMixture(**quick))
    probabilities, (images, labels) = model.predict_proba(TEST[0]), TEST
    assert model.classes_.tolist() == sorted(NAMES) and roc_auc_score(labels, probabilities, multi_class="ovr") > 0.99
    table = model.decide(images, top=6)
    own = [row.iloc[list(row).index(label) + 1] for (_, row), label in zip(table.iterrows(), labels, strict=True)]
    assert log_loss(labels, probabilities) == pytest.approx(-np.log(own).mean(), rel=1e-4)


def test_scikit_learns_tools(quick):
    model, (images, labels) = ExpertMixture(**quick), TRAIN
    mirrored = FunctionTransformer(partial(np.flip, axis=2))
    search = GridSearchCV(make_pipeline(mirrored, model), {"expertmixture__rank": np.array([2, 3])}, cv=2, n_jobs=2)
    assert search.fit(np.array(images), labels).best_score_ > 0.9 and search.score(np.array(TEST[0]), TEST[1]) > 0.9
    assert np.mean(cross_val_predict(model, images, labels, cv=2) == labels) > 0.9
    held_out = cross_val_predict(model, images, labels, cv=2, method="predict_proba")  # which passes bare integers
    assert np.mean(np.unique(labels)[held_out.argmax(1)] == labels) > 0.9
    assert CalibratedClassifierCV(model, cv=2).fit(images, labels).score(*TEST) > 0.9


@pytest.mark.parametrize("method", ["moe-plus", "moe-released", "icarl"])
def test_copies_answer_and_go_on_alike_and_leave_out_the_backbone(quick, method, tmp_path):
    model = learner_class(method)(method, **quick).partial_fit(*swatches(TASKS[0]))
    joblib.dump(model, file := tmp_path / "model.joblib")
    assert file.stat().st_size < 0.1 * sum(tensor.nbytes for tensor in model.encoder.model.parameters())
    copies = [joblib.load(file), pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model]
    answers = [own.partial_fit(*swatches(TASKS[1])).predict_proba(TEST[0]) for own in copies]
    assert all(np.allclose(own, answers[-1], atol=1e-6) for own in answers)


@pytest.mark.parametrize("given", [list, np.array, torch.tensor, pd.Series, lambda y: np.array(y, float)[:, None]])
def test_integer_labels_with_names_give_the_names_answers_as_integers(quick, given, tmp_path):
    named = ExpertMixture("moe", **quick).fit(*TRAIN)
    ExpertMixture("moe", class_names=NAMES, **quick).fit(TRAIN[0], given(numbers(TRAIN[1]).tolist())).save(
        tmp_path / "m"
    )
    model = ExpertMixture.load(tmp_path / "m")
    assert model.classes_.tolist() == list(range(6))
    assert model.predict(TEST[0]).dtype == np.asarray(given([1])).dtype
    np.testing.assert_allclose(model.predict_proba(TEST[0])[:, np.argsort(NAMES)], named.predict_proba(TEST[0]))
    assert model.score(TEST[0], numbers(TEST[1])) == model.score(*TEST) == named.score(*TEST)


def test_without_names_moe_plus_learns_from_the_images_and_others_say_how_to_name(quick):
    model = ExpertMixture(**quick)
    for task in TASKS:
        images, labels = swatches(task)
        model.partial_fit(images, 5 * numbers(labels), classes=[99])
    assert model.score(TEST[0], 5 * numbers(TEST[1])) > 0.9 and not model.predict_proba(TEST[0])[:, -1].any()
    assert model.classes_.tolist() == [0, 5, 10, 15, 20, 25, 99]
    assert model.rule_.votes(model, model.inputs(TEST[0])).keys() == {"ridge", "distance", "angle"}
    with pytest.raises(InputError, match="moe reads the classes' names. .*class_names="):
        ExpertMixture("moe", **quick).fit(TRAIN[0], numbers(TRAIN[1]))


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([0, 1], ["blue", "white"], "the same one in every task"),
        ([2, 3], {2: "red", 3: "blue"}, "a name of its own"),
        ([2, 7], NAMES, "no name for the label 7"),
        ([1, 2], None, "no name for the label 2"),
        (["blue", "white"], None, "mix the two"),
        ([2.5, 3], None, "label type: 2.5"),
    ],
)
def test_labels_that_would_be_misread_are_refused_and_leave_no_trace(quick, labels, names, message):
    model = ExpertMixture(**quick).fit(TEST[0][:2], [0, 1], class_names=NAMES)
    with pytest.raises(InputError, match=message):
        model.partial_fit(TEST[0][:2], labels, class_names=names)
    assert model.classes_.tolist() == [0, 1] and len(model.tasks_) == 1


def test_score_reads_labels_as_people_give_them(quick):
    images, labels = swatches(TASKS[0])
    names = [{"red": "crème brûlée", "green": "Beet_Salad"}[label] for label in labels]
    model = ExpertMixture(**quick).partial_fit(images, names, domain="food")
    spellings = [np.array(names)[:, None], [f"food/{name}" for name in names]]
    spellings += [[unicodedata.normalize("NFD", name).lower().replace("_", " ") for name in names]]
    assert [model.score(images, own) for own in spellings] == [1, 1, 1] and model.score(images, names[::-1]) == 0
    assert model.score(images, [names[0]] * 16, sample_weight=[3] * 8 + [1] * 8) == 0.75
    for wrong, message in [(names[:1], "16 images and 1 labels"), ([0] * 16, "these labels are integers")]:
        with pytest.raises(InputError, match=message):
            model.score(images, wrong)


def test_a_lone_name_is_one_class_and_twins_are_one_too(quick):
    images, _ = swatches(TASKS[0], 1)
    model = ExpertMixture(**quick).add_candidates("fox").partial_fit(images, ["Beet_Salad", "red"], classes="owl")
    assert model.partial_fit(images, ["beet salad", "RED"]).classes_.tolist() == ["Beet_Salad", "fox", "owl", "red"]


def test_tables_keep_a_columns_index(quick):
    frame = pd.DataFrame({"image": TEST[0], "truth": TEST[1]}).sample(frac=1, random_state=0)
    model = taught(ExpertMixture(**quick))
    assert (frame.assign(label=model.decide(frame.image).label).eval("label == truth")).mean() > 0.9
    assert model.explain(frame.image).image.tolist() == frame.index.repeat(3).tolist()


def test_frozen_clip_gets_the_credit_when_it_answers_alone(quick):
    model = ExpertMixture("moe-released", fallback="distance", **quick).add_candidates("blue")
    frozen = copy.deepcopy(model).add_candidates(NAMES).predict(TEST[0])
    model.add_candidates(NAMES).partial_fit(swatches(["red"], 30)[0], [frozen[-1]] * 30)
    table = model.decide([*swatches(["red"], 1)[0], TEST[0][-1]])
    assert table.label.tolist() == [frozen[-1]] * 2 and table.expert.tolist() == [1, 0]


@pytest.mark.parametrize(
    "change",
    [{"preprocess_cfg": {"mean": [0.1] * 3}}, {"model_cfg": TINY | {"text_cfg": TINY["text_cfg"] | {"pad_id": 5}}}],
)
def test_a_model_that_0_2_0_stored_on_an_unusual_folder_keeps_its_answers(tiny_clip, tmp_path, change):
    """It knew a folder by the digest of its two files, and read it as OpenAI's."""
    clip, old = shutil.copytree(tiny_clip, tmp_path / "clip"), Path(__file__).with_name("format-1") / "moe"
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY} | change))
    files = [clip / "open_clip_model.safetensors", clip / "open_clip_config.json"]
    manifest, parts = store.read(old)
    manifest["weights"] = digest("".join(digest(file.read_bytes()) for file in files))
    store.write(tmp_path / "model", manifest | {"settings": manifest["settings"] | {"backbone": str(clip)}}, parts)
    ExpertMixture.load(tmp_path / "model").save(tmp_path / "again")
    expected = ExpertMixture.load(old, backbone=tiny_clip).predict_proba(TEST[0])
    np.testing.assert_allclose(ExpertMixture.load(tmp_path / "again").predict_proba(TEST[0]), expected)

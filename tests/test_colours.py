"""Notebook 09's models, at the amounts of training that the demo leaves out."""

import pytest
import torch
from conftest import cells, swatches

from moecl_nb.data.tasks import Task


@pytest.fixture
def notebook(quick, tmp_path):
    return cells("colorized-mnist", "models", out=tmp_path / "report", settings=quick | {"iterations": 20})


@torch.no_grad()
def test_every_cut_starts_from_the_same_model_and_trains_more_of_it(notebook):
    task = Task.of(*swatches(["red", "blue"], 1))
    logits, features, sizes = [], [], []
    for share in notebook["PARTS"].values():
        logits.append(notebook["zero_shot"](task.images, task, notebook["recipe"], share)[0])
        maps, top = notebook["resnet_parts"](task.images, torch.device("cpu"), share)
        features.append(top(maps))
        body = notebook["clip_parts"](task.images, task, notebook["recipe"], share)[2]()[0]
        sizes.append([sum(tensor.numel() for tensor in own.parameters()) for own in (body, top)])
    for cut in (0, 1):  # the last is open_clip's own forward pass, and all of timm's blocks
        torch.testing.assert_close([logits[cut], features[cut]], [logits[2], features[2]], atol=0.03, rtol=0.01)
    assert (torch.tensor(sizes).diff(dim=0) > 0).all() and sizes[2][1] == 23_508_032


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["with_text", "with_a_head"])
def test_a_whole_clip_learns_and_leaves_the_shared_one_alone(model, precision, notebook):
    task, recipe = Task.of(*swatches(["red", "blue"])), notebook["recipe"].model_copy(update={"lr": 1e-3})
    before = notebook["zero_shot"](task.images, task, recipe, 1)[0]
    logits = next(notebook[model](task.images, task, recipe.model_copy(update={"precision": precision}), 1))
    assert logits.argmax(1).tolist() == task.targets.tolist()
    assert torch.equal(before, notebook["zero_shot"](task.images, task, recipe, 1)[0])

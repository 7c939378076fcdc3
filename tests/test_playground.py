"""The playground, as the cells of notebook 10 build it. test_playground_in_lab.py drives it in a browser."""

import asyncio
import io

import numpy as np
import pytest
import torch
from conftest import cells
from matplotlib.text import Text

from moecl_nb.errors import InputError
from moecl_nb.method.temperature import tempered_loss
from moecl_nb.report import notebooks, plan
from moecl_nb.runs.job import run
from moecl_nb.settings import Settings


@pytest.fixture
def settings(quick):
    return quick | {"lr": 0.05}


@pytest.fixture
def notebook(settings, tmp_path):
    return cells("playground", "playground", stream="digits 5", settings=settings, seeds=3, out=tmp_path / "report")


def test_its_runs_are_those_of_the_package(notebook, settings):
    def scores(**changes):
        return run("digits", profile="demo", order="mixed", **settings, **changes).scores()

    choice = notebook["START"]._replace(tau=0.3, form="loss", percentile=70, zeta=0.1)
    now, before, other, _ = notebook["compared"](choice._replace(everyone=True))
    assert np.array_equal(now.scores(), scores(tau_lb=0.3, temperature="loss", percentile=70, zeta=0.1))
    assert np.array_equal(before.scores(), scores(tau_lb=1, zeta=0.1))
    assert np.array_equal(other.votes[-1].logits, notebook["plain_runs"][1].votes[-1].logits)

    now, before, other, _ = notebook["compared"](choice)
    for changed in (now, other):
        same = [np.array_equal(a.logits, b.logits) for a, b in zip(changed.votes, before.votes, strict=True)]
        assert same == [True, True, False, True, True]
    assert np.array_equal(notebook["compared"](choice._replace(tau=1.0))[0].scores(), before.scores())

    for i in range(0, len(now.scores()), 7):
        assert notebook["ballot"](now, i)[2].max() == pytest.approx(100 * np.exp(now.scores()[i].max()), rel=1e-4)
    assert notebook["judged"]([70.5, 70, 71, 70.2])[2] == "+0.50, within the noise of 1.00"
    assert notebook["judged"]([68.5, 70, 71, 70.2])[2] == "-1.50, beyond the noise of 1.00"


def test_one_images_loss_and_gradient_are_those_of_training_and_need_none(notebook):
    for form in ("loss", "logit"):
        logits = torch.tensor([[1.0, 2.5, -0.5]], requires_grad=True)
        _, loss, push = notebook["one_step"](logits.detach()[0], 0, 0.4, form)
        expected = tempered_loss(logits, torch.tensor([0]), torch.tensor([0.4]), Settings(temperature=form))
        expected.backward()
        assert (loss, push) == pytest.approx((expected.item(), logits.grad.norm().item()))
    before, choice = notebook["trained"].cache_info(), notebook["START"]._replace(tau=0.35, task=5, percentile=60)
    notebook["one_flagged_image"](choice)
    assert notebook["trained"].cache_info() == before
    notebook["outcome"](choice)
    assert notebook["trained"].cache_info().misses == before.misses + 1  # even the last task trains one expert


def test_every_panel_can_be_drawn_at_the_ends_of_the_sliders(notebook, recwarn):
    for end in ("min", "max"):
        sliders = {name: getattr(c, end) for name, c in notebook["controls"]._asdict().items() if hasattr(c, end)}
        choice = notebook["START"]._replace(**sliders | {"zeta": 10.0 ** sliders["zeta"]})
        for draw in notebook["screens"]:
            (figure := draw(choice)).savefig(io.BytesIO())
            assert not [text for text in figure.findobj(Text) if "nan" in text.get_text()]
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_the_buttons_jump_and_an_error_reaches_the_screen(notebook):
    controls, status, said = notebook["controls"], notebook["status"], []
    status.observe(lambda event: said.append(event.new), "value")

    async def settled():
        while not any(word in status.value for word in ("Ready", "Error", "There is no")):
            await asyncio.sleep(0.01)
        return status.value

    async def play():
        controls.tau.value, controls.everyone.value = 0.1, True
        await settled()
        assert any("Training" in words for words in said)
        now, before, *_ = notebook["compared"](notebook["current"]())
        kinds = {
            "Next wrong expert": now.class_tasks[now.predicted[-1]] != now.stream.test_tasks,
            "Next changed by τ": now.predicted[-1] != before.predicted[-1],
        }
        for name, is_one in kinds.items():
            first, second, *_, last = np.flatnonzero(is_one) + 1
            controls.test_image.value = last
            for expected in (first, second):
                notebook["buttons"][name].click()
                assert controls.test_image.value == expected

        controls.tau.value = 1.0
        await settled()
        notebook["buttons"]["Next changed by τ"].click()
        assert "There is no test image whose answer τ changes" in status.value

        controls.tau.min = 0
        controls.tau.value = 0
        assert "InputError: Bad setting tau_lb" in await settled()
        notebook["buttons"]["Reset"].click()
        assert "Ready" in await settled() and notebook["current"]() == notebook["START"]

    asyncio.run(asyncio.wait_for(play(), 300))


def test_one_task_is_refused(settings, tmp_path):
    with pytest.raises(InputError, match="two or more tasks"):
        cells("playground", "playground", stream="digits 1", settings=settings, out=tmp_path / "report")


def test_it_opens_on_cifar_100_only_where_nothing_has_to_be_downloaded(tmp_path, monkeypatch):
    def benchmarks():
        return {job.benchmark for job in plan.jobs({notebooks.find(["playground"])[0]: {"data": str(tmp_path)}})}

    monkeypatch.setattr("moecl_nb.data.hub.Repository.gigabytes_left", lambda self: 0.2)
    assert benchmarks() == {"digits"}
    (tmp_path / "cifar100").mkdir()
    assert benchmarks() == {"cifar100-sample"}

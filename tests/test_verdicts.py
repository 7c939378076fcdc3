"""The rule: a claim's direction and size, when it cannot be judged, and what it rests on."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from moecl_nb.data.tasks import Label, Stream, Task
from moecl_nb.runs.record import Record
from moecl_nb.settings import Settings
from moecl_nb.study.claims import Effect, paired
from moecl_nb.study.verdicts import UNJUDGED, Comparison, Finding, against_rival, compare, decisive

TRUTH = np.arange(2000) % 2


def runs(method, accuracy, stream="cifar100", seeds=3, weights="clip", **settings):
    """One task, of which the first images are right."""
    test = Task([], TRUTH, [Label.named(name, None) for name in "ab"])
    whole = Stream(stream, "cil", [test], test, np.zeros(len(TRUTH), int), "made up", False)
    steps = [{"predicted": np.where(np.arange(len(TRUTH)) < 20 * accuracy, TRUTH, 1 - TRUTH)}]
    summary = {"weights": weights, "frozen_blocks": 11}
    return [Record(whole, Settings.resolve(method, "laptop", **settings), steps, summary, method)] * seeds


def between(low, high, quoted=None, **others):
    return Comparison("a case", Effect((low + high) / 2, low, high), quoted, **others)


def finding(*comparisons, profile="laptop", stored=False):
    return Finding("tau helps", comparisons, "table-a", profile, stored)


@pytest.mark.parametrize(
    ("claim", "interval", "quoted", "verdict", "size"),
    [
        ("tau helps", (0.1, 3), 2.7, "holds", "reached"),
        ("tau helps", (1.4, 3.6), 27.4, "holds", "not reached"),
        ("tau helps", (8.6, 11.8), 1.5, "holds", "exceeded"),
        ("tau helps", (-0.2, 0.4), 2.7, "does not hold", "not reached"),
        ("tau helps", (-0.63, 1.07), 2.7, "inconclusive", "not reached"),
        ("variance", (-0.2, 0.4), None, "inconclusive", ""),
        ("percentiles", (-0.9, 0.9), 0.4, "holds", "reached"),
        ("percentiles", (0.5, 1.5), 0.4, "inconclusive", "not reached"),
        ("percentiles", (-3, -1.2), None, "does not hold", ""),
        ("per class", (-3, -1.1), -1.2, "holds", "reached"),
        ("per class", (1.1, 3), -1.2, "does not hold", "not reached"),
    ],
)
def test_each_comparison_has_a_direction_and_a_size(claim, interval, quoted, verdict, size):
    comparison = between(*interval, quoted)
    assert (comparison.verdict(claim), comparison.size(claim)) == (verdict, size)


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (runs("moe", 80, "digits-parity"), runs("lda", 60, "digits-parity"), "digits"),
        (runs("moe", 99.5), runs("lda", 98), "no room"),
        (runs("moe", 80), runs("lda", 80, seeds=1), "same predictions"),
        (runs("dia", 80, weights="vit"), runs("rapf", 60), "backbones differ (vit and clip)"),
    ],
)
def test_a_run_that_could_not_have_shown_the_effect_cannot_be_judged(ours, theirs, reason):
    found = finding(compare(ours, theirs, quoted=2.7))
    assert (found.verdict, found.size) == (UNJUDGED, "") and reason in found.reason


def test_a_few_images_on_which_two_runs_agree_are_no_null():
    """The exact binomial bound for no event in 240 tries."""
    effect, bound = paired(np.zeros((1, 240))), stats.binomtest(0, 240, alternative="less").proportion_ci().high
    assert effect.high == pytest.approx(100 * bound, rel=0.02)
    assert Comparison("few", effect).verdict("tau helps") == "inconclusive"


def test_a_real_null_gets_a_verdict():
    found = finding(compare(runs("moe", 80.05), runs("moe", 80), quoted=2.7))
    assert (found.verdict, found.size, found.reason) == ("does not hold", "not reached", "")


@pytest.mark.parametrize(
    ("ours", "rival", "verdict"),
    [
        (72, runs("proof", 61), UNJUDGED),
        (72, runs("proof", 63), "holds"),
        (72, runs("lwf", 50), "holds"),  # Table 1 has it 17.9 below zero-shot
        (72, runs("lwf", 40), UNJUDGED),
        (55, runs("rail", 74), UNJUDGED),
        (55, runs("zero-shot", 63), "does not hold"),
    ],
)
def test_a_side_that_ends_further_below_zero_shot_than_in_the_paper_has_collapsed(ours, rival, verdict):
    (comparison,) = against_rival("cifar100 10", runs("moe-released", ours), rival, runs("zero-shot", 63))
    assert comparison.verdict("cil rail") == verdict


@pytest.mark.parametrize(("with_less", "verdict"), [(65, "holds"), (75, UNJUDGED)])
def test_both_sizes_of_memory_must_agree(with_less, verdict):
    sides = runs("moe-released", 72), runs("proof", 69, memory=2000), runs("zero-shot", 63)
    both = against_rival("cifar100 10", *sides, runs("proof", with_less, memory=400))
    assert [comparison.verdict("cil proof") for comparison in both] == [verdict] * 2
    assert "2,000 images" in both[0].case and "400 images" in both[1].case and both[0].quoted == 1.55


def test_a_small_lead_over_partial_fine_tuning_says_why_it_is_small():
    lead = against_rival("cifar100 10", runs("moe-released", 70), runs("fine-tune", 67), runs("zero-shot", 63))
    found = finding(*lead)
    assert (found.verdict, found.size) == ("holds", "not reached") and "11 blocks are frozen" in found.reason


def test_a_claim_is_as_weak_as_its_weakest_comparison_that_can_be_judged():
    found = finding(between(2, 4, 3), between(-0.2, 0.4, 3), between(-4, 2), between(-9, -8, obstacle="no room"))
    assert (found.weakest, found.verdict, found.size) == (found.comparisons[1], "does not hold", "partly reached")
    assert found.reason == "1 of its 4 comparisons cannot be judged" and Finding.of(found.rows()) == found


def test_a_claim_rests_on_the_largest_whole_run_with_three_seeds():
    demo, laptop = finding(between(1, 2, seeds=3), profile="demo"), finding(between(1, 2, seeds=3))
    one_seed = finding(between(1, 2, seeds=1), profile="overnight")
    stopped = finding(between(1, 2, seeds=5, whole=False), profile="paper")
    blind = finding(between(1, 2, seeds=3, obstacle="no room"), profile="paper")
    assert decisive([demo, one_seed, laptop._replace(stored=True), laptop, stopped, blind]) is laptop
    assert decisive([laptop, larger := laptop._replace(profile="overnight", stored=True)]) is larger
    assert (larger.scale, stopped.scale) == ("overnight, 3 seeds, stored", "paper, 5 seeds, first tasks only")


def test_a_comparison_counts_the_seeds_of_its_weaker_side_and_knows_an_early_stop():
    assert compare(runs("moe", 80), runs("zero-shot", 60, seeds=1)).seeds == 3
    assert compare(runs("moe", 80), runs("rail", 60, seeds=1)).seeds == 1
    stopped = [replace(run, settings=run.settings.model_copy(update={"stop_after": 1})) for run in runs("moe", 80)]
    assert not compare(stopped, runs("lda", 60)).whole

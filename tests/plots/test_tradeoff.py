import math

import pytest

from transformers_ut.plots import plot_tradeoff

RESULTS = [
    {"halting_threshold": 0.99, "mean_steps": 4.0, "exact_match": 1.0, "bleu": 90},
    {"halting_threshold": 0.5, "mean_steps": 1.5, "exact_match": 0.25, "bleu": 30},
    {"halting_threshold": 0.9, "mean_steps": 3.95, "exact_match": 1.0, "bleu": 60},
]


@pytest.mark.parametrize(
    ("metric", "values", "labels"),
    [("exact_match", [0.25, 1, 1], ["0.5", "0.9 to 0.99"]), ("bleu", [30, 60, 90], ["0.5", "0.9", "0.99"])],
)
def test_points_follow_the_threshold_and_close_ones_share_a_label(metric, values, labels):
    (axes,) = plot_tradeoff(RESULTS, metric).figure.axes
    assert axes.lines[0].get_xydata().T.tolist() == [[1.5, 3.95, 4], values]
    assert [text.get_text() for text in axes.texts] == labels
    assert axes.texts[0].xy == (1.5, values[0])


def test_one_result_is_enough():
    assert [text.get_text() for text in plot_tradeoff(RESULTS[:1]).figure.axes[0].texts] == ["0.99"]


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ([], "empty"),
        (RESULTS[0], "must be a list"),
        ([0.5], "must be a dict"),
        ([{"halting_threshold": 0.5, "mean_steps": 2, "chrf": 1}], "no 'exact_match'.*'chrf'"),
        ([{**RESULTS[0], "mean_steps": math.nan}], "nan under 'mean_steps'"),
    ],
)
def test_bad_results_are_refused(results, cause):
    with pytest.raises(ValueError, match=cause):
        plot_tradeoff(results)


def test_a_sweep_of_steps_is_drawn_against_its_depths():
    results = [{"steps": steps, "mean_steps": 3, "f1": score} for steps, score in ((64, 0.9), (4, 0.2), (16, 0.7))]
    (axes,) = plot_tradeoff(results, "f1").figure.axes
    assert axes.lines[0].get_xydata().T.tolist() == [[4, 16, 64], [0.2, 0.7, 0.9]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["4", "16", "64"]


def test_a_calibration_is_drawn_against_steps_and_time():
    names = ("halting", "halting_threshold", "num_encoder_steps", "mean_steps", "ms_per_row", "f1", "chosen")
    rows = [
        ("act", 0.5, 4, 2, 30, 0.7, False),
        ("act", 0.9, 4, 3, 40, 0.9, False),
        ("act", 0.9, 3, 2.5, 35, 0.85, False),
        ("none", None, 2, 2, 20, 0.8, True),
    ]
    by_steps, by_time = plot_tradeoff([dict(zip(names, row, strict=True)) for row in rows], "f1").figure.axes
    drawn = {line.get_label(): line.get_xdata().tolist() for line in by_time.lines}
    assert drawn == {"act": [30, 40], "act, lower cap": [35], "fixed depth": [20], "chosen": [20]}
    assert [text.get_text() for text in by_steps.texts] == ["0.5", "0.9", "2"]

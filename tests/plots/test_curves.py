import math

import pytest

from tests.plots.helpers import saved, svg_texts
from transformers_ut.plots import plot_learning_curves

LOG = [
    {"step": 10, "epoch": 0.5, "mean_steps": 4.0, "loss": 3.0, "grad_norm": 1.0, "learning_rate": 0.1},
    {"step": 20, "epoch": 1.0, "mean_steps": 3.0, "loss": 0.05, "grad_norm": 1.0, "learning_rate": 0.1},
    {"step": 20, "eval_loss": 0.5, "eval_exact_match": 0.75, "eval_signature": "nrefs:1", "eval_runtime": 2.0},
    {"step": 20, "train_loss": 1.5, "train_samples_per_second": 9.0, "total_flos": 1e9},
]


def curves(picture):
    return {
        axes.get_title("left"): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in picture.figure.axes
    }


def test_each_quantity_has_a_panel_with_the_logged_values():
    picture = plot_learning_curves(LOG)
    assert curves(picture) == {
        "loss": {"training, last 0.05": [[10, 3], [20, 0.05]], "validation, last 0.5": [[20, 0.5]]},
        "mean steps": {"training, last 3": [[10, 4], [20, 3]]},
        "exact match": {"validation, last 0.75": [[20, 0.75]]},
    }
    assert [axes.get_yscale() for axes in picture.figure.axes] == ["log", "linear", "linear"]


@pytest.mark.slow
def test_a_diverged_run_and_odd_names_are_drawn(tmp_path):
    picture = plot_learning_curves([{"step": 1, "loss": math.inf, "eval_$x$": 0}, {"step": 2, "loss": math.nan}])
    assert {"$x$", "training, last nan"} <= set(svg_texts(saved(picture, tmp_path / "curves.svg")))
    assert 'src="data:image/svg+xml' in saved(picture, tmp_path / "curves.html")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ([], "no loss or metric"),
        (LOG[3:], "logging_steps"),
        (LOG[0], "list of dicts"),
        ([LOG[0], {"loss": 1.0}], "Entry 1"),
        ([{"step": 1, **dict.fromkeys(range(30), 1)}], "30 quantities"),
    ],
)
def test_a_bad_log_is_refused(log, cause):
    with pytest.raises(ValueError, match=cause):
        plot_learning_curves(log)

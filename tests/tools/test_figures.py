"""What the learning curves and the performance profile draw."""

from pathlib import Path

import numpy as np
import plot
import pytest
from matplotlib.image import imread
from plot_support import make_run


@pytest.fixture
def draw_panels(monkeypatch):
    def draw(*argv):
        figures = []
        monkeypatch.setattr(plot, "save_figure", lambda figure, _path: figures.append(figure))
        assert plot.main(["study", *argv]) == 0
        return figures[0].axes

    return draw


def get_points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


@pytest.mark.parametrize(("x", "unit"), [("steps", 100), ("seconds", 0.5)])
def test_group_curve_spans_what_all_runs_reached(x, unit, draw_panels):
    make_run("a", [0, 2, 4])
    make_run("b", [2, 4, 6, 8, 10])
    (axes,) = draw_panels("--out", "a.png", "--x", x, "--window", "1")
    group, longer_run = (line.get_xydata()[[0, -1]] / [unit, 1] for line in axes.lines)
    assert (group.tolist(), longer_run.tolist()) == ([[1, 1], [3, 5]], [[3, 6], [5, 10]])


@pytest.mark.parametrize(("x", "unit"), [("steps", 100), ("seconds", 0.5)])
def test_evaluation_curve_averages_episodes_then_runs(x, unit, draw_panels):
    make_run("a", [0], {100: [1, 3], 300: [10]})
    make_run("b", [0], {300: [20, 20, 50], 100: [4]})
    (axes,) = draw_panels("--out", "a.png", "--curves", "evaluation", "--x", x)
    assert get_points(axes) == [[[unit, 3], [3 * unit, 20]]]


def test_runs_without_common_steps_are_not_extrapolated(draw_panels):
    make_run("a", [0], {100: [1]})
    make_run("b", [0], {200: [5]})
    (axes,) = draw_panels("--out", "a.png", "--curves", "evaluation")
    assert get_points(axes) == [[[100, 1]], [[200, 5]]]


def test_single_step_is_visible():
    make_run("a", [1])
    assert plot.main(["study", "--out", "a.png"]) == 0
    pixels = imread("a.png")
    above_legend = pixels[: int(0.8 * len(pixels))]
    assert (above_legend[..., 2] - above_legend[..., 0] > 0.5).sum() > 20  # the first color is blue


def test_profile_is_fraction_of_runs_above_threshold(draw_panels):
    for name, score in {"a": 0, "b": 29.6, "c": 29.6}.items():
        make_run(name, [0], {100: [score]}, env_id="ALE/Freeway-v5")
    make_run("d", [0], {100: [860.5 / 2]}, env_id="ALE/Enduro-v5")
    (axes,) = draw_panels("--profile", "a.png")
    expected = [[-0.05, 1], [0, 5 / 6], [0.5, 1 / 3], [1, 0], [1.05, 0]]
    np.testing.assert_allclose(get_points(axes), [expected])
    assert axes.lines[0].get_drawstyle() == "steps-post"


@pytest.mark.parametrize(("suffix", "signature"), [("SVG", b"<svg"), ("pdf", b"%PDF")])
def test_figure_is_saved_in_requested_format(suffix, signature):
    make_run("a", [1, 2])
    assert plot.main(["study", "--out", f"new directory/a.{suffix}"]) == 0
    assert signature in Path(f"new directory/a.{suffix}").read_bytes()[:400]

"""Figures: learning curves for each environment, and performance profiles across environments."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from study.estimates import STATISTICS, compute_bootstrap_interval, compute_performance_profile
from study.groups import MAX_STEP_RATIO, Groups, list_labels
from study.runs import ScoreKind
from study.suites import Suite

# Text is editable in PDF and SVG, and is never parsed as mathematics.
RC_PARAMS: Any = {
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
}
MAX_POINT_COUNT = 200
MAX_MARKER_COUNT = 15  # a curve with more points has no markers
LineStyle = dict[str, Any]


def make_line_styles(labels: list[str]) -> dict[str, LineStyle]:
    return {
        label: {"color": f"C{index % 10}", "linestyle": ["-", "--", "-.", ":"][index // 10 % 4]}
        for index, label in enumerate(labels)
    }


def make_figure(titles: list[str], styles: dict[str, LineStyle]) -> Figure:
    """Return a figure with a panel for each title, above a legend of `styles`."""
    column_count = min(len(titles), 3) if len(titles) <= 15 else 6
    row_count = math.ceil(len(titles) / column_count)
    width = max(3.4 * column_count, 4.8)
    characters_per_line = int(12 * width)
    labels = [textwrap.fill(label, characters_per_line, break_on_hyphens=False) for label in styles]
    legend_column_count = max(1, characters_per_line // (max(map(len, labels)) + 6))
    legend_line_count = sum(label.count("\n") + 1 for label in labels) / legend_column_count
    height = 2.8 * row_count + 0.3 + 0.2 * math.ceil(legend_line_count)
    figure = Figure((width, height), dpi=200, layout="constrained")
    for index, title in enumerate(titles, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(textwrap.fill(title, 36, break_on_hyphens=False, break_long_words=False))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    handles = [Line2D([], [], **style) for style in styles.values()]
    options: Any = {"loc": "outside lower center", "ncols": legend_column_count, "frameon": False}
    figure.legend(handles, labels, **options)
    return figure


def select_points(x_values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return the distinct `x_values` from `start` to `end`, or a uniform grid if they are many."""
    points = np.union1d(x_values[(start < x_values) & (x_values < end)], [start, end])
    return points if len(points) <= MAX_POINT_COUNT else np.linspace(start, end, MAX_POINT_COUNT)


def draw_line(axes: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    style.setdefault("markersize", 3.5)
    axes.plot(x, y, marker="o" if len(x) <= MAX_MARKER_COUNT else "", **style)


def draw_group_curve(
    axes: Axes, curves: list[tuple[np.ndarray, np.ndarray]], statistic: str, style: LineStyle
) -> None:
    """Draw the statistic over the interval that all `curves` cover, and longer curves alone."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if start <= end:
        points = select_points(np.concatenate([x for x, _ in curves]), start, end)
        scores = np.stack([np.interp(points, x, y) for x, y in curves], axis=-1)
        value, low, high = compute_bootstrap_interval([scores], STATISTICS[statistic])
        draw_line(axes, points, value, **style)
        if start < end:
            axes.fill_between(points, low, high, color=style["color"], alpha=0.2, linewidth=0)
        else:
            axes.vlines(points, low, high, color=style["color"], alpha=0.3, linewidth=4)
    for x, y in curves:
        if start > end or x[-1] > MAX_STEP_RATIO * end:
            points = select_points(x, x[0] if start > end else end, x[-1])
            draw_line(axes, points, np.interp(points, x, y), linewidth=0.5, markersize=2, **style)


@mpl.rc_context(RC_PARAMS)
def draw_learning_curves(groups: Groups, kind: ScoreKind, x_name: str, statistic: str) -> Figure:
    styles = make_line_styles(list_labels(groups))
    figure = make_figure(list(map(str, groups)), styles)
    for axes, runs_by_label in zip(figure.axes, groups.values(), strict=True):
        for label, runs in runs_by_label.items():
            curves = [(getattr(run.curves[kind], x_name), run.curves[kind].scores) for run in runs]
            if curves := [(x, y) for x, y in curves if np.isfinite(x).any()]:
                draw_group_curve(axes, curves, statistic, styles[label])
        if not axes.lines:
            message = f"no {kind} score by {x_name}"
            axes.text(0.5, 0.5, message, horizontalalignment="center", transform=axes.transAxes)
        axes.set(xlabel=x_name.capitalize(), xlim=(0, None))
        axes.set_ylabel(f"{kind.capitalize()} return" + (" (IQM)" if statistic == "iqm" else ""))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_name == "steps" else "{x:g}")
    return figure


@mpl.rc_context(RC_PARAMS)
def draw_performance_profiles(suites: list[Suite], kind: ScoreKind, labels: list[str]) -> Figure:
    """Draw a panel for each suite. `labels` assigns the same colors as in the learning curves."""
    styles = make_line_styles(labels)
    styles = {label: styles[label] for label in labels if any(label in s.scores for s in suites)}
    titles = [f"{suite.protocol} ({len(suite.environments)} environments)" for suite in suites]
    figure = make_figure(titles, styles)
    for axes, suite in zip(figure.axes, suites, strict=True):
        scores = np.concatenate([np.concatenate(strata) for strata in suite.scores.values()])
        margin = 0.05 * (np.ptp(scores) or 1)
        # The profile is a step function that changes only at the scores.
        thresholds = np.union1d(scores, [scores.min() - margin, scores.max() + margin])
        for label, strata in suite.scores.items():
            value, low, high = compute_performance_profile(strata, thresholds)
            axes.step(thresholds, value, where="post", **styles[label])
            band_style: Any = {"color": styles[label]["color"], "alpha": 0.2, "linewidth": 0}
            axes.fill_between(thresholds, low, high, step="post", **band_style)
        if scores.max() > 10:  # a few games exceed the human score a hundredfold
            axes.set_xscale("symlog", linthresh=1, linscale=2)
            axes.set_xticks([0, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000])
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=f"Normalized {kind} score τ", ylabel="Fraction of runs with score > τ")
        axes.set(xlim=(max(thresholds[0], scores.min() - 0.1), thresholds[-1]), ylim=(-0.02, 1.02))
    return figure


@mpl.rc_context(RC_PARAMS)
def save_figure(figure: Figure, path: Path) -> None:
    path.expanduser().parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path.expanduser(), bbox_inches="tight")

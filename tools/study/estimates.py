"""Statistics over runs and environments, with stratified bootstrap intervals.

They follow Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (arXiv:2108.13264). Each statistic takes one array [..., runs] for each environment,
reduces the last axis, and weights the environments equally.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

RESAMPLE_COUNT = 2000
Strata = Sequence[np.ndarray]
Statistic = Callable[[Strata], np.ndarray]


class Estimate(NamedTuple):
    """A statistic and the bounds of its 95% confidence interval, which are NaN if undefined."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_mean(strata: Strata) -> np.ndarray:
    return np.mean([scores.mean(-1) for scores in strata], axis=0)


def compute_iqm(strata: Strata) -> np.ndarray:
    """Return the interquartile mean of all runs' scores.

    With equal run counts, this is `scipy.stats.trim_mean(scores, 0.25)`. Otherwise the runs are
    weighted, so that an environment with more seeds does not count for more.
    """
    scores = np.concatenate(strata, axis=-1)
    run_counts = np.array([stratum.shape[-1] for stratum in strata])
    total_weight, trimmed_weight = run_counts.sum(), run_counts.sum() // 4
    order = scores.argsort(-1)
    weights = np.repeat(run_counts.mean() / run_counts, run_counts)[order]
    upper_edges = weights.cumsum(-1)
    edges = np.clip(
        [upper_edges - weights, upper_edges], trimmed_weight, total_weight - trimmed_weight
    )
    return np.average(np.take_along_axis(scores, order, -1), axis=-1, weights=edges[1] - edges[0])


def compute_improvement_probability(strata: Strata) -> np.ndarray:
    """Return P(X > Y) + P(X = Y) / 2 for runs X and Y on a random environment.

    `strata` has the method's array for each environment, followed by the baseline's.
    """
    count = len(strata) // 2
    signs = [
        np.sign(scores[..., :, None] - baseline_scores[..., None, :]).mean((-2, -1))
        for scores, baseline_scores in zip(strata[:count], strata[count:], strict=True)
    ]
    return (np.mean(signs, axis=0) + 1) / 2


def compute_bootstrap_interval(strata: Strata, statistic: Statistic) -> Estimate:
    """Return `statistic` with a percentile interval, resampling runs within each stratum."""
    value = statistic(strata)
    if min(stratum.shape[-1] for stratum in strata) < 2:  # one run has no measurable variance
        return Estimate(value, value * np.nan, value * np.nan)
    result = scipy.stats.bootstrap(
        strata,
        lambda *resampled_strata, axis: statistic(resampled_strata),
        n_resamples=RESAMPLE_COUNT,
        batch=200,
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def compute_performance_profile(strata: Strata, thresholds: np.ndarray) -> Estimate:
    """Return the fraction of runs whose score exceeds each threshold."""
    indicators = [(scores > thresholds[:, None]).astype(float) for scores in strata]
    return compute_bootstrap_interval(indicators, compute_mean)


STATISTICS: dict[str, Statistic] = {"mean": compute_mean, "iqm": compute_iqm}

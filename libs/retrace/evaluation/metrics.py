"""The figures of an evaluation, with 95% confidence intervals."""

from typing import Any, get_args

import numpy as np
from scipy.stats import binomtest

from retrace.evaluation.suite import Evaluation
from retrace.evaluation.trial import Outcome

RESAMPLES = 1000


def summarise(evaluation: Evaluation) -> dict[str, Any]:
    """Shares get Wilson intervals, and the rest a bootstrap over routes."""
    trials = [result.trial for result in evaluation.results]
    summary: dict[str, Any] = {"routes": len(trials), "skipped": evaluation.skipped}
    intervals = {}
    for outcome in get_args(Outcome):
        count = sum(trial.outcome == outcome for trial in trials)
        summary[outcome] = count / len(trials)
        intervals[outcome] = binomtest(count, len(trials)).proportion_ci(method="wilson")

    spl = np.array([trial.spl for trial in trials])
    stop_m = np.array([trial.stop_error_m for trial in trials])
    squares_m2, steps = np.array(
        [(np.sum(t.cross_track_m**2), len(t.driven_poses)) for t in trials]
    ).T

    def figures(picks: Any) -> list[float]:
        cross_track_m = np.sqrt(squares_m2[picks].sum() / steps[picks].sum())
        return [float(spl[picks].mean()), float(np.median(stop_m[picks])), float(cross_track_m)]

    rng = np.random.default_rng(0)
    resampled = [figures(rng.integers(len(trials), size=len(trials))) for _ in range(RESAMPLES)]
    names = ("spl", "stop_error_m", "cross_track_m")
    summary.update(zip(names, figures(slice(None)), strict=True))
    intervals.update(zip(names, np.percentile(resampled, (2.5, 97.5), axis=0).T, strict=True))
    outcomes: dict[str, list[bool]] = {}
    for result in evaluation.results:
        outcomes.setdefault(result.scenario, []).append(result.trial.outcome == "success")
    return summary | {
        "scenarios": {
            name: {"routes": len(won), "success": float(np.mean(won))}
            for name, won in sorted(outcomes.items())
        },
        "intervals": {name: [float(end) for end in ends] for name, ends in intervals.items()},
    }

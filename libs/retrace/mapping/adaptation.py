"""The methods that need no truth. They are given round trips, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from retrace.geometry import length_m
from retrace.mapping.consistency import LEAST_OVERLAP_M2, ConsistencyLoss, disagreement
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.estimator import PerAction, PoseEstimator
from retrace.mapping.fitting import Session, arrays_of
from retrace.mapping.matching import LOOSE, calibrate
from retrace.mapping.progress import Outcome, Trace
from retrace.mapping.recipes import SIZES, AdaptRecipe, Method
from retrace.mapping.runs import Run, chain

CONSTANT_RATE, WARM_UP_RATE, WARM_UP_BATCH = 0.15, 3e-3, 64
LEAST_GAIN = 0.15  # A share of the loss. Fitting to exact odometry takes off up to half of this.


def adapt(
    method: Method, trips: Sequence[Run], recipe: AdaptRecipe, session: Session
) -> tuple[PoseCorrector, Outcome | None]:
    trace, recipe = Trace(), recipe.resolved()
    if method == "unadapted":
        return PoseCorrector(), None
    if method == "scan_matching":
        return PoseCorrector(spread=LOOSE), None
    if method == "calibrated_matching":
        per_action, spread = calibrate(trips)
        corrector = PoseCorrector(per_action, spread=spread)
    elif method == "constant":
        constants = PerAction()
        loss = ConsistencyLoss(constants, trips, recipe)
        trace = session.fit(constants, loss, recipe.iterations, CONSTANT_RATE, recipe.clip)
        corrector = PoseCorrector(constants(torch.eye(3)).detach().double().numpy())
    else:
        network = warmed_up(trips, recipe, session)
        loss = ConsistencyLoss(network, trips, recipe)
        trace = session.fit(network, loss, recipe.iterations, recipe.learning_rate, recipe.clip)
        corrector = PoseCorrector(estimator=arrays_of(network), networks=recipe.networks)
    outcome = _judged(corrector, trips, trace, recipe.guard)
    return corrector if outcome.kept else PoseCorrector(), outcome


def warmed_up(runs: Sequence[Run], recipe: AdaptRecipe, session: Session) -> PoseEstimator:
    """A new estimator whose features tell the actions apart, as most error goes by action."""
    torch.manual_seed(session.seed)
    network = PoseEstimator(sizes := SIZES[recipe.networks])
    if recipe.warm_up and not session.checkpoint.exists():
        namer = nn.Sequential(network.body, nn.Linear(sizes.estimator[3], 3))
        inputs = torch.cat([network.inputs(run) for run in runs])
        actions = torch.from_numpy(np.vstack([run.actions for run in runs])).float()

        def loss(rng: np.random.Generator, _progress: float) -> Tensor:
            picks = torch.from_numpy(rng.integers(len(inputs), size=WARM_UP_BATCH))
            return (namer(inputs[picks]) - actions[picks]).square().mean()

        checkpoint = session.checkpoint.with_suffix(".warm-up")
        warming = replace(session, name=f"warm-up for {session.name}", checkpoint=checkpoint)
        warming.fit(namer, loss, recipe.warm_up, WARM_UP_RATE * sizes.pace / SIZES["reduced"].pace)
    return network


def _judged(corrector: PoseCorrector, trips: Sequence[Run], trace: Trace, guard: bool) -> Outcome:
    """Good odometry can only be made worse, so a correction must clearly help the maps."""
    raw, corrected = [chain(trip.odometry) for trip in trips], list(map(corrector.replay, trips))
    (before, before_m2), (after, after_m2) = (
        disagreement(trips, raw),
        disagreement(trips, corrected),
    )
    # Legs that do not overlap cannot disagree, and say nothing either way.
    after = np.where(np.minimum(before_m2, after_m2) < LEAST_OVERLAP_M2, before, after)
    return Outcome(
        trace=trace,
        disagreement=(before.mean(), after.mean()),
        overlap_m2=(before_m2.mean(), after_m2.mean()),
        path_ratio=sum(map(length_m, corrected)) / max(sum(map(length_m, raw)), 1e-9),
        kept=not guard or bool(after.mean() < (1 - LEAST_GAIN) * before.mean()),
    )

"""The methods that are told the true poses, for the others to be measured against."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retrace.geometry import Array, relative
from retrace.mapping.adaptation import warmed_up
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.estimator import UNIT
from retrace.mapping.fitting import Session, arrays_of
from retrace.mapping.recipes import AdaptRecipe
from retrace.mapping.runs import Run, Truth

STEPS_PER_TRIP = 50  # In a batch: about as many as a window of the consistency loss has.


def fit_estimator(
    runs: Sequence[Run], truths: Sequence[Truth], recipe: AdaptRecipe, session: Session
) -> PoseCorrector:
    network = warmed_up(runs, recipe, session)
    inputs = torch.cat([network.inputs(run) for run in runs])
    wanted = torch.from_numpy(_errors(runs, truths)).float()

    def loss(rng: np.random.Generator, _progress: float) -> Tensor:
        picks = torch.from_numpy(rng.integers(len(inputs), size=recipe.batch * STEPS_PER_TRIP))
        return ((network(inputs[picks]) - wanted[picks]) / UNIT).square().mean()

    session.fit(network, loss, recipe.iterations, recipe.learning_rate)
    return PoseCorrector(estimator=arrays_of(network), networks=recipe.networks)


def fit_constants(runs: Sequence[Run], truths: Sequence[Truth]) -> PoseCorrector:
    actions = np.vstack([run.actions for run in runs])
    return PoseCorrector(np.linalg.lstsq(actions, _errors(runs, truths), rcond=None)[0])


def _errors(runs: Sequence[Run], truths: Sequence[Truth]) -> Array:
    true_steps = np.vstack([relative(truth.poses[:-1], truth.poses[1:]) for truth in truths])
    return true_steps - np.vstack([run.odometry for run in runs])

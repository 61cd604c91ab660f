"""All that is learned before the robot's own noise is met. Runs may share it."""

import functools
from pathlib import Path

import torch
from torch import nn

from retrace.arrays import save_arrays
from retrace.files import Header
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import Recording, Venue, shares, training_venues
from retrace.mapping.fitting import Session, arrays_of
from retrace.mapping.folder import Crew, claimed
from retrace.mapping.imitation import Demonstrating, Teacher
from retrace.mapping.networks import part_file
from retrace.mapping.ppo import train_goals
from retrace.mapping.recipes import AdaptRecipe, Pretraining
from retrace.mapping.supervised import fit_estimator

RANDOMISED = "domain_randomisation"
# Where it is scored has no bearing on pre-training, and these three settings of fitting have.
SETTINGS = {*Pretraining.model_fields, "batch", "learning_rate", "warm_up"} - {"scene", "pointnav"}


def pretrain(recipe: AdaptRecipe, folder: Path, crew: Crew) -> None:
    """Train what the recipe needs and the folder lacks."""
    if not (needed := recipe.learned_parts() + [RANDOMISED] * (RANDOMISED in recipe.methods)):
        return
    venues = training_venues(recipe)

    @functools.cache
    def teacher() -> Teacher:
        jobs = [Demonstrating(*share, folder) for share in shares(recipe.pretraining_runs, venues)]
        crew.do("demonstrating", Demonstrating.record, jobs)
        return Teacher(jobs, recipe)

    def train(part: str, session: Session) -> nn.Module:
        if part == "goals":
            torch.manual_seed(recipe.seed)
            return train_goals(venues, recipe, session)
        lesson = teacher().mapper if part == "mapper" else teacher().steering
        torch.manual_seed(recipe.seed)
        return lesson(session)

    with claimed(folder, recipe.model_dump(mode="json", include=SETTINGS)):
        for part in needed:
            if (path := part_file(folder, part)).exists():
                continue
            session = Session(part, recipe.seed, path.with_suffix(".checkpoint"), crew.report)
            if part == RANDOMISED:
                _randomise(recipe, venues, folder, crew, session).save(path)
            else:
                save_arrays(path, Header(), arrays_of(train(part, session)))


def _randomise(
    recipe: AdaptRecipe, venues: list[Venue], folder: Path, crew: Crew, session: Session
) -> PoseCorrector:
    jobs = [
        Recording(venue, "randomised", count, recipe.steps, None, folder, folder)
        for venue, count in shares(recipe.randomised_runs, venues)
    ]
    crew.do("recording with random noise", Recording.record, jobs)
    runs = [run for job in jobs for run in job.runs()]
    truths = [truth for job in jobs for truth in job.truths()]
    settings = recipe.model_copy(update={"iterations": recipe.randomised_iterations})
    return fit_estimator(runs, truths, settings, session)

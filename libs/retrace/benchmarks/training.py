"""Training steps, of the default policy and of full-size FAINT."""

import itertools
from pathlib import Path

import numpy as np

from retrace.benchmarks.authors import device
from retrace.benchmarks.measure import Job, MissingError, Reading, median_s
from retrace.errors import UnavailableError
from retrace.models.design import Design
from retrace.models.export import save_bundle
from retrace.models.subgoal import build
from retrace.navigation.model import Model
from retrace.training.clips import Clips
from retrace.training.collect import Task
from retrace.training.learner import GPU_STEPS, Learner
from retrace.training.pool import Pool
from retrace.training.recipes import RECIPES
from retrace.workers import ahead

# Theia's and EigenPlaces' shapes, with weights that anyone can fetch.
FAINT = Design(architecture="faint", encoder="vit-tiny", places="resnet18")
POOL_BYTES = 2**30
CPU_SAMPLES = 500  # Timed together, as the next batch loads during a step.


def faint_bundle(job: Job) -> Path:
    try:
        return save_bundle(build(FAINT), job.folder / "faint")
    except UnavailableError as error:
        raise MissingError(str(error)) from None


def samples_per_s(job: Job, recipe: str, task: Task, batch: int) -> Reading:
    """It includes drawing the batch, and for FAINT decoding, augmenting and encoding it."""
    model, rng = Model(task.student), np.random.default_rng(job.seed)
    settings = RECIPES[recipe].model_copy(update=Design().model_dump())  # The student's own design.
    learner, given = Learner(settings, task.student), ([task.shard], task.cache, model, POOL_BYTES)
    pool = Pool(*given) if learner.is_matcher else Clips(*given, augment=True, recorded=False)

    def train(size: int, steps: int) -> None:
        batches = ahead(lambda _: pool.draw(rng, size), range(steps))
        list(learner.steps(batches, itertools.repeat(settings.learning_rate / 10)))

    on_gpu = device() == "cuda"
    steps = GPU_STEPS if on_gpu else max(1, CPU_SAMPLES // batch)
    train(batch if on_gpu else 2, 1)  # A GPU chooses its kernels by shape.
    return Reading(steps * batch / median_s(lambda: train(batch, steps)), f"on {device()}")

"""Setting agents down in scenes, and recording their drives."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from retrace.errors import RetraceError
from retrace.mapping.agent import Agent, Parts
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.egocentric import camera_of
from retrace.mapping.recipes import Pretraining
from retrace.mapping.rover import Ground, Noise, Rover
from retrace.mapping.runs import Run, Truth, load_all, save_all
from retrace.sim.actuation import Actuation, Odometer
from retrace.sim.catalogue import SceneId, open_scene, scene_name
from retrace.sim.seeds import world_seed
from retrace.sim.sites import Sources
from retrace.sim.worlds.building import KINDS

Errand = Literal["trips", "runs", "explorations", "randomised", "lessons", "rollouts"]


@dataclass(frozen=True)
class Venue:
    """One scene of a run."""

    settings: Pretraining
    scene: SceneId
    index: int

    @property
    def name(self) -> str:
        return scene_name(self.scene, self.settings.world)

    @contextmanager
    def opened(self) -> Iterator[Ground]:
        kind = self.settings.world if isinstance(self.scene, int) else None
        with closing(open_scene(self.scene, kind)) as scene:
            try:
                ground = Ground(scene)
            except RetraceError as error:
                raise RetraceError(f"cannot use the scene {self.name}: {error}") from None
            yield ground

    def rng(self, errand: Errand, number: int) -> Generator:
        stream = get_args(Errand).index(errand)
        return np.random.default_rng([self.settings.seed, stream, self.index, number])

    def agent(
        self, ground: Ground, rng: Generator, noise: Noise, parts: Parts, corrector: PoseCorrector
    ) -> Agent:
        for_rover, for_agent = rng.spawn(2)
        rover = Rover(ground, camera_of(self.settings), noise, for_rover)
        return Agent(rover, parts, corrector, for_agent)


def venues(settings: Pretraining, sources: Sources, purpose: str, worlds: int) -> list[Venue]:
    """The user's scenes, or else so many generated worlds."""
    if settings.world not in KINDS:
        raise RetraceError(f"unknown world {settings.world!r}; choose from {', '.join(KINDS)}")
    scenes: list[SceneId] = [site.with_episodes(0, 0) for site in sources.sites(1)]
    scenes = scenes or [world_seed(purpose, settings.seed, index) for index in range(worlds)]
    return [Venue(settings, scene, index) for index, scene in enumerate(scenes)]


def training_venues(settings: Pretraining) -> list[Venue]:
    shared = settings.model_dump(include={"simulator", "up", "scale", "floor"})
    sources = (
        Sources(scene=settings.training_scene, **shared) if settings.training_scene else Sources()
    )
    return venues(settings, sources, "training", settings.training_worlds)


def shares(total: int, among: list[Venue]) -> list[tuple[Venue, int]]:
    """`total` drives, spread evenly over the venues."""
    return [(venue, len(range(i, total, len(among)))) for i, venue in enumerate(among[:total])]


def load_parts(settings: Pretraining, pretrained: Path) -> Parts:
    if not settings.learned_parts():
        return Parts(replan_steps=settings.replan_steps)
    from retrace.mapping.networks import learned_parts  # Only then does a worker need torch.

    return learned_parts(settings, pretrained)


@dataclass(frozen=True)
class Recording:
    """The unadapted agent's drives in one venue. With no `noise`, each draws its own."""

    venue: Venue
    errand: Errand
    count: int
    steps: int
    noise: Noise | None
    pretrained: Path
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "recordings" / f"{self.errand}-{self.venue.index:03d}.npz"

    def runs(self) -> list[Run]:
        return load_all(self.output, Run)

    def truths(self) -> list[Truth]:
        return load_all(self._truth, Truth)

    def record(self) -> None:
        parts, agents = load_parts(self.venue.settings, self.pretrained), []
        with self.venue.opened() as ground:
            for number in range(self.count):
                rng = self.venue.rng(self.errand, number)
                noise = self.noise or Noise(Actuation.draw("all", rng), Odometer.random(rng))
                agents.append(agent := self.venue.agent(ground, rng, noise, parts, PoseCorrector()))
                drive = agent.round_trip(self.steps) if self.errand == "trips" else agent.explore()
                for _ in itertools.islice(drive, self.steps):
                    pass
        save_all(self._truth, [agent.rover.truth() for agent in agents])
        save_all(self.output, [agent.run() for agent in agents])

    @property
    def _truth(self) -> Path:
        return self.folder / "truth" / self.output.name

"""The learned parts of Active Neural SLAM: the RGB mapper, and the local and global policies."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from retrace.files import Header
from retrace.geometry import Array
from retrace.mapping.agent import Agent, Parts, Steer
from retrace.mapping.egocentric import CELL_M
from retrace.mapping.fitting import restored
from retrace.mapping.recipes import SIZES, Pretraining, Sizes
from retrace.mapping.weights import Weights, load_weights
from retrace.models.encoders import IMAGENET, normalised
from retrace.models.places import Places

BEARING_BINS, DISTANCE_BINS, EMBEDDING = 72, 24, 8
WINDOW_CELLS = 240  # About the robot. The global policy also sees twice this, about the start.


class Trunk(nn.Module):
    """The first stages of ResNet-18. Pictures become features on a grid of 4 by 4."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*list(Places("resnet18").backbone)[: 4 + sizes.trunk_stages])
        self.channels, self._size = 32 << sizes.trunk_stages, (sizes.picture_px,) * 2

    def resized(self, pictures: Array) -> Tensor:
        small = [cv2.resize(rgb, self._size, interpolation=cv2.INTER_AREA) for rgb in pictures]
        return torch.from_numpy(np.array(small))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.backbone(normalised(pictures, IMAGENET).permute(0, 3, 1, 2))


class RgbMapper(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.trunk, width = Trunk(sizes), 64 // sizes.shrink
        self.head = nn.Sequential(
            *(nn.Conv2d(self.trunk.channels, width, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * width, 16 * width), nn.ReLU(), nn.Dropout(0.5 / sizes.shrink**2)),
            *(nn.Linear(16 * width, 64 * width), nn.ReLU(), nn.Unflatten(1, (width, 8, 8))),
            *(nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.ReLU()),
            *(nn.ConvTranspose2d(width // 2, width // 4, 4, 2, 1), nn.ReLU()),
            nn.ConvTranspose2d(width // 4, 2, 4, 2, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        """Logits, laid out as egocentric maps are."""
        return self.head(features).permute(0, 2, 3, 1)

    def see(self, rgb: Array) -> Array:
        logits = self(self.trunk(self.trunk.resized(rgb[None])))[0]
        return (255 * logits.sigmoid()).round().to(torch.uint8).contiguous().numpy()


class LocalPolicy(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.trunk, width, hidden = Trunk(sizes), 64 // sizes.shrink, 512 // sizes.shrink
        self.view = nn.Sequential(
            *(nn.Conv2d(self.trunk.channels, width, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * width, hidden - 2 * EMBEDDING), nn.ReLU(), nn.Dropout(0.5)),
        )
        self.bearing = nn.Embedding(BEARING_BINS, EMBEDDING)
        self.distance = nn.Embedding(DISTANCE_BINS, EMBEDDING)
        self.mix = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU())
        self.memory, self.action = nn.GRU(hidden, hidden, batch_first=True), nn.Linear(hidden, 3)

    def forward(
        self, features: Tensor, goals: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`goals` is (drives, steps, 2) of bearing and distance; `features` has a row for each."""
        distances = (4 * goals[..., 1]).clamp(0, DISTANCE_BINS - 1).long()
        view = self.view(features).unflatten(0, goals.shape[:2])
        inputs = [view, self.bearing(_bins(goals[..., 0])), self.distance(distances)]
        outputs, after = self.memory(self.mix(torch.cat(inputs, dim=-1)), state)
        return self.action(outputs), after

    def steering(self) -> Steer:
        state = None

        def steer(rgb: Array, bearing_rad: float, distance_m: float) -> int:
            nonlocal state
            features = self.trunk(self.trunk.resized(rgb[None]))
            logits, state = self(features, torch.tensor([[[bearing_rad, distance_m]]]), state)
            return int(logits.argmax())

        return steer


class GlobalPolicy(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._side, hidden = WINDOW_CELLS // sizes.shrink, 256 // sizes.shrink
        widths = [8, *(width // sizes.shrink for width in (32, 64, 128, 64, 32))]
        layers: list[nn.Module] = []
        for index, (before, after) in enumerate(itertools.pairwise(widths)):
            layers += [
                nn.MaxPool2d(2 if index < 4 else 1),
                nn.Conv2d(before, after, 3, 1, 1),
                nn.ReLU(),
            ]
        self.view = nn.Sequential(*layers, nn.Flatten())
        self.heading = nn.Embedding(BEARING_BINS, EMBEDDING)
        self.mix = nn.Sequential(
            *(nn.Linear(widths[-1] * (self._side // 16) ** 2 + EMBEDDING, hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 3)),
        )
        self.log_deviation = nn.Parameter(torch.zeros(2))

    def forward(
        self, maps: Tensor, headings_rad: Tensor
    ) -> tuple[torch.distributions.Normal, Tensor]:
        """The distribution of choices, and the value."""
        outputs = self.mix(torch.cat([self.view(maps / 255), self.heading(_bins(headings_rad))], 1))
        return torch.distributions.Normal(outputs[:, :2], self.log_deviation.exp()), outputs[:, 2]

    def observe(self, agent: Agent) -> tuple[Tensor, Tensor]:
        """Obstacles, explored, here and visited, near and far; and the heading. A batch of one."""
        trail, views = np.rint(np.array(agent.poses)[:, :2] / CELL_M).astype(np.int32), []
        for middle, side in ((trail[-1], WINDOW_CELLS), (np.zeros(2, np.int32), 2 * WINDOW_CELLS)):
            low, marks = middle - side // 2, np.zeros((2, side, side), np.uint8)
            cv2.circle(marks[0], (trail[-1] - low).tolist(), 2, (255,), -1)
            cv2.polylines(marks[1], [trail - low], False, (255,))
            planes = np.vstack([agent.map.window(low, low + side).transpose(2, 0, 1), marks])
            views.append(torch.max_pool2d(torch.from_numpy(planes), side // self._side))
        return torch.cat(views)[None], torch.tensor([agent.poses[-1][2]])

    def choose(self, agent: Agent) -> tuple[Array, tuple[Tensor, ...]]:
        """A goal; and what was seen, the choice, its log-probability and the value."""
        with torch.no_grad():
            choices, value = self(*(seen := self.observe(agent)))
            choice = choices.loc + choices.scale * torch.tensor(agent.rng.normal(size=2)).float()
        goal_m = agent.poses[-1][:2] + (choice[0].sigmoid().numpy() - 0.5) * WINDOW_CELLS * CELL_M
        return goal_m, (*seen, choice, log_probability(choices, choice), value)


def log_probability(choices: torch.distributions.Normal, choice: Tensor) -> Tensor:
    """Up to a constant."""
    return -(((choice - choices.loc) / choices.scale).square() / 2 + choices.scale.log()).sum(1)


def part_file(pretrained: Path, part: str) -> Path:
    return pretrained / f"{part}.safetensors"


def read_part(pretrained: Path, part: str) -> Weights:
    return load_weights(part_file(pretrained, part), Header)[1]


def learned_parts(settings: Pretraining, pretrained: Path) -> Parts:
    sizes, parts = SIZES[settings.networks], Parts(replan_steps=settings.replan_steps)
    if settings.mapper == "rgb":
        parts = replace(
            parts, mapper=restored(RgbMapper(sizes), read_part(pretrained, "mapper")).see
        )
    if settings.steering == "learned":
        local = restored(LocalPolicy(sizes), read_part(pretrained, "steering"))
        parts = replace(parts, steering=local.steering)
    if settings.goals == "ppo":
        policy = restored(GlobalPolicy(sizes), read_part(pretrained, "goals"))
        parts = replace(parts, goal=lambda agent: policy.choose(agent)[0])
    return parts


def _bins(angles_rad: Tensor) -> Tensor:
    return (angles_rad * BEARING_BINS / math.tau).round().long() % BEARING_BINS

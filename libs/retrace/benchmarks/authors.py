"""The work that FAINT's authors do, in eager float32 torch. Any weights take as long."""

import itertools
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from retrace.benchmarks.measure import Job, Reading, median_s
from retrace.models import places
from retrace.models.design import Design
from retrace.models.subgoal import FRAMES, SubgoalPolicy, build
from retrace.navigation.control import WAYPOINTS

# A GPU gets their share of a batch. A processor does best on one that stays in its cache.
BATCH = {"cpu": 8, "cuda": 128}


class AuthorsTick(nn.Module):
    """FAINT on six frames and a goal, all encoded afresh, and EigenPlaces at 640x360.

    Their resizing and filter are left out, which favours the baseline.
    """

    def __init__(self) -> None:
        super().__init__()
        self.policy, self.places = faint(), places.Places("eigenplaces")
        self._sevens = _noise((1, FRAMES + 1), self.policy.encoder.picture_px)
        self._place = _noise((1,), places.picture_px(self.policy.design))

    @torch.inference_mode()
    def forward(self) -> tuple[Tensor, Tensor]:
        return steer(self.policy, self._sevens), self.places(self._place)


def faint() -> SubgoalPolicy:
    return build(Design(architecture="faint"), pretrained=False)


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def steer(policy: SubgoalPolicy, sevens: Tensor) -> Tensor:
    """Waypoints from pictures (B, 7, H, W, 3): six frames, and the goal."""
    return policy.steer(*_encoded(policy, sevens), sevens.new_zeros(len(sevens), 1).float())


def tick_ms(_job: Job) -> Reading:
    return Reading(1000 * median_s(AuthorsTick().eval(), 3))


def replay_per_s(_job: Job, recording: Path) -> Reading:
    """Every frame costs the same, so a few give the rate."""
    tick, paths = AuthorsTick().eval(), itertools.cycle(recording.iterdir())
    return Reading(1 / median_s(lambda: (np.asarray(Image.open(next(paths))), tick())))


def load_s(_job: Job, route: Path) -> Reading:
    """Build the networks, and describe each picture of the map."""

    @torch.inference_mode()
    def load() -> None:
        describe = AuthorsTick().eval().places
        with closing(zipfile.ZipFile(route)) as file:
            for name in (name for name in file.namelist() if name.endswith(".jpg")):
                describe(torch.from_numpy(np.array(Image.open(file.open(name))))[None])

    return Reading(median_s(load))


def training_per_s(_job: Job) -> Reading:
    """It is given its pictures ready, with no decoding or augmentation."""
    policy, batch = faint().to(device()).train(), BATCH[device()]
    optimiser = torch.optim.AdamW(weight for weight in policy.parameters() if weight.requires_grad)
    sevens = _noise((batch, FRAMES + 1), policy.encoder.picture_px)
    labels = torch.rand(batch, WAYPOINTS, 3), torch.ones(batch), torch.ones(batch, dtype=torch.bool)

    def step() -> float:
        inputs = _encoded(policy, sevens.to(device()))
        terms = policy.losses(*inputs, *(label.to(device()) for label in labels))
        loss = torch.stack(list(terms.values())).sum()
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        return loss.item()  # Which waits for a GPU.

    step()
    return Reading(batch / median_s(step, 2), f"on {device()}")


def _encoded(policy: SubgoalPolicy, sevens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The history, and the tokens of the newest frame and of the goal."""
    with torch.no_grad():
        tokens = policy.encoder(sevens.flatten(0, 1)).unflatten(0, sevens.shape[:2])
    history = policy.remember(tokens[:, :FRAMES].flatten(0, 1)).reshape(len(tokens), FRAMES, -1)
    return history, tokens[:, FRAMES - 1], tokens[:, FRAMES]


def _noise(shape: tuple[int, ...], picture_px: tuple[int, int]) -> Tensor:
    return torch.randint(256, (*shape, *picture_px[::-1], 3), dtype=torch.uint8)

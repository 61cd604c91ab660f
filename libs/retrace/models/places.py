"""Place recognition: one unit descriptor for each picture, by which subgoals are chosen."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.models import weights
from retrace.models.design import Design, PlacesName
from retrace.models.encoders import IMAGENET, normalised
from retrace.models.weights import Renames, Source, Weights

WIDTH = 512
_RELEASED = "ResNet18_512_eigenplaces.pth"
SOURCES: dict[PlacesName, Source] = {
    "eigenplaces": Source(  # MIT.
        _RELEASED, f"https://github.com/gmberton/EigenPlaces/releases/download/v1.0/{_RELEASED}"
    ),
    "resnet18": Source(  # Apache-2.0.
        "resnet18.safetensors",
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}
_EIGENPLACES_KEYS: Renames = (
    ("^power", "aggregation.1.p"),
    ("^project", "aggregation.3"),
)
_RESNET_KEYS: Renames = (
    (r"^backbone\.0", "conv1"),
    (r"^backbone\.1", "bn1"),
    *((rf"^backbone\.{3 + layer}", f"layer{layer}") for layer in (1, 2, 3, 4)),
)


def available(name: PlacesName) -> bool:
    """Whether its weights can be had. The first call fetches them."""
    return weights.obtainable(SOURCES[name])


def picture_px(design: Design) -> tuple[int, int]:
    return design.places_width_px, round(design.places_width_px * 9 / 16)


def pretrained(name: PlacesName) -> Weights:
    """The state of `Places(name)`."""
    with torch.device("meta"):
        ours = Places(name).state_dict()
    found, what = weights.read(SOURCES[name]), SOURCES[name].local
    if name == "eigenplaces":
        return weights.rekeyed(found, ours, _EIGENPLACES_KEYS, what)
    return weights.rekeyed(found, ours, _RESNET_KEYS, what, r"fc\.")


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(before, after, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(after))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class Places(nn.Module):
    """ResNet18 and a generalised mean: pictures (B, H, W, 3) uint8 to descriptors (B, 512).

    EigenPlaces learned the mean's power and a projection. ImageNet's stand-in has neither.
    """

    def __init__(self, name: PlacesName) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *(
                nn.Sequential(_Residual(before, after), _Residual(after, after))
                for before, after in itertools.pairwise((64, 64, 128, 256, WIDTH))
            ),
        )
        learned = name == "eigenplaces"
        self.power = nn.Parameter(torch.full((1,), 3.0)) if learned else 3.0
        self.project = nn.Linear(WIDTH, WIDTH) if learned else nn.Identity()

    def forward(self, pictures: Tensor) -> Tensor:
        x = F.normalize(self.backbone(normalised(pictures, IMAGENET).permute(0, 3, 1, 2)))
        pooled = x.clamp(min=1e-6).pow(self.power).mean((2, 3)).pow(1 / self.power)
        return F.normalize(self.project(pooled))

"""Which network to build. It needs no torch, so a recipe or a service can hold one."""

import pkgutil
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from retrace.files import Record

# Ours, and then each file of policies/.
ARCHITECTURES = (
    "matcher",
    *(module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("policies"))])),
)
EncoderName = Literal["theia-cddsv", "theia-cdiv", "vit-tiny", "dinov2-small", "efficientnet-b0"]
FusionName = Literal["none", "late-conv", "cat", "early-conv", "cross"]
PlacesName = Literal["eigenplaces", "resnet18"]


class Design(Record):
    """The matcher has one design. The other settings are for the rest, and default to FAINT's."""

    architecture: str = Field(default="matcher", description=", ".join(ARCHITECTURES))
    encoder: EncoderName = Field(
        default="theia-cddsv",
        description="theia-cddsv, theia-cdiv, vit-tiny, dinov2-small or efficientnet-b0",
    )
    encoder_blocks: int = Field(default=0, ge=0, le=16, description="the first so many; 0 is all")
    width_px: int = Field(default=224, ge=32, le=448, description="of the encoder's input")
    height_px: int = Field(default=224, ge=32, le=448, description="of the encoder's input")
    fusion: FusionName = Field(
        default="cross", description="of goal and picture: none, late-conv, cat, early-conv, cross"
    )
    layers: int = Field(default=4, ge=1, le=12, description="in each transformer that is trained")
    places: PlacesName = Field(
        default="eigenplaces",
        description="what picks subgoals: eigenplaces, or ImageNet's resnet18",
    )
    places_width_px: int = Field(default=640, ge=64, le=1280, description="of its 16:9 input")
    node_gap_s: float = Field(default=5.0, gt=0, le=9, description="between a route's subgoals")

    @field_validator("architecture")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ARCHITECTURES:
            raise ValueError(f"choose from {', '.join(ARCHITECTURES)}")
        return name

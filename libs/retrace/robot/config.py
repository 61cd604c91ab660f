"""How one robot is wired."""

import hashlib
from typing import Literal

from pydantic import Field

from retrace.files import Record

_TOPIC = r"^/?[A-Za-z_]\w*(/[A-Za-z_]\w*)*$"


class RobotConfig(Record):
    """Each field is a flag of `retrace robot`, `repeat`, `doctor` and `deploy`."""

    camera: str = Field(
        default="oakd/rgb/preview/image_raw",
        pattern=rf"^/dev/[\w./:+-]+$|{_TOPIC}",
        description="an image topic, or a USB camera such as /dev/video0",
    )
    hfov: float | None = Field(
        default=None,
        ge=10,
        le=360,
        description="degrees; by default from camera_info, or the route's",
    )
    robot: str = Field(default="turtlebot4", description="a profile's name, or its TOML file")
    model: str = Field(default="default", description="a model's folder")
    namespace: str = Field(default="", pattern=rf"^/?$|{_TOPIC}", description="of all topics")
    cmd_vel: str = Field(default="cmd_vel", pattern=_TOPIC, description="the base's topic")
    twist: Literal["auto", "plain", "stamped"] = Field(
        default="auto", description="plain, stamped, or auto: what the base subscribes to"
    )
    listen: Literal["loopback", "network"] = Field(
        default="loopback", description="loopback, or network to open the console to phones"
    )
    port: int = Field(default=7605, ge=1024, le=65_535, description="of the console")
    log_gb: float = Field(
        default=2.0, ge=0.001, description="disk for run logs; the oldest go first"
    )

    @property
    def is_usb(self) -> bool:
        return self.camera.startswith("/dev/")

    def flags(self) -> list[str]:
        """The command-line flags that give this."""
        changed = self.model_dump(exclude_defaults=True)
        return [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]


def metrics_key(token: str) -> str:
    """What Prometheus is given. It reads metrics, and cannot be turned back into the token."""
    return hashlib.sha256(f"metrics {token}".encode()).hexdigest()[:32]

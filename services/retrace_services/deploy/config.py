"""What a deploy needs to know, besides how the robot is wired."""

import os
import re
from collections.abc import Sequence

from pydantic import Field

from retrace.errors import RetraceError
from retrace.files import Record

# Not the paths of DDS profiles: those files, and the interfaces in them, are this machine's.
_INHERITED = ("ROS_DOMAIN_ID", "RMW_IMPLEMENTATION", "ROS_DISCOVERY_SERVER", "ROS_SUPER_CLIENT")
_MIDDLEWARES = ("rmw_fastrtps_cpp", "rmw_cyclonedds_cpp")
_MAX_DOMAIN_ID = 232  # Past it, DDS runs out of UDP ports.


class DeployConfig(Record):
    """Each field is a flag of `retrace deploy`."""

    domain_id: int | None = Field(default=None, description="by default, ROS_DOMAIN_ID here")
    rmw: str | None = Field(default=None, description="by default, RMW_IMPLEMENTATION here")
    discovery_server: str | None = Field(
        default=None, description="by default, ROS_DISCOVERY_SERVER here; '' for none"
    )
    onnxruntime: str = Field(
        default="", description="a Jetson GPU wheel of ONNX Runtime: its file, or its URL"
    )
    base: str = Field(default="", description="a base image; then any JetPack is accepted")
    wait_s: float = Field(
        default=900.0, gt=0, le=86_400, description="for health; TensorRT's first start is slow"
    )

    def variables(self, assignments: Sequence[str] = ()) -> dict[str, str]:
        """The robot's environment: ours, then the flags, then each NAME=VALUE."""
        values = {name: os.environ.get(name, "") for name in _INHERITED}
        flags = (self.domain_id, self.rmw, self.discovery_server)
        values |= {n: str(v) for n, v in zip(_INHERITED, flags, strict=False) if v is not None}
        for assignment in assignments:
            name, equals, value = assignment.partition("=")
            if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name)):
                raise RetraceError(f"--env {assignment!r} sets nothing; write it as NAME=VALUE")
            values[name] = value
        domain, rmw = values["ROS_DOMAIN_ID"] or "0", values["RMW_IMPLEMENTATION"]
        if not (domain.isdecimal() and int(domain) <= _MAX_DOMAIN_ID):
            raise RetraceError(
                f"ROS_DOMAIN_ID is {domain!r}; give the robot's, from 0 to {_MAX_DOMAIN_ID}, "
                "with --domain-id"
            )
        if rmw and rmw not in _MIDDLEWARES:
            raise RetraceError(f"the image has no {rmw!r}; give --rmw {' or '.join(_MIDDLEWARES)}")
        return {name: value for name, value in values.items() if value}

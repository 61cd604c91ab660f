"""The library's values as messages, and back. What comes in is checked."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.navigation.localiser import Fix, Guide
from retrace.navigation.model import Scan, Sight
from retrace.navigation.navigator import State, Step
from retrace.routes import pictures
from retrace_rpc.v1 import places_pb2, robot_pb2

M = TypeVar("M", bound=Message)


def pack(kind: type[M], values: dict[str, Any], *, strict: bool = False) -> M:
    """For flat records with the message's field names. Others are left out, unless `strict`."""
    try:
        return json_format.ParseDict(values, kind(), ignore_unknown_fields=not strict)
    except json_format.ParseError as error:
        raise RetraceError(f"bad {kind.__name__}: {describe(error)}") from None


def unpack(message: Message) -> dict[str, Any]:
    fields = message.ListFields()
    return {field.name: list(value) if field.is_repeated else value for field, value in fields}


def as_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def pack_poses(poses: Array) -> list[robot_pb2.Pose]:
    return [robot_pb2.Pose(x_m=x, y_m=y, yaw_rad=yaw) for x, y, yaw in poses.tolist()]


def unpack_poses(poses: Iterable[robot_pb2.Pose]) -> Array:
    return np.array([(pose.x_m, pose.y_m, pose.yaw_rad) for pose in poses]).reshape(-1, 3)


def fill_picture(picture: robot_pb2.Picture, rgb: Array) -> None:
    """In place, as passing a message to another's constructor would copy the pixels again."""
    picture.height_px, picture.width_px = pictures.checked(rgb).shape[:2]
    picture.rgb = rgb.tobytes()


def unpack_picture(picture: robot_pb2.Picture) -> Array:
    if picture.HasField("file"):
        return pictures.decode(picture.file, "the picture")
    data, shape = picture.rgb, (picture.height_px, picture.width_px, 3)
    if not data or len(data) != shape[0] * shape[1] * 3:
        raise RetraceError(f"the picture has {len(data)} bytes, which is not RGB of shape {shape}")
    return pictures.checked(np.frombuffer(data, np.uint8).reshape(shape))


def pack_step(step: Step) -> robot_pb2.Decision:
    return robot_pb2.Decision(
        state=robot_pb2.State.Value(f"STATE_{step.state.name}"),
        taught_frame=step.taught_frame,
        confidence=step.confidence,
        twist=robot_pb2.Twist(speed_m_s=step.speed_m_s, yaw_rate_rad_s=step.yaw_rate_rad_s),
        waypoints=pack_poses(step.waypoints),
        path=pack_poses(step.path),
        reason=step.reason,
    )


def unpack_step(decision: robot_pb2.Decision) -> Step:
    return Step(
        State[robot_pb2.State.Name(decision.state).removeprefix("STATE_")],
        optional(decision, "taught_frame"),
        decision.confidence,
        decision.twist.speed_m_s,
        decision.twist.yaw_rate_rad_s,
        unpack_poses(decision.waypoints),
        unpack_poses(decision.path),
        decision.reason,
    )


def pack_fix(fix: Fix) -> places_pb2.Fix:
    return places_pb2.Fix(
        taught_frame=fix.taught_frame,
        confidence=fix.confidence,
        remaining_m=fix.remaining_m,
        heading_rad=fix.heading_rad,
        sight=_pack_tensors(fix.sight),
        path=fix.guide and pack_poses(fix.guide.path),
        doubt_m=fix.guide.doubt_m if fix.guide else 0,
        scan=_pack_tensors(fix.guide and fix.guide.scan),
    )


def unpack_fix(fix: places_pb2.Fix) -> Fix:
    sight = Sight(**_unpack_tensors(fix.sight)) if fix.sight else None
    scan = Scan(**_unpack_tensors(fix.scan)) if fix.scan else None
    guide = Guide(unpack_poses(fix.path), fix.doubt_m, scan) if fix.path else None
    taught_frame = optional(fix, "taught_frame")
    return Fix(taught_frame, fix.confidence, fix.remaining_m, sight, guide, fix.heading_rad)


def _pack_tensors(arrays: Sight | Scan | None) -> dict[str, places_pb2.Tensor]:
    return {
        name: places_pb2.Tensor(shape=array.shape, **{array.dtype.name: array.tobytes()})
        for name, array in (arrays._asdict() if arrays else {}).items()
    }


def _unpack_tensors(tensors: Mapping[str, places_pb2.Tensor]) -> dict[str, Array]:
    kinds = {name: tensor.WhichOneof("values") or "int8" for name, tensor in tensors.items()}
    return {
        name: np.frombuffer(getattr(tensor, kinds[name]), kinds[name]).reshape(tensor.shape)
        for name, tensor in tensors.items()
    }

"""Video files, as a player would show them: upright, with square pixels, at their own times."""

import functools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.routes import pictures
from retrace.routes.frames import Reel, Shot
from retrace.routes.skipping import can_skip, decode_sparsely

# Only containers that hold their own pictures. A playlist would have FFmpeg open what it names.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,h264,hevc,yuv4mpegpipe"
END_SLACK_S = 0.3  # How far a whole file may stop short of the length that it states.

log = logging.getLogger(__name__)


def open_video(path: Path, *, sparse: bool = False) -> Reel:
    # Any file with JPEGs inside it passes for Motion JPEG, so that one goes by its name.
    formats = CONTAINERS + ",mjpeg,jpeg_pipe" * (path.suffix.lower() in (".mjpeg", ".mjpg"))
    local_only = {"protocol_whitelist": "file", "format_whitelist": formats}
    try:
        container = av.open(
            f"file:{path.absolute()}", container_options=local_only, metadata_errors="ignore"
        )
    except av.FFmpegError as error:
        if isinstance(error, PermissionError):
            raise
        raise RetraceError(
            f"{path} is truncated, or not a video, a bag or a picture; "
            "copy it again, or convert it to MP4"
        ) from None
    cover_art = av.stream.Disposition.attached_pic
    streams = [
        s for s in container.streams.video if s.codec_context and not s.disposition & cover_art
    ]
    if not streams:
        container.close()
        raise RetraceError(
            f"{path} is truncated, or holds no video that can be decoded; give H.264 or HEVC"
        )
    stream = max(streams, key=lambda each: each.width * each.height)  # Not a preview or depth.
    if not container.duration or container.format.name in ("mpegts", "mpeg", "ogg"):
        log.warning("%s states no length, so a cut in it cannot be seen; check its end", path)
    sparse = sparse and can_skip(container.format.name, stream.codec_context.name)
    return Reel(_shots(path, container, stream, sparse), stream.frames or None)


def _shots(
    path: Path, container: InputContainer, stream: av.VideoStream, sparse: bool
) -> Iterator[Shot]:
    again = _decoded_again(path)

    def skipped(index: int) -> Array:
        return next(shot for at, shot in again if at >= index).picture()

    with container:
        stream.thread_type = "AUTO"
        rate_hz = float(stream.guessed_rate or math.nan)
        packets = _whole(container, stream)
        frames = (
            decode_sparsely(packets, stream)
            if sparse
            else (frame for packet in packets for frame in stream.decode(packet))
        )
        try:
            for index, frame in enumerate(frames):
                if isinstance(frame, float):
                    yield Shot(functools.partial(skipped, index), frame)
                    continue
                if index == 0:
                    display = _Display(frame, float(stream.sample_aspect_ratio or 1), path)
                time_s = index / rate_hz if frame.pts is None else frame.time
                yield Shot(functools.partial(display.picture, frame), time_s)
        except (av.FFmpegError, EOFError) as error:
            cause = getattr(error, "strerror", error)
            raise RetraceError(
                f"{path} is truncated or damaged ({cause}); copy it again, or keep "
                "what is whole with `ffmpeg -i VIDEO whole.mp4`"
            ) from None


def _decoded_again(path: Path) -> Iterator[tuple[int, Shot]]:
    """Opened only if a frame that was skipped is wanted after all."""
    yield from enumerate(open_video(path).shots)


def _whole(container: InputContainer, stream: av.VideoStream) -> Iterator[Any]:
    """Every packet. FFmpeg ends a cut file as quietly as a whole one, so check the end."""
    stated_s = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # Whose duration FFmpeg scales to the bytes that are there.
        stated_s = float(stream.frames * (stream.time_base or 0))
    end_s, packets = 0.0, 0
    for packet in container.demux():  # Of every stream, as the sound may outlast the pictures.
        if packet.is_corrupt:
            raise EOFError(f"data is missing at {end_s:.1f} s")
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            end_s = max(end_s, float((ticks + (packet.duration or 0)) * (packet.time_base or 0)))
        if packet.stream.index == stream.index:
            packets += packet.size > 0
            yield packet
    if end_s < stated_s - END_SLACK_S and not 0 < stream.frames <= packets:
        raise EOFError(f"it ends at {end_s:.1f} s of {stated_s:.1f} s")


class _Display:
    """How stored pixels are shown. The first frame says so for all."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, path: Path) -> None:
        self._pixel_aspect, self._name = pixel_aspect, f"a frame of {path}"
        self._reformatter = VideoReformatter()
        a, b, c, d = 1, 0, 0, 1  # Shown x = a x + c y, and shown y = b x + d y.
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self._transposed = abs(b) > abs(a)
        signs = (b, c) if self._transposed else (d, a)
        self._flipped_axes = [axis for axis, sign in enumerate(signs) if sign < 0]

    def picture(self, frame: av.VideoFrame) -> Array:
        width = round(frame.width * self._pixel_aspect)
        try:
            rgb: Array = self._reformatter.reformat(
                frame, width, frame.height, "rgb24"
            ).to_ndarray()
        except av.FFmpegError as error:
            raise RetraceError(
                f"cannot convert {self._name} ({error.strerror}); save the video as plain H.264"
            ) from None
        if self._transposed:
            rgb = cv2.transpose(rgb)
        for axis in self._flipped_axes:
            rgb = cv2.flip(rgb, axis)
        return pictures.checked(rgb, self._name)

"""Decoding a video for teaching, which looks at few of its frames.

No other frame is built on most B-frames, so those that will not be looked at need no decoding.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

import av

from retrace.routes.keyframes import Pace

AHEAD = 16  # Packets. Neither codec stores a frame further from its turn.


def can_skip(container: str, codec: str) -> bool:
    """Where a packet is one frame, and says when it is shown."""
    return container.startswith(("mov", "matroska")) and codec in ("h264", "hevc")


def decode_sparsely(
    packets: Iterator[Any], stream: av.VideoStream
) -> Iterator[av.VideoFrame | float]:
    """Every frame in order, or its time in seconds in place of one that was skipped."""
    offered: list[int] = []  # A heap. The decoder skips only those that nothing is built on.
    first_pts = math.inf  # A video that was cut may start with packets that give no frame.
    for packet, unwanted in _judged(packets, stream):
        if skip := unwanted and packet.pts > first_pts:
            heapq.heappush(offered, packet.pts)
        stream.codec_context.skip_frame = "NONREF" if skip else "DEFAULT"
        for frame in stream.decode(packet):
            if frame.pts is not None:
                first_pts = min(first_pts, frame.pts)
                passed = _popped(offered, frame.pts)
                yield from (_time_s(pts, stream) for pts in passed if pts < frame.pts)
            yield frame


def _judged(packets: Iterator[Any], stream: av.VideoStream) -> Iterator[tuple[Any, bool]]:
    """Each packet, and whether it is a B-frame that teaching will pass over."""
    packets, leading = itertools.tee(packets)
    pace, unjudged, unwanted = Pace(), list[int](), set[int]()
    judged_pts, latest_pts, rising = -math.inf, -math.inf, True
    for index, packet in enumerate(packets):
        for coming in filter(_is_shown, itertools.islice(leading, 1 if index else AHEAD + 1)):
            heapq.heappush(unjudged, coming.pts)
        if not _is_shown(packet):
            yield packet, False
            continue
        for pts in _popped(unjudged, packet.pts):
            rising, judged_pts = rising and pts > judged_pts, pts  # Other times get mended.
            if not pace.is_due(_time_s(pts, stream)):
                unwanted.add(pts)
        yield packet, rising and packet.pts in unwanted and packet.pts < latest_pts
        unwanted.discard(packet.pts)
        latest_pts = max(latest_pts, packet.pts)


def _is_shown(packet: Any) -> bool:
    return packet.pts is not None and not packet.is_discard


def _popped(heap: list[int], most: int) -> Iterator[int]:
    while heap and heap[0] <= most:
        yield heapq.heappop(heap)


def _time_s(pts: int, stream: av.VideoStream) -> float:
    """Rounded as a decoded frame's is."""
    assert stream.time_base
    return float(pts) * stream.time_base.numerator / stream.time_base.denominator

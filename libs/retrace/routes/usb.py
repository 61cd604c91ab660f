"""A USB camera, through Video4Linux."""

import os
import queue
import threading
import time
from collections.abc import Generator

import cv2

from retrace.errors import RetraceError
from retrace.routes import pictures
from retrace.routes.frames import Frame

SIZE_PX = (1280, 720)  # The driver picks its nearest. In 4:3 modes many cameras lose their sides.
SILENCE_S = 5.0  # Long enough for a camera to start.


def usb_frames(device: str) -> Generator[Frame, None, None]:
    """Yield for ever the next frame that the camera takes, however slowly they are asked for."""
    capture = _open(device)
    wanted, closed = threading.Event(), threading.Event()
    taken: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()

    def drain() -> None:
        # Frames left in the driver's queue would come out stale, so all are taken as they come.
        try:
            while not closed.is_set() and capture.grab():
                time_s = time.time()
                if wanted.is_set():
                    decoded, bgr = capture.retrieve()
                    if decoded:  # Cameras send a broken JPEG now and then.
                        wanted.clear()
                        taken.put(Frame(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), time_s))
        finally:
            capture.release()
            taken.put(None)

    thread = threading.Thread(target=drain, name="usb-camera", daemon=True)
    thread.start()
    try:
        while True:
            wanted.set()
            try:
                frame = taken.get(timeout=SILENCE_S)
            except queue.Empty:
                frame = None
            if frame is None:
                raise RetraceError(
                    f"the camera {device} stopped sending pictures; check its cable and power"
                )
            pictures.checked(frame.rgb, f"the picture from {device}")
            yield frame
    finally:
        closed.set()
        thread.join(1)  # So that the device is free to open again.


def _open(device: str) -> cv2.VideoCapture:
    if not os.path.exists(device):
        raise RetraceError(f"there is no camera {device}; plug it in, and see `ls /dev/video*`")
    if not os.access(device, os.R_OK | os.W_OK):
        raise RetraceError(
            f"no permission to use {device}; run `sudo usermod -aG video $USER` and log in again"
        )
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
    if not capture.isOpened():
        raise RetraceError(
            f"cannot open {device} as a camera; close any program that uses it, or try another "
            "of `ls /dev/video*`, as half of them carry no pictures"
        )
    # Uncompressed, USB 2 carries only a few such frames a second.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, SIZE_PX[0])
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, SIZE_PX[1])
    return capture

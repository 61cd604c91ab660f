"""Teaching on the robot, from frames as they come."""

import math
import queue
import threading
from contextlib import suppress
from pathlib import Path

from retrace.errors import RetraceError
from retrace.files import make_folder, refuse_existing
from retrace.routes.frames import Frame
from retrace.routes.route import teach


class Lesson:
    def __init__(self, path: Path, hfov_deg: float | None) -> None:
        refuse_existing(path)
        make_folder(path.parent)
        self._last_s, self._gap_s = math.inf, 0.0
        self._queue: queue.Queue[Frame | None] = queue.Queue(20)
        self._outcome = "stopped", "teaching failed; see the program's output"
        self._thread = threading.Thread(target=self._teach, args=(path, hfov_deg), daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return not self._thread.is_alive()

    def see(self, frame: Frame) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(frame)
            self._gap_s, self._last_s = max(self._gap_s, frame.time_s - self._last_s), frame.time_s

    def finish(self) -> tuple[str, str]:
        """Save the route. Returns a state and its reason."""
        while self._thread.is_alive():
            with suppress(queue.Full):
                self._queue.put(None, timeout=0.1)
                self._thread.join()
        return self._outcome

    def _teach(self, path: Path, hfov_deg: float | None) -> None:
        try:
            route = teach(iter(self._queue.get, None), hfov_deg)
            route.save(path)
            told = f"saved {path.stem}, with {len(route)} keyframes"
            if self._gap_s > 1:
                told += f"; but no picture came for {self._gap_s:.0f} s, so it may have a hole"
            self._outcome = "idle", told
        except RetraceError as error:
            self._outcome = "stopped", str(error)

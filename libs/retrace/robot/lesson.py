"""Teaching on the robot, from frames as they come."""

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
        self.name, self.frames = path.stem, 0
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
            self.frames += 1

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
            self._outcome = "idle", f"saved {self.name}, with {len(route)} keyframes"
        except RetraceError as error:
            self._outcome = "stopped", str(error)

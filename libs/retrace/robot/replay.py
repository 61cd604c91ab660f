"""Running a navigator over a recording, open loop: what would it have said at each frame?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.navigation.navigator import Navigator, Step
from retrace.robot.drives import Drive, is_drive_log, read_log
from retrace.routes.recordings import Source, open_recording
from retrace.routes.route import Route

ASKED = ("robot", "hfov_deg", "start_frame", "goal_frame", "reverse")


class Moment(NamedTuple):
    step: Step
    time_s: float
    rgb: Array | None  # None where a run missed a frame.
    logged: dict[str, Any]  # What the run itself did, if this is a run log.


class Replay:
    """Iterate over it once. `options` are the Navigator's; a run log brings its own."""

    def __init__(
        self,
        route: Route,
        recording: Source,
        *,
        topic: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        self.drive: Drive | None = None
        if is_drive_log(recording):
            self._records = read_log(Path(str(recording)))
            kind, self.drive = next(self._records, ("", None))
            if kind != "drive" or self.drive is None:
                raise RetraceError(f"{recording} ends before its run began; choose another log")
            options = {name: getattr(self.drive, name) for name in ASKED} | options
            self._frames = self._logged_frames(progress)
        else:
            frames, hfov_deg = open_recording(recording, topic=topic, progress=progress)
            options = {"hfov_deg": hfov_deg, "open_loop": True} | options
            self._frames = ((rgb, time_s, {}) for rgb, time_s in frames)
        self.navigator = Navigator(route, progress=progress, **options)

    def __iter__(self) -> Iterator[Moment]:
        for rgb, time_s, logged in self._frames:
            if rgb is None:
                step = self.navigator.miss(logged["reason"])
            else:
                step = self.navigator.step(rgb, time_s)
            yield Moment(step, time_s, rgb, logged)

    def _logged_frames(
        self, progress: bool
    ) -> Iterator[tuple[Array | None, float, dict[str, Any]]]:
        rgb = None
        for kind, values in tqdm(self._records, "messages", delay=1, disable=not progress):
            if kind == "drive":
                self.drive = values
            elif kind == "camera":
                rgb = values
            elif kind == "step":
                yield None if values["missed"] else rgb, values["time_s"], values


def replay(route: Route, recording: Source, **options: Any) -> list[Step]:
    """One step for every frame. `options` are the Navigator's, and `topic` for a bag."""
    return [moment.step for moment in Replay(route, recording, **options) if moment.rgb is not None]

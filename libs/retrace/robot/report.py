"""A replay's report: one HTML file that says where a run went wrong, and at which stage."""

import html
import itertools
from dataclasses import dataclass
from typing import Any

from retrace.geometry import Array
from retrace.navigation.navigator import COMMAND_TTL_S, State, Step
from retrace.robot.gate import COMMAND_LIFE_S
from retrace.robot.replay import Moment, Replay
from retrace.routes import pictures
from retrace.routes.route import Route

SAME_WITHIN = 1e-6
MAX_SHOWN, MAX_DOTS = 40, 3000
# By state: its colour, the stage at fault, and what to try.
STATES = {
    State.FOLLOWING: ("#1a7f37", "", ""),
    State.SEARCHING: ("#bf8700", "localiser", "Compare the two pictures: lens, light or place."),
    State.BLOCKED: ("#8250df", "lookout", "Clear the way, or teach the route again."),
    State.LOST: ("#cf222e", "localiser", "Put the robot on the route, or teach it again."),
    State.NO_CAMERA: ("#57606a", "camera", "Run `retrace doctor`."),
    State.ARRIVED: ("#0969da", "", ""),
}
PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Retrace replay</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>body {{ font: 15px/1.4 system-ui, sans-serif; max-width: 1000px; margin: 1.5rem auto;
padding: 0 1rem }} td, th {{ padding: .3rem .6rem; text-align: left; vertical-align: top }}
img {{ width: 240px }} svg {{ width: 100%; font-size: 13px }}</style>
<h1>{verdict}</h1><p>{detail}</p>{plot}
<h2>Where it was not following</h2>
<table><tr><th>Time<th>Stage<th>What happened<th>Live<th>Last matched keyframe</tr>{rows}</table>
</html>"""


@dataclass
class Trouble:
    stage: str
    reason: str
    advice: str
    start_s: float
    end_s: float
    pictures: tuple[str, ...]


class Findings:
    """Runs the replay, and keeps of its pictures only those that the report shows."""

    def __init__(self, replay: Replay, route: Route) -> None:
        self.steps: list[Step] = []  # One for each frame.
        self._line: list[tuple[float, Step]] = []
        self._troubles: list[Trouble] = []
        self._route, self._differing, self._last = route, 0, ("", "")
        self._rgb: Array | None = None
        self._taught_frame: int | None = None
        self._began_s: float | None = None
        for moment in replay:
            self._add(moment)
        self._drive, self._model = replay.drive, replay.navigator.model_id

    def summary(self) -> dict[str, Any]:
        """How it ended, and the stage at fault. For a run log, also whether the replay agrees."""
        last = self._line[-1][1] if self._line else Step(State.NO_CAMERA, None, 0.0)
        state, reason = (
            (self._drive.state, self._drive.reason)
            if self._drive
            else (last.state.value, last.reason)
        )
        stage = self._last[0]
        if state == "arrived":
            stage = ""
        elif self._drive and not stage and "bump" in reason:
            stage = "policy"  # It saw well and knew its place, and steered into something.
        values: dict[str, Any] = {"state": state, "reason": reason, "failed_stage": stage or None}
        return values | ({"same_commands": not self._differing} if self._drive else {})

    def page(self) -> str:
        summary, details = self.summary(), []
        verdict = f"Ended {summary['state']}" + f": {summary['reason']}" * bool(summary["reason"])
        if stage := summary["failed_stage"]:
            details.append(f"The stage that failed: {stage}.")
        if self._drive:
            details.append(self.agreement())
        rows = [
            f"<tr><td>{each.start_s:.1f} to {each.end_s:.1f} s<td><b>{each.stage}</b>"
            f"<td>{html.escape(each.reason)}. {html.escape(each.advice)}"
            + "".join(f'<td><img alt="" src="{url}">' if url else "<td>" for url in each.pictures)
            for each in self._troubles
        ]
        return PAGE.format(
            verdict=html.escape(verdict),
            detail=html.escape(" ".join(details)),
            plot=self._plot(),
            rows="\n".join(rows) or "<tr><td>Nowhere.",
        )

    def agreement(self) -> str:
        if not self._differing or self._drive is None:
            return "The replay gives the same commands as the run."
        causes = {
            "the route is another": self._drive.route_id != self._route.id,
            "the model is another": self._drive.model != self._model,
            "this log begins partway through its run": self._drive.part > 0,
            "the options differ, or the processor does": True,
        }
        cause = next(text for text, holds in causes.items() if holds)
        return f"The replay differs from the run at {self._differing} steps, as {cause}."

    def _add(self, moment: Moment) -> None:
        step, logged = moment.step, moment.logged
        if moment.rgb is not None:
            self.steps.append(step)
            self._rgb = moment.rgb
        if logged:  # The report is of what the robot did, whatever the replay makes of it.
            keys = ("speed_m_s", "yaw_rate_rad_s")
            self._differing += any(abs(getattr(step, k) - logged[k]) > SAME_WITHIN for k in keys)
            state, frame = State(logged["state"]), logged.get("taught_frame")
            step = Step(state, frame, logged["confidence"], reason=logged["reason"])
        self._began_s = moment.time_s if self._began_s is None else self._began_s
        time_s = moment.time_s - self._began_s
        gap_s = time_s - self._line[-1][0] if self._line else 0.0
        self._line.append((time_s, step))
        if step.state is State.FOLLOWING:
            self._taught_frame = step.taught_frame
        stage, advice, reason = *STATES[step.state][1:], step.reason
        if logged.get("stage") == "outside":
            stage, advice = "outside", "Something else held the robot."
        elif logged.get("stage") == "computer" or logged.get("tick_s", 0) > COMMAND_TTL_S / 2:
            stage, advice = "computer", "Run `retrace doctor`."
            reason = reason or "a tick was too slow"
        elif logged and not stage and gap_s + logged["age_s"] + logged["tick_s"] > COMMAND_LIFE_S:
            stage, reason = "camera", "the last command expired before this frame's was ready"
        if stage and (stage, reason) != self._last:
            # The first troubles and the last are the ones that explain a run.
            del self._troubles[MAX_SHOWN // 2 : len(self._troubles) - MAX_SHOWN // 2 + 1]
            self._troubles.append(Trouble(stage, reason, advice, time_s, time_s, self._pictures()))
        elif stage:
            self._troubles[-1].end_s = time_s
        self._last = stage, reason

    def _pictures(self) -> tuple[str, ...]:
        frame = self._taught_frame
        keyframe = None if frame is None else self._route.picture(self._route.keyframe_at(frame))
        return tuple(
            "" if rgb is None else pictures.data_url(rgb, 240) for rgb in (self._rgb, keyframe)
        )

    def _plot(self) -> str:
        """The taught frame against time. A good run is a rising green line."""
        seconds = max((time_s for time_s, _ in self._line), default=0) or 1
        marks = [
            f'<text x="{330 + 100 * column}" y="14" fill="{colour}">{state}</text>'
            for column, (state, (colour, *_)) in enumerate(STATES.items())
        ]
        for time_s, step in itertools.islice(self._line, 0, None, 1 + len(self._line) // MAX_DOTS):
            x, fill = 70 + 850 * time_s / seconds, f'fill="{STATES[step.state][0]}"'
            marks.append(f'<rect x="{x - 2:.1f}" y="340" width="5" height="14" {fill}/>')
            if step.taught_frame is not None:
                y = 326 - 290 * step.taught_frame / max(1, self._route.frames - 1)
                marks.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" {fill}/>')
        labels = [(0, 14, "taught frame"), (20, 40, self._route.frames - 1), (20, 330, 0)]
        labels += [(20, 352, "state"), (66, 374, "0"), (880, 374, f"{seconds:.0f} s")]
        marks += [f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in labels]
        frame = '<rect x="62" y="28" width="866" height="306" fill="none" stroke="grey"/>'
        return f'<svg viewBox="0 0 940 380" role="img">{frame}{"".join(marks)}</svg>'

"""The report: one HTML file that needs nothing else, with failures first."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from retrace.evaluation.suite import Evaluation, Result
from retrace.evaluation.trial import Film
from retrace.files import write_text
from retrace.geometry import Array, length_m
from retrace.routes import pictures

MAX_PLANS = 300
FILM_WIDTH_PX = 480


def write_report(evaluation: Evaluation, summary: dict[str, Any], path: Path) -> None:
    results = sorted(evaluation.results, key=lambda result: result.trial.outcome == "success")
    filmed = [result for result in results if result.trial.film]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retrace.evaluation", ""), autoescape=True
    )
    page = environment.get_template("report.html.jinja").render(
        summary=summary,
        rules=evaluation.rules,
        filmed=[_card(result) for result in filmed],
        films=[
            _film(result.trial.film, result.trial.driven_poses)
            for result in filmed
            if result.trial.film
        ],
        cards=[_card(result) for result in results[:MAX_PLANS]],
    )
    write_text(path, page)


def _card(result: Result) -> dict[str, Any]:
    trial = result.trial
    return {
        "title": f"Route {result.index}, {result.scene}, {result.scenario}",
        "outcome": trial.outcome,
        "length_m": length_m(trial.taught_poses),
        "stop_error_m": trial.stop_error_m,
        "plan": result.plan,
        "floor": f"data:image/png;base64,{base64.b64encode(result.plan.png).decode()}",
        "taught": _rounded(trial.taught_poses[:, :2]),
        "driven": _rounded(trial.driven_poses[:, :2]),
    }


def _film(film: Film, poses: Array) -> dict[str, Any]:
    matched = [
        None if step.taught_frame is None else film.route.keyframe_at(step.taught_frame)
        for step in film.steps
    ]
    return {
        "keyframes": {k: _picture(film.route.jpegs[k]) for k in set(matched) if k is not None},
        "frames": [
            {
                "live": _picture(jpeg),
                "keyframe": keyframe,
                "pose": _rounded(pose),
                "waypoints": _rounded(step.waypoints),
                "caption": f"{step.state}, confidence {step.confidence:.2f}, "
                f"{step.speed_m_s:.2f} m/s, {step.yaw_rate_rad_s:+.2f} rad/s {step.reason}",
            }
            for jpeg, step, keyframe, pose in zip(
                film.jpegs, film.steps, matched, poses, strict=False
            )
        ],
    }


def _picture(jpeg: bytes) -> str:
    return pictures.data_url(pictures.decode(jpeg), FILM_WIDTH_PX)


def _rounded(values: Array) -> Any:
    return values.astype(float).round(3).tolist()

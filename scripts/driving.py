"""The README's film of one repeat: python scripts/driving.py docs/driving.webp [--seed K]"""

import argparse

import cv2
import numpy as np
from PIL import Image

from retrace.evaluation.suite import plan_jobs, run_job
from retrace.evaluation.trial import Rules
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.sim.scene import Camera

WIDTH_PX, HEIGHT_PX = 352, 198
SPEED_UP, EVERY = 6, 2
TAUGHT_RGB, DRIVEN_RGB = (40, 110, 220), (230, 90, 20)


def captioned(rgb, text):
    panel = np.pad(rgb, ((24, 0), (0, 4), (0, 0)), constant_values=255)
    return cv2.putText(
        panel, text, (2, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA
    )


def plan_view(result, driven):
    plan = result.plan
    floor = pictures.resized(pictures.decode(plan.png), HEIGHT_PX, HEIGHT_PX)
    for poses, colour in ((result.trial.taught_poses, TAUGHT_RGB), (driven, DRIVEN_RGB)):
        points = np.rint((poses[:, :2] - plan.origin_m) / plan.side_m * HEIGHT_PX).astype(np.int32)
        cv2.polylines(floor, [points], False, colour, 2, cv2.LINE_AA)
    return cv2.circle(floor, points[-1].tolist(), 4, DRIVEN_RGB, -1, cv2.LINE_AA)[::-1]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=3)
    options = parser.parse_args()
    rules = Rules(camera=Camera(width_px=WIDTH_PX, height_px=HEIGHT_PX))
    (job,) = plan_jobs(routes=1, seed=options.seed, suite="crate", rules=rules)
    (result,) = run_job(None, job)
    film, frames = result.trial.film, []
    for index, (jpeg, step) in enumerate(zip(film.jpegs, film.steps, strict=True)):
        taught = film.route.picture(film.route.keyframe_at(step.taught_frame or 0))
        panels = (
            captioned(taught, "Taught once"),
            captioned(pictures.decode(jpeg), f"Now: {step.reason or step.state}".split(";")[0]),
            captioned(plan_view(result, result.trial.driven_poses[: index + 1]), "From above"),
        )
        frames.append(Image.fromarray(np.hstack(panels)))
    frames = frames[::-EVERY][::-1]  # So that the last is kept.
    durations_ms = [round(1000 * EVERY * FRAME_PERIOD_S / SPEED_UP)] * (len(frames) - 1) + [1500]
    frames[0].save(
        options.out, save_all=True, append_images=frames[1:], duration=durations_ms, quality=35
    )
    print(result.trial.outcome, f"in {len(frames)} frames")


if __name__ == "__main__":
    main()

"""The Gardens Point walks: python scripts/photographs.py FOLDER [--model M] [--design]

Frame i of one walk shows the same place as frame i of the others. Figures are for frames 100 to
199. With --design they are for frames 0 to 99, which design choices may look at.
"""

import argparse
import itertools
from pathlib import Path

import retrace
from retrace.navigation.localiser import Localiser
from retrace.navigation.survey import Survey
from retrace.routes.recordings import read_frames

LEFT, RIGHT, NIGHT = "day_left", "day_right", "night_right"
RUN_UP = 3


def placed(taught, live, frames, model):
    steps = retrace.replay(retrace.teach(taught), live, model=model)
    hits = sum(steps[i].taught_frame in range(i - 2, i + 3) for i in frames)
    following = sum(steps[i].state == "following" for i in frames)
    return f"within 2 frames on {hits} of {len(frames)}, and following on {following}"


def cropped(rgb, right):
    """Three quarters of the width, as a camera sees it that has turned `right` eighths."""
    eighth = rgb.shape[1] // 8
    return rgb[:, (1 + right) * eighth : (7 + right) * eighth]


def turned(taught, live, frames, model):
    """After a few straight frames it is shown one turned to a side, and should turn back."""
    survey, turns = Survey(retrace.teach(cropped(rgb, 0) for rgb in taught), model), []
    for frame, right in itertools.product(frames, (-1, 1)):
        if RUN_UP <= frame < len(live) - RUN_UP:  # Close to the goal it stops turning.
            navigator = retrace.Navigator(Localiser(survey, frame - RUN_UP), model=model)
            for index in range(frame - RUN_UP, frame + 1):
                step = navigator.step(cropped(live[index], right * (index == frame)), index / 4)
            turns.append(step.yaw_rate_rad_s * right > 0)
    return f"turns the right way on {sum(turns)} of {len(turns)}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--design", action="store_true")
    options = parser.parse_args()
    frames, model = range(100) if options.design else range(100, 200), retrace.Model(options.model)
    walks = {n: list(read_frames(options.folder / n))[: frames.stop] for n in (LEFT, RIGHT, NIGHT)}
    for taught, live in ((LEFT, RIGHT), (RIGHT, NIGHT), (LEFT, NIGHT)):
        print(f"{taught} to {live}:", placed(walks[taught], walks[live], frames, model))
    for taught, live in ((RIGHT, RIGHT), (RIGHT, NIGHT), (LEFT, NIGHT)):
        print(f"{taught} to {live}:", turned(walks[taught], walks[live], frames, model))
    # The wrong place: one end of a walk is taught, and the other end replayed.
    ends = slice(0, frames.stop // 2 - 10), slice(frames.stop // 2 + 10, None)
    moved = [
        step.speed_m_s > 0
        for taught, live in itertools.product(walks.values(), repeat=2)
        for here, there in (ends, ends[::-1])
        for step in retrace.replay(retrace.teach(taught[here]), live[there], model=model)
    ]
    print(f"wrong place: forward speed on {sum(moved)} of {len(moved)} frames")


if __name__ == "__main__":
    main()

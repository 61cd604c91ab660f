"""Localisation on the Gardens Point walks: python scripts/photographs.py FOLDER [MODEL]

Frame i of one walk shows the same place as frame i of the others.
"""

import sys
from pathlib import Path

import retrace
from retrace.routes.recordings import read_frames

LEFT, RIGHT, NIGHT = "day_left", "day_right", "night_right"


def main(folder: Path, model: str = "default") -> None:
    walks = {name: list(read_frames(folder / name)) for name in (LEFT, RIGHT, NIGHT)}
    for taught, live in ((LEFT, RIGHT), (RIGHT, NIGHT), (LEFT, NIGHT)):
        steps = retrace.replay(retrace.teach(walks[taught]), walks[live], model=model)
        frames = [step.taught_frame for step in steps]
        hits = [frame is not None and abs(frame - i) <= 2 for i, frame in enumerate(frames)]
        following = sum(step.state == "following" for step in steps)
        print(
            f"{taught} to {live}: within 2 frames {sum(hits[:100])} of the first 100 and "
            f"{sum(hits[100:])} of the last 100; following on {following} of 200"
        )
    # The wrong place: one part of the walk is taught, and another part replayed.
    parts = slice(0, 90), slice(110, 200)
    moved = [
        step.speed_m_s > 0
        for taught in walks.values()
        for live in walks.values()
        for here, there in (parts, parts[::-1])
        for step in retrace.replay(retrace.teach(taught[here]), live[there], model=model)
    ]
    print(f"wrong place: forward speed on {sum(moved)} of {len(moved)} frames")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:3])

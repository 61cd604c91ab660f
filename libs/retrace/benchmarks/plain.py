"""Teaching by the plain use of PyAV, rosbags and Pillow: `python plain.py SOURCE OUT`.

It decodes every frame, and keeps five a second, as the FAINT authors' topomap does by default.
It imports nothing of ours, so that as a command it does not pay for our start-up.
"""

import io
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

GAP_S, WIDTH_PX, QUALITY = 0.19, 640, 88


def teach(source: Path, out: Path) -> None:
    is_bag = (source / "metadata.yaml").exists()
    frames = _video if source.is_file() else _bag if is_bag else _folder
    with zipfile.ZipFile(out, "w") as file:
        due_s = 0.0
        for index, (rgb, time_s) in enumerate(frames(source)):
            if time_s >= due_s:
                due_s, image = time_s + GAP_S, Image.fromarray(rgb)
                image.thumbnail((WIDTH_PX, image.height), Image.Resampling.BILINEAR)
                image.save(jpeg := io.BytesIO(), "JPEG", quality=QUALITY)
                file.writestr(f"{index}.jpg", jpeg.getvalue())


def _video(path: Path) -> Iterator[tuple[Any, float]]:
    import av

    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24"), frame.time


def _bag(path: Path) -> Iterator[tuple[Any, float]]:
    from rosbags.highlevel import AnyReader

    with AnyReader([path]) as reader:
        for connection, time_ns, data in reader.messages():
            message: Any = reader.deserialize(data, connection.msgtype)
            yield np.asarray(Image.open(io.BytesIO(message.data))), time_ns / 1e9


def _folder(path: Path) -> Iterator[tuple[Any, float]]:
    for index, picture in enumerate(sorted(path.iterdir())):
        yield np.asarray(Image.open(picture)), index / 4


if __name__ == "__main__":
    teach(*map(Path, sys.argv[1:3]))

"""dataset.json: what the GNM layout does not say, in the datasets that we write."""

import math
import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from retrace.errors import ExistsError, RetraceError
from retrace.files import Header, make_folder, write_text

HEADER_FILE = "dataset.json"
SAME_LENS_DEG = 2.0  # Two calibrations of one camera differ a little.


class DatasetHeader(Header):
    hfov_deg: Annotated[float, Field(ge=10, le=360)] | None = None
    simulated: bool = False

    def __str__(self) -> str:
        lens = f"a {self.hfov_deg:.0f} degree" if self.hfov_deg else "an unknown"
        return f"{'simulated' if self.simulated else 'real'} drives with {lens} lens"


def read_header(dataset: Path) -> DatasetHeader | None:
    path = dataset / HEADER_FILE
    return DatasetHeader.read(path) if os.path.isfile(path) else None


def refuse_foreign(dataset: Path) -> None:
    """Pass only a new folder, an empty one, or a dataset of ours."""
    taken = dataset.is_file() or any(dataset.glob("[!.]*"))
    if taken and read_header(dataset) is None:
        raise ExistsError(
            f"{dataset} already exists and has no {HEADER_FILE}; name a new or empty folder, or "
            "a dataset that Retrace wrote"
        )


def open_for_adding(dataset: Path, header: DatasetHeader) -> None:
    """Start a dataset, or make sure that the one there holds drives of the same kind."""
    refuse_foreign(dataset)
    make_folder(dataset)
    if (held := read_header(dataset)) is None:
        write_text(dataset / HEADER_FILE, header.model_dump_json(indent=2) + "\n")
    elif held.simulated != header.simulated or not math.isclose(
        held.hfov_deg or 0, header.hfov_deg or 0, abs_tol=SAME_LENS_DEG
    ):
        raise RetraceError(
            f"{dataset} holds {held}, and these are {header}; give --out another folder, or if "
            f"the camera is the same, make --hfov and hfov_deg in {HEADER_FILE} agree"
        )

"""From a recording to a route file."""

from pathlib import Path

from retrace.benchmarks import plain
from retrace.benchmarks.measure import Job, Reading, median_s
from retrace.routes.route import teach


def ours_s(job: Job, source: Path) -> Reading:
    return Reading(median_s(lambda: teach(source).save(job.folder / "a.route", overwrite=True)))


def plain_s(job: Job, source: Path) -> Reading:
    return Reading(median_s(lambda: plain.teach(source, job.folder / "a.zip")))

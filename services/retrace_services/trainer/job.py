"""One run: an adaptation, or queued DAgger, alone or as one process of torchrun.

`python -m retrace_services.trainer.job FOLDER` does a run of the trainer service, and ends with it.
`python -m retrace_services.trainer.job FOLDER RECIPE [CONFIG]` stands alone, as across machines.
"""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from retrace.errors import RetraceError
from retrace.files import write_text
from retrace.training.log import Progress
from retrace.training.recipes import Recipe, load_recipe
from retrace_rpc.clients.registry import RegistryClient
from retrace_rpc.queued import QueuedHost
from retrace_rpc.server import note, start_logging
from retrace_rpc.settings import Settings
from retrace_rpc.status import patiently
from retrace_services.trainer.adaptation import adapt
from retrace_services.trainer.runs import RECORD_FILE, RUN_FOLDER, STATUS_FILE, JobStatus, RunRecord

REPORT_S = 0.5


class _Reporter:
    def __init__(self, path: Path) -> None:
        self._path, self._status = path, JobStatus()

    def progress(self, progress: Progress) -> None:
        if progress.done in (0, progress.total):
            note("progress", **progress.model_dump())
        elif time.time() - self._status.time_s < REPORT_S:
            return
        latest = {} if progress.loss is None else {progress.stage: progress.loss}
        self.write(progress=progress, losses=self._status.losses | latest)

    def write(self, **changes: Any) -> None:
        self._status = self._status.model_copy(update=changes | {"time_s": time.time()})
        write_text(self._path, self._status.model_dump_json())


def main(folder: Path, name: str | None = None, config: Path | None = None) -> int:
    start_logging()
    if name is None:
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    reporter, path = _Reporter(folder / STATUS_FILE), folder / RECORD_FILE
    try:
        settings = Settings.from_environment()
        if name:
            _train(load_recipe(name, config), folder, settings, reporter)
        elif (record := RunRecord.read(path)).recipe:
            _train(record.recipe, folder, settings, reporter)
        elif record.adaptation:
            result = adapt(record.adaptation, folder / RUN_FOLDER, settings, reporter.progress)
            reporter.write(model=result)
    except RetraceError as error:
        note("run failed", reason=str(error))
        reporter.write(reason=str(error))
        return 2
    return 0


def _train(recipe: Recipe, folder: Path, settings: Settings, reporter: _Reporter) -> None:
    from retrace.training.dagger import train  # After the watch has begun, as torch loads slowly.

    host = QueuedHost(settings, folder.name, recipe.model_dump(), reporter.progress)
    trained = train(recipe, folder / RUN_FOLDER, host)
    if os.environ.get("RANK", "0") == "0":
        registry = RegistryClient(settings)
        version = patiently(registry.push, trained.model).id
        patiently(registry.tag, "latest", version)
        reporter.write(model=version)


def _exit_when_input_closes() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:3], *map(Path, sys.argv[3:4])))  # type: ignore[arg-type]

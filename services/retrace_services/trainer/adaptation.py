"""An adaptation as a run of the trainer."""

import json
from collections.abc import Callable
from pathlib import Path

from retrace.errors import RetraceError, describe
from retrace.mapping.folder import CORRECTOR_FILE, REPORT_FILE, RESULTS_FILE
from retrace.mapping.recipes import AdaptRecipe
from retrace.registry import adaptations
from retrace.registry.store import Store
from retrace.training.log import Progress
from retrace_rpc.settings import Settings
from retrace_rpc.status import patiently
from retrace_rpc.wire_trials import in_scene_folder


def from_client(text: str) -> AdaptRecipe:
    try:
        recipe = AdaptRecipe(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise RetraceError(f"give the settings as a JSON object ({describe(error)})") from None
    if recipe.pretrained or recipe.pointnav:
        raise RetraceError("a remote run takes no paths; drop --pretrained and --pointnav")
    return recipe


def adapt(
    recipe: AdaptRecipe, folder: Path, settings: Settings, report: Callable[[Progress], None]
) -> str:
    """Return the id of its result in the registry."""
    from retrace.mapping.protocols import run_protocol  # The service itself loads no torch.

    scenes = {
        key: tuple(str(in_scene_folder(name, settings.scenes)) for name in getattr(recipe, key))
        for key in ("scene", "training_scene")
    }
    run_protocol(
        recipe.model_copy(update=scenes),
        folder,
        lambda progress: report(Progress(round=1, rounds=1, **progress.model_dump())),
    )
    paths = [folder / name for name in (CORRECTOR_FILE, REPORT_FILE, RESULTS_FILE)]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    return patiently(adaptations.add, Store(settings.store_url), files, recipe.model_dump())

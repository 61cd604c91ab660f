"""Building the robot's image on the robot, from this clone."""

import sys
import tarfile
import tempfile
from pathlib import Path

from docker.utils import exclude_paths

from retrace.errors import RetraceError, describe
from retrace_services.deploy.config import DeployConfig
from retrace_services.deploy.engine import Engine

IMAGE = "retrace-robot"
_ROOT = Path(__file__).parents[3]
_DOCKERFILE = "deploy/Dockerfile.jetson"


def build(engine: Engine, config: DeployConfig) -> None:
    if not (_ROOT / _DOCKERFILE).exists():
        raise RetraceError("this needs the files of a clone; run `./just deploy HOST` in one")
    arguments = {"BASE": config.base, "ONNXRUNTIME": config.onnxruntime}
    ignored = (_ROOT / ".dockerignore").read_text().split()
    files = {name: _ROOT / name for name in sorted(exclude_paths(str(_ROOT), ignored, _DOCKERFILE))}
    if config.onnxruntime.endswith(".whl") and "://" not in config.onnxruntime:
        wheel = Path(config.onnxruntime).expanduser()
        files[wheel.name], arguments["ONNXRUNTIME"] = wheel.resolve(), f"./{wheel.name}"
    with tempfile.TemporaryFile() as context:
        try:
            with tarfile.open(fileobj=context, mode="w") as archive:
                for name, path in files.items():
                    archive.add(path, name, recursive=False)
        except OSError as error:
            raise RetraceError(
                f"cannot send {error.filename} ({describe(error)}); check the path"
            ) from None
        context.seek(0)
        events = engine.build(
            fileobj=context,
            custom_context=True,
            dockerfile=_DOCKERFILE,
            tag=IMAGE,
            labels={IMAGE: "1"},
            buildargs={name: value for name, value in arguments.items() if value},
            network_mode="host",  # Docker 28's bridge needs modules that JetPack 6's kernel lacks.
            use_config_proxy=False,
            forcerm=True,
            decode=True,
        )
        built = False
        for event in events:
            if failure := event.get("errorDetail", {}).get("message") or event.get("error"):
                raise RetraceError(
                    f"the image did not build ({failure.strip()}), and nothing has changed; "
                    "see the lines above, and check the robot's internet access and free disk"
                )
            if "status" in event and not event.get("progressDetail"):  # A layer, not each block.
                print(event.get("id", ""), event["status"], file=sys.stderr)
            print(event.get("stream", ""), end="", file=sys.stderr, flush=True)
            built |= "ID" in event.get("aux", {})
    if not built:  # The tag would still name the last build.
        raise RetraceError("the build was cut short, and nothing has changed; deploy again")


def prune(engine: Engine) -> None:
    """Delete our earlier builds that no container uses."""
    engine.prune_images({"dangling": True, "label": IMAGE})

"""`retrace train`."""

import argparse
import secrets
import sys
from contextlib import closing
from pathlib import Path

from retrace.errors import StateError
from retrace.files import refuse_full_folder, write_text
from retrace.training.log import LOG_FILE, REMOTE_NAME_FILE, Progress, ProgressBars, RunLog
from retrace.training.recipes import RECIPES, Recipe, load_recipe
from retrace_cli.output import Commands, Output, add_record_options, record_values


def add_commands(commands: Commands) -> None:
    train = commands.add_parser("train")
    train.add_argument("recipe", help=", ".join(RECIPES))
    train.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    train.add_argument("--config", type=Path, metavar="FILE", help="TOML that changes the recipe")
    train.add_argument(
        "--remote", action="store_true", help="on the services that `./just up` starts"
    )
    title = "settings, which win over the recipe and the config"
    add_record_options(train, Recipe, title, defaults=False)
    train.set_defaults(run=_train)


def _train(options: argparse.Namespace) -> Output:
    recipe = load_recipe(options.recipe, options.config, **record_values(options, Recipe))
    model, log = (_train_remotely if options.remote else _train_here)(recipe, Path(options.out))
    samples, seconds = log.rounds[-1].samples, log.seconds
    return Output(
        {"model": str(model), "rounds": len(log.rounds), "samples": samples, "seconds": seconds},
        f"Trained on {samples:,} samples in {seconds:.0f} s. Use it with --model {model}",
    )


def _train_here(recipe: Recipe, out: Path) -> tuple[Path, RunLog]:
    from retrace.training.dagger import train
    from retrace.training.host import LocalHost

    with closing(LocalHost(recipe.workers, progress=True)) as host:
        trained = train(recipe, out, host)
    return trained.model, trained.log


def _train_remotely(recipe: Recipe, out: Path) -> tuple[Path, RunLog]:
    """The folder remembers the run's name, so the same command again joins or resumes it."""
    from retrace_rpc import wire
    from retrace_rpc.clients.registry import RegistryClient
    from retrace_rpc.clients.trainer import TrainerClient
    from retrace_rpc.settings import Settings
    from retrace_rpc.v1 import trainer_pb2

    settings, name_file = Settings.from_environment(), out / REMOTE_NAME_FILE
    trainer = TrainerClient(settings)
    if not name_file.exists():
        refuse_full_folder(out)
        trainer.runs()  # With no trainer to answer, leave the folder as it was.
        write_text(name_file, f"run-{secrets.token_hex(4)}\n")
    run = trainer.start(name := name_file.read_text().strip(), recipe)
    if run.state != trainer_pb2.RUN_STATE_SUCCEEDED:
        trainer.resume(name)
    print(
        f"Watching {name}. Ctrl-C leaves it running; `retrace runs cancel {name}` stops it.",
        file=sys.stderr,
    )
    bars = ProgressBars()
    for run in trainer.watch(name):
        if run.HasField("progress"):
            bars.show(Progress(**wire.as_json(run.progress)))
    bars.close()
    if run.state != trainer_pb2.RUN_STATE_SUCCEEDED:
        raise StateError(f"{name} stopped: {run.reason or 'cancelled'}; this command resumes it")

    log = RunLog.parse(run.log_json, name)
    write_text(out / LOG_FILE, run.log_json)
    if not (out / "model").exists():
        RegistryClient(settings).pull(run.model, out / "model")
    if recipe.validation_routes:
        log.draw_curve(out / "success.png")
    return out / "model", log

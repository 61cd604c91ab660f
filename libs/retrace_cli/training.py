"""`retrace train`."""

import argparse
from pathlib import Path

from retrace.training.recipes import RECIPES, Recipe, load_recipe
from retrace_cli.output import Commands, Output


def add_commands(commands: Commands) -> None:
    train = commands.add_parser("train", help="train a model with DAgger; run it again to resume")
    train.add_argument("recipe", help=", ".join(RECIPES))
    train.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    train.add_argument("--config", type=Path, metavar="FILE", help="TOML that changes the recipe")
    settings = train.add_argument_group("settings, which win over the recipe and the config")
    for name, field in Recipe.model_fields.items():
        settings.add_argument(
            f"--{name.replace('_', '-')}", metavar="VALUE", help=field.description
        )
    train.set_defaults(run=_train)


def _train(options: argparse.Namespace) -> Output:
    flags = {name: getattr(options, name) for name in Recipe.model_fields}
    changes = {name: value for name, value in flags.items() if value is not None}
    recipe = load_recipe(options.recipe, options.config, **changes)

    from retrace.training.dagger import train

    trained = train(recipe, options.out, progress=True)
    samples, seconds = trained.log.rounds[-1].samples, trained.log.seconds
    return Output(
        {
            "model": str(trained.model),
            "rounds": recipe.rounds,
            "samples": samples,
            "seconds": seconds,
        },
        f"Trained on {samples:,} samples in {seconds:.0f} s. Use it with --model {trained.model}",
    )

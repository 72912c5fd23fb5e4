"""The commands that turn another trainer's settings into a spec."""

from pathlib import Path

import click

from tunerd.cli.options import set_option
from tunerd.errors import RefusedError
from tunerd.importing.f_lite import import_f_lite
from tunerd.importing.translation import UNSUPPORTED, Translation


@click.group("import")
def import_() -> None:
    """Convert another trainer's settings to a spec. Comments in the spec say how each setting was handled.

    If the import loses the model, a dataset or the method, it prints the spec and exits with 2, unless --set supplies
    what was lost.
    """


@import_.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True, metavar="FILES_OR_COMMAND...")
@set_option
def kohya(words: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    """Convert kohya's TOML files, its flags or a whole training command, or the JSON that the kohya_ss GUI saves.

    \b
    tunerd import kohya config.toml dataset.toml > spec.yaml
    tunerd import kohya accelerate launch sdxl_train_network.py --config_file config.toml > spec.yaml
    """
    from tunerd.importing.kohya import import_kohya  # Here, so that other commands need not import YAML.

    _show(import_kohya(words), overrides)


@import_.command()
@click.argument("file", type=click.Path(path_type=Path))
@set_option
def onetrainer(file: Path, overrides: tuple[str, ...]) -> None:
    """Convert OneTrainer's saved config or preset, with the concepts and samples that it has or names.

    \b
    tunerd import onetrainer training_configs/fox.json > spec.yaml
    """
    from tunerd.importing.onetrainer import import_onetrainer  # Here, so that other commands need not import YAML.

    _show(import_onetrainer(file), overrides)


@import_.command("ai-toolkit")
@click.argument("file", type=click.Path(path_type=Path))
@set_option
def ai_toolkit(file: Path, overrides: tuple[str, ...]) -> None:
    """Convert ai-toolkit's YAML or JSON job file.

    \b
    tunerd import ai-toolkit config/my_lora.yaml > spec.yaml
    """
    from tunerd.importing.ai_toolkit import import_ai_toolkit  # Here, so that other commands need not import YAML.

    _show(import_ai_toolkit(file), overrides)


@import_.command()
@click.argument("file", type=click.Path(path_type=Path))
@set_option
def simpletuner(file: Path, overrides: tuple[str, ...]) -> None:
    """Convert SimpleTuner's config.json, config.toml or env file, with the multidatabackend.json that it names.

    \b
    tunerd import simpletuner config/config.json > spec.yaml
    """
    from tunerd.importing.simpletuner import import_simpletuner  # Here, so that other commands need not import YAML.

    _show(import_simpletuner(file), overrides)


@import_.command("f-lite")
@click.argument("flags", nargs=-1)
@set_option
def f_lite(flags: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    """Convert the flags of F Lite's trainer.

    \b
    tunerd import f-lite -- --pretrained_model_path Freepik/F-Lite --train_data_path train.csv > spec.yaml
    """
    _show(import_f_lite(flags), overrides)


def _show(translation: Translation, overrides: tuple[str, ...]) -> None:
    click.echo(translation.as_yaml(overrides))
    for note in translation.notes_of(UNSUPPORTED):
        click.echo(f"Unsupported: {note}", err=True)
    if losses := translation.losses(overrides):
        raise RefusedError("The printed spec is not yet the same run.", losses)


COMMANDS = (import_,)

"""Translates SimpleTuner's flags. A flag that is not given takes the default of the version that wrote the file."""

from pathlib import Path

from tunerd.importing.simpletuner import tables
from tunerd.importing.simpletuner.adapter import translate_method
from tunerd.importing.simpletuner.datasets import SHARED, translate_datasets
from tunerd.importing.simpletuner.files import Config, parse_file, read_config
from tunerd.importing.simpletuner.model import translate_model
from tunerd.importing.simpletuner.objective import translate_objective
from tunerd.importing.simpletuner.optimizer import translate_optimizer
from tunerd.importing.simpletuner.partners import Run
from tunerd.importing.simpletuner.run import translate_outputs, translate_run, translate_validation
from tunerd.importing.simpletuner.versions import detect_version
from tunerd.importing.translation import TRANSLATED, Settings, Translation
from tunerd.spec.parsing import read_file, read_text


def import_simpletuner(path: Path) -> Translation:
    """`path` is a config.json, a config.toml or an env file; or a multidatabackend.json, for its datasets alone."""
    translation, text = Translation(), read_text(path)
    if isinstance(parsed := parse_file(path, text), list):
        translate_datasets(translation, Run(Config(path.absolute().parent)), parsed)
        return translation
    config = read_config(path, text, parsed)
    version, note = detect_version(config)
    translation.notes += [note, *config.notes]
    flags = Settings(translation, translation.values, config.flags, version.defaults, config.labels)
    model = translate_model(flags, config, version)
    method = translate_method(translation, flags, config, model)
    translate_run(flags)
    translate_optimizer(flags, config, clips_hard=model.name in version.clipped_families)
    translate_objective(flags, config, version, model)
    translate_validation(flags, config, model)
    translate_outputs(flags)
    backends = config.find_config(flags.text("data_backend_config") or "multidatabackend.json")
    if backends.exists():
        shared = {name: flags.get(name) for name in SHARED if flags.text(name)}
        translate_datasets(translation, Run(config, shared, method, model.edits), read_file(backends))
        flags.note(TRANSLATED, "datasets", "data_backend_config")
        flags.note(TRANSLATED, "datasets, where they have none of their own", *shared)
    else:
        flags.lose("data_backend_config", f"{backends} does not exist, so the run has no datasets", "datasets")
    flags.fixed(tables.FIXED)
    flags.close(tables.NOT_NEEDED_REASONS, tables.UNSUPPORTED_REASONS)
    return translation

"""Translates the settings of kohya's sd-scripts. A setting that is not given takes sd-scripts' default."""

from collections.abc import Sequence

from tunerd.importing.kohya import tables
from tunerd.importing.kohya.datasets import translate_datasets
from tunerd.importing.kohya.model import script_of, translate_model
from tunerd.importing.kohya.network import translate_network
from tunerd.importing.kohya.objective import translate_objective
from tunerd.importing.kohya.optimizer import translate_length, translate_optimizer
from tunerd.importing.kohya.outputs import translate_outputs
from tunerd.importing.kohya.sources import read_project
from tunerd.importing.translation import Translation


def import_kohya(words: Sequence[str]) -> Translation:
    """`words` are any of: config files, a training command or its flags, and a file that contains such a command."""
    translation = Translation()
    project = read_project(words, translation)
    dataset_flags = project.flags.take(tables.DATASET_KEYS)
    flags = project.flags.settings(translation, translation.values, tables.DEFAULTS)
    if not (project.script or project.flags.values) and project.dataset_config:
        flags.lose("pretrained_model_name_or_path", "a dataset config alone names no model", "model.path")
        data = translate_datasets(translation, project, flags, dataset_flags, is_controlnet=False)
        flags.put("batch_size", data.shared.get("batch_size", 1))
        return translation
    script = script_of(project.script, flags, translation)
    translate_model(flags, script, project.places)
    if script.trains == "network":
        translate_network(flags, script, project.places)
    data = translate_datasets(translation, project, flags, dataset_flags, is_controlnet=script.trains == "controlnet")
    length = translate_length(flags, data)
    translate_optimizer(flags, script, length)
    translate_objective(flags, script.family)
    translate_outputs(translation, flags, project, script.family, length)
    flags.close(tables.NOT_NEEDED_REASONS, tables.UNSUPPORTED_REASONS)
    return translation

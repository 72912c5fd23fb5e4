"""Translates an ai-toolkit job file. A setting that is not given takes ai-toolkit's default."""

import re
from pathlib import Path

from tunerd.importing.ai_toolkit import tables
from tunerd.importing.ai_toolkit.datasets import translate_datasets
from tunerd.importing.ai_toolkit.job_file import read_job
from tunerd.importing.ai_toolkit.model import translate_model
from tunerd.importing.ai_toolkit.network import translate_network
from tunerd.importing.ai_toolkit.outputs import translate_samples, translate_saves
from tunerd.importing.ai_toolkit.training import translate_training
from tunerd.importing.translation import LOST, TRANSLATED, Note, Settings, Translation
from tunerd.importing.trees import leaves


def import_ai_toolkit(file: Path) -> Translation:
    job, translation = read_job(file), Translation()
    settings = Settings(translation, translation.values, job.settings, tables.DEFAULTS, {})
    architecture = translate_model(settings, job)
    translate_network(settings, job, architecture)
    translate_training(settings, architecture)
    translate_samples(settings, job, architecture)
    translate_saves(settings)
    translate_datasets(translation, settings, job, architecture)
    settings.note(TRANSLATED, "the text of [name]", "config.name")
    for label in job.other_processes:
        translation.notes.append(Note(LOST, label, "a spec is one run, so import this process from a file of its own"))
    settings.fixed(tables.FIXED)
    settings.close(tables.NOT_NEEDED_REASONS, tables.UNSUPPORTED_REASONS)
    for key, value in leaves(translation.values, into_lists=True).items():
        if placeholder := re.search(r"\$\{[^}]+\}", str(value)):
            why = "environment variables are not read, since one may hold a secret"
            translation.notes.append(Note(LOST, placeholder[0], why, key))
    return translation

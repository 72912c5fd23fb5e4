"""What a run's held-out loss is measured on: the names of the images, and a hash to compare between runs."""

import json
from contextlib import suppress

from tunerd_proto.internal import Recipe
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import held_out_views

MAX_NAMES = 1000


def write_held_out_names(recipe: Recipe, folder: RunFolder) -> None:
    if recipe.HasField("held_out") and not folder.held_out_names.exists():
        names = [str(view.sample.target.location) for view in held_out_views(recipe, folder)[:MAX_NAMES]]
        with suppress(OSError):  # Only reports need it.
            write_file(folder.held_out_names, json.dumps(names).encode())


def loss_basis(recipe: Recipe, folder: RunFolder) -> str:
    """The images' order counts, since it decides their noise. Their paths do not."""
    spec, views = recipe.spec, held_out_views(recipe, folder)
    crops = (
        (crop.asset.sha256, crop.background, *crop.bucket, *(crop.span or ()))
        for view in views
        for crop in view.crops()
    )
    target = (recipe.model.family, spec.model.vae, spec.objective.prediction, spec.objective.zero_terminal_snr)
    return key_of(*target, *filter(None, [spec.model.experts]), *crops, *(view.caption for view in views))

"""What the page's buttons do. Each action answers with a message, and maybe a step to show or a file to fetch."""

from collections.abc import Callable

from tunerd.client.handles import RunHandle, make_export
from tunerd.ui.query import Query, address
from tunerd_proto.scores import scores_text

Answer = dict[str, str | int]


def _pause(run: RunHandle, form: Query) -> Answer:
    return {"message": f"Paused at step {run.pause().step:,}."}


def _resume(run: RunHandle, form: Query) -> Answer:
    return {"message": f"Resuming from step {run.resume().step:,}."}


def _validate(run: RunHandle, form: Query) -> Answer:
    validation = run.validate(form.all("prompt"), step=form.step())
    done = f"Validated step {validation.step:,}"
    return {"message": f"{': '.join(filter(None, [done, scores_text(validation)]))}.", "step": validation.step}


def _export(run: RunHandle, form: Query) -> Answer:
    step = make_export(run, form.step()).step
    return {"message": f"Downloading step {step:,}.", "file": address("weights", run=run.id, step=step)}


ACTIONS: dict[str, Callable[[RunHandle, Query], Answer]] = {
    "pause": _pause,
    "resume": _resume,
    "validate": _validate,
    "export": _export,
}

"""The trainer as a plain library: one run, in this process, with no daemon."""

import json
from collections.abc import Callable
from pathlib import Path

from google.protobuf.json_format import MessageToJson, Parse

from tunerd_proto.internal.job_pb2 import Change, Encode, Journal, Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision, Event
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.encoding import encode
from tunerd_trainer.data.scan import scan
from tunerd_trainer.files import write_file
from tunerd_trainer.handshake.check import check_spec
from tunerd_trainer.handshake.defaults import device_for
from tunerd_trainer.journal import total_steps
from tunerd_trainer.machine import claim_device, describe_machine
from tunerd_trainer.models.pinning import layout_of, pin_model
from tunerd_trainer.problems import refusal
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.run_folder import RunFolder
from tunerd_trainer.training import loop
from tunerd_trainer.training.export import export
from tunerd_trainer.training.steering import Steering

Listener = Callable[[Event], None]


def train(
    spec: RunSpec, folder: Path | str, *, cache: Path | str | None = None, on_event: Listener | None = None
) -> Path:
    """Trains `spec` in `folder`, and returns the folder of the export. The same call again resumes the run.

    Raises `ProblemError` with every cause if the spec cannot work. `on_event` may be called from other threads.
    """
    context = prepare(spec, folder, cache=cache, on_event=on_event)
    loop.train(context, Steering(context.recipe.journal))
    return context.folder.root / export(context, total_steps(context.recipe)).folder


def prepare(
    spec: RunSpec, folder: Path | str, *, cache: Path | str | None = None, on_event: Listener | None = None
) -> RunContext:
    """Checks the spec, fetches the model, scans the data and fills the cache: all that comes before the loop."""
    folder = Path(folder).absolute()
    cache = Path(cache) if cache else folder / "cache"
    reporter = Reporter(lambda report: on_event(report.event) if on_event else None)
    machine = describe_machine()
    checked = check_spec(spec, machine)
    for warning in checked.warnings:
        reporter.warn(warning)
    device = device_for(checked.spec, machine)
    assert device, "the handshake has accepted the device"
    context = RunContext.of(_recipe(checked.spec, folder, cache, reporter), folder, cache, device.id, reporter)
    claim_device(context.placement.device, deterministic=checked.spec.deterministic)
    encode(context, Encode(from_step=context.folder.saved_step(), prompts=checked.spec.validation.prompts))
    return context


def _recipe(spec: RunSpec, folder: Path, cache: Path, reporter: Reporter) -> Recipe:
    stored = folder / "recipe.json"
    if stored.exists():
        recipe = Parse(stored.read_text(), Recipe())
        if recipe.spec != spec:
            old, new = (
                json.loads(MessageToJson(each, preserving_proto_field_name=True)) for each in (recipe.spec, spec)
            )
            changed = ", ".join(key for key in old | new if old.get(key) != new.get(key))
            raise refusal("SPEC_CHANGED", f"{folder} holds a run that differs in: {changed}.", "Use another folder.")
        recipe.model.CopyFrom(pin_model(spec.model, cache, reporter, recipe.model))
        return recipe
    model = pin_model(spec.model, cache, reporter)
    first = DatasetRevision(number=1, datasets=spec.datasets, device=spec.device)
    revision = scan(first, layout_of(model).canvas, RunFolder(folder), reporter)
    recipe = Recipe(spec=spec, model=model, journal=Journal(changes=[Change(revision=revision)]))
    write_file(stored, MessageToJson(recipe, preserving_proto_field_name=True).encode())
    return recipe

"""The trainer as a plain library: one run, with no daemon, in this process or in those that torchrun starts."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from tunerd_proto.internal.job_pb2 import Encode, Order, Report
from tunerd_proto.v1.run_pb2 import Event
from tunerd_proto.v1.service_pb2 import CheckSpecResponse
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.data.encoding import encode
from tunerd_trainer.exports.options import resolved
from tunerd_trainer.exports.publishing import publish
from tunerd_trainer.exports.writing import export
from tunerd_trainer.files import key_of, write_file
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.memo import probe_memo, read_rehearsal, rehearsal_memo
from tunerd_trainer.handshake.probe import probe
from tunerd_trainer.handshake.rehearsal import rehearse
from tunerd_trainer.handshake.survey import survey
from tunerd_trainer.handshake.verdict import verdict
from tunerd_trainer.hardware.machine import claim_device, describe_machine
from tunerd_trainer.library_recipe import recipe_in
from tunerd_trainer.models.vae_check import require_matching_vae
from tunerd_trainer.parallel.follower import follow
from tunerd_trainer.parallel.ranks import ALONE, Ranks
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.reporting import Reporter
from tunerd_trainer.run.trackers import Trackers
from tunerd_trainer.training import loop
from tunerd_trainer.training.placement import Placement
from tunerd_trainer.training.steering import Steering
from tunerd_trainer.validation.gates import missed_gates
from tunerd_trainer.validation.prompts import texts_in

Listener = Callable[[Event], None]


def train(
    spec: RunSpec,
    folder: Path | str,
    *,
    cache: Path | str | None = None,
    on_event: Listener | None = None,
    keep_data: bool = False,
) -> Path | None:
    """Trains `spec` in `folder`, and returns the folder of the export. The same call again resumes the run.

    That call may give another length, rate or gate, and takes up the datasets as they are then, unless `keep_data`.
    Raises `ProblemError` with every cause if the spec cannot work, or a gate is missed. `on_event` may be called from
    other threads. Under torchrun, every process calls this; all but the first return None.
    """
    with closing(_ranks(spec)) as ranks:
        if not ranks.leads:
            follow(ranks, _own_device(spec), _reporter(on_event))
            return None
        context = replace(prepare(spec, folder, cache=cache, on_event=on_event, keep_data=keep_data), ranks=ranks)
        with closing(
            Trackers(context.spec, context.folder.root, key_of(context.folder.root)[:16], context.reporter)
        ) as trackers:
            reporter = _reporter(trackers.log, on_event)
            outcome = loop.train(replace(context, reporter=reporter), Steering(context.recipe.journal))
        ranks.tell(Order(end=True))
    options = resolved(context.spec, context.spec.export)
    exported = export(context, outcome.step, options)
    if missed := list(missed_gates(outcome)):
        raise ProblemError(missed)
    if options.path:
        publish(context, exported, options)
    return context.folder.root / exported.folder


def prepare(
    spec: RunSpec,
    folder: Path | str,
    *,
    cache: Path | str | None = None,
    on_event: Listener | None = None,
    keep_data: bool = False,
) -> RunContext:
    """Checks the spec, fetches the model, scans the data and fills the cache: all that comes before the loop."""
    folder = Path(folder).absolute()
    cache = Path(cache).absolute() if cache else folder / "cache"
    reporter = _reporter(on_event)
    accepted = check(spec, cache, has_exported=bool(RunFolder(folder).export_folders()))
    for warning in accepted.warnings:
        reporter.warn(warning)
    recipe = recipe_in(RunFolder(folder), spec, accepted.spec, cache, reporter, keep_data=keep_data)
    context = RunContext.of(recipe, folder, cache, _own_device(accepted.spec), reporter)
    encode(context, Encode(from_step=context.folder.saved_step(), prompts=texts_in(accepted.spec.validation)))
    return context


def check(spec: RunSpec, cache: Path, *, has_exported: bool = False) -> CheckSpecResponse:
    """The handshake's rules, probe and rehearsal, in this process."""
    machine = describe_machine()
    if "LOCAL_WORLD_SIZE" in os.environ:
        machine.processes_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        machine.nodes = int(os.environ["WORLD_SIZE"]) // machine.processes_per_node
    checked = check_rules(spec, machine)
    spec = checked.recipe.spec
    if checked.survey.partial:
        checked = checked.with_survey(survey(spec, cache, has_exported=has_exported))
    require_matching_vae(spec, may_download=False)
    placement = Placement.of(spec, _own_device(spec))
    claim_device(placement.device, spec)
    if not (passed := probe_memo(cache, spec, checked.device, machine)).exists():
        probe(spec, placement)
        write_file(passed, b"")
    if not (rehearsal := read_rehearsal(memo := rehearsal_memo(cache, checked.recipe, machine))):
        rehearsal = rehearse(checked.recipe, machine)
        write_file(memo, rehearsal.SerializeToString())
    return verdict(checked, rehearsal, cache)


def _reporter(*listeners: Listener | None) -> Reporter:
    def send(report: Report) -> None:
        for listener in filter(None, listeners if report.HasField("event") else ()):
            listener(report.event)

    return Reporter(send)


def _ranks(spec: RunSpec) -> Ranks:
    started = int(os.environ.get("WORLD_SIZE", 1))
    if spec.HasField("processes") and spec.processes != started:
        reason = f"It is {spec.processes}, and the number that was started is {started}."
        fix = f"Use the daemon, or start the program with: torchrun --nproc-per-node {spec.processes}"
        raise refusal("WRONG_LAUNCH", reason, fix, field="processes")
    return Ranks.join(torch.device(_own_device(spec))) if started > 1 else ALONE


def _own_device(spec: RunSpec) -> str:
    kind = describe_machine().devices[0].kind if spec.device in ("", "auto") else spec.device
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if kind == "cuda" else kind

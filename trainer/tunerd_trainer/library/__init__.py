"""The trainer as a plain library: one run, with no daemon, in this process or in those that torchrun starts."""

import gc
import math
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path

import torch

from tunerd_proto.adapters import with_stored_targets
from tunerd_proto.internal import Job, Publish, RankCommand, Recipe, Report
from tunerd_proto.scores import with_stored_scores
from tunerd_proto.v1 import CheckSpecResponse, Event, Outcome, RunSpec
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache_use import shard_copies_folder
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.handshake.dry_run import dry_run
from tunerd_trainer.handshake.probe import probe
from tunerd_trainer.handshake.result import check_result
from tunerd_trainer.handshake.result_cache import dry_run_cache_file, probe_cache_file, read_dry_run
from tunerd_trainer.handshake.storage_checks import list_datasets
from tunerd_trainer.hardware.machine import claim_device, describe_machine, release_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.library.encoding import encode_ahead, encode_on_follower, encode_window
from tunerd_trainer.library.recipe_file import pin_and_scan, stored_recipe
from tunerd_trainer.models.scorer import check_scorer
from tunerd_trainer.models.vae_check import require_matching_vae
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.run import stages
from tunerd_trainer.run.checkpoints.record import saved_recipe
from tunerd_trainer.run.control import ControlChannel
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.trackers import Trackers
from tunerd_trainer.run.training import follow
from tunerd_trainer.run.validation.gates import missed_gates
from tunerd_trainer.spec.exports import export_options
from tunerd_trainer.storage.allowed import ANYWHERE

Listener = Callable[[Event], None]


def train(
    spec: RunSpec,
    folder: Path | str,
    *,
    cache: Path | str | None = None,
    on_event: Listener | None = None,
    keep_data: bool = False,
    cache_size: float = math.inf,
) -> Path | None:
    """Trains `spec` in `folder`, and returns the folder of the export. The same call again resumes the run.

    On resume, the length, learning rate and gates may differ, and the datasets are rescanned unless `keep_data`.
    Raises `ProblemError` with every cause if the spec cannot work, or a gate is missed. `on_event` may be called from
    other threads. Under torchrun, every process calls this; ranks above 0 return None. `cache_size` bounds the
    cache, in bytes; no other run may then use that cache at the same time.
    """
    with closing(_ranks(spec)) as ranks:
        if not ranks.is_main:
            _follow(ranks, _own_device(spec), _reporter(on_event))
            return None
        job = prepare(
            spec, folder, cache=cache, on_event=on_event, keep_data=keep_data, cache_size=cache_size, ranks=ranks
        )
        spec, root, reporter = job.recipe.spec, Path(job.run_folder), _reporter(on_event)
        with closing(Trackers(spec, root, key_of(root)[:16], reporter)) as trackers:
            outcome = _train_in_turns(job, cache_size, _reporter(trackers.log, on_event), ranks)
        ranks.broadcast_command(RankCommand(end=True))
    shutil.rmtree(shard_copies_folder(Path(job.cache_folder), job.run_folder), ignore_errors=True)
    options = export_options(spec, spec.export)
    exported = stages.export(job, outcome.step, options, reporter)
    if missed := list(missed_gates(outcome, spec)):
        raise ProblemError(missed)
    if options.path:
        stages.publish(job, Publish(export=exported, options=options), reporter)
    return root / exported.folder


def prepare(
    spec: RunSpec,
    folder: Path | str,
    *,
    cache: Path | str | None = None,
    on_event: Listener | None = None,
    keep_data: bool = False,
    cache_size: float = math.inf,
    ranks: Ranks = SINGLE_PROCESS,
) -> Job:
    """Checks the spec, fetches the model, scans the data and fills the cache: everything before the training loop."""
    folder = Path(folder).absolute()
    cache = Path(cache).absolute() if cache else folder / "cache"
    reporter = _reporter(on_event)
    stored = stored_recipe(RunFolder(folder))
    accepted = check(
        with_stored_scores(with_stored_targets(spec, stored.spec), stored.spec) if stored else spec,
        cache,
        has_exported=bool(RunFolder(folder).export_folders()),
        cache_size=cache_size,
    )
    for warning in accepted.warnings:
        reporter.warn(warning)
    job = Job(run_folder=str(folder), cache_folder=str(cache), device=_own_device(accepted.spec))
    job.recipe.CopyFrom(Recipe(spec=accepted.spec, written=spec))
    pin_and_scan(job, reporter, keep_data=keep_data)
    encode_ahead(job, saved := RunFolder(folder).saved_step(), cache_size, reporter, ranks)
    encode_window(job, saved, 0, cache_size, reporter, ranks)
    return job


def check(spec: RunSpec, cache: Path, *, has_exported: bool = False, cache_size: float = math.inf) -> CheckSpecResponse:
    """Runs the handshake (rules, probe and dry run) in this process."""
    machine = describe_machine()
    if "LOCAL_WORLD_SIZE" in os.environ:
        machine.processes_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        machine.nodes = int(os.environ["WORLD_SIZE"]) // machine.processes_per_node
    checked = check_rules(spec, machine)
    spec = checked.recipe.spec
    if checked.listing.partial:
        checked = checked.with_listing(list_datasets(spec, cache, has_exported=has_exported))
    require_matching_vae(spec, may_download=False)
    if spec.validation.scores:
        check_scorer(spec.validation.scorer, ANYWHERE)
    if spec.gates.no_worse_than:
        reason = "gates.no_worse_than names a run on a daemon, and the library has no daemon."
        raise ProblemError([fixable("RUN_NOT_FOUND", "gates.no_worse_than", reason, ["gates.no_worse_than=null"])])
    placement = Placement.of(spec, _own_device(spec))
    claim_device(placement.device, spec)
    if not (passed := probe_cache_file(cache, spec, checked.device, machine)).exists():
        probe(spec, placement)
        write_file(passed, b"")
    if not (plan := read_dry_run(cached := dry_run_cache_file(cache, checked.recipe, machine))):
        plan = dry_run(checked.recipe, machine)
        write_file(cached, plan.SerializeToString())
    return check_result(checked, plan, cache, cache_limit=cache_size)


def _train_in_turns(job: Job, cache_size: float, reporter: Reporter, ranks: Ranks) -> Outcome:
    """Between two windows, the denoiser gives its memory to the encoders."""
    windows = count(1)
    while True:
        outcome = stages.train(job, ControlChannel(job.recipe.journal), reporter, ranks)
        ranks.broadcast_command(RankCommand(end=True))
        if outcome:
            return outcome
        _unload(job.device)
        folder = RunFolder(Path(job.run_folder))
        if saved := saved_recipe(folder):  # Its journal has the OOM recoveries of the last turn.
            known = job.recipe.journal.changes
            known.extend(each for each in saved.journal.changes if each.HasField("relief") and each not in known)
        encode_window(job, folder.saved_step(), next(windows), cache_size, reporter, ranks)


def _follow(ranks: Ranks, device: str, reporter: Reporter) -> None:
    while not (command := ranks.receive_command()).end:
        if command.HasField("encode"):
            encode_on_follower(command.encode, ranks, device)
        else:
            follow(command.load, ranks, device, reporter)
            _unload(device)


def _unload(device: str) -> None:
    torch.compiler.reset()
    gc.collect()
    release_memory(torch.device(device))


def _reporter(*listeners: Listener | None) -> Reporter:
    def send(report: Report) -> None:
        for listener in filter(None, listeners if report.HasField("event") else ()):
            listener(report.event)

    return Reporter(send)


def _ranks(spec: RunSpec) -> Ranks:
    started = int(os.environ.get("WORLD_SIZE", 1))
    if spec.HasField("processes") and spec.processes != started:
        reason = f"The spec sets processes to {spec.processes}, but the program was started with {started}."
        fix = f"Use the daemon, or start the program with: torchrun --nproc-per-node {spec.processes}"
        raise refusal("WRONG_LAUNCH", reason, fix, field="processes")
    return Ranks.join(torch.device(_own_device(spec))) if started > 1 else SINGLE_PROCESS


def _own_device(spec: RunSpec) -> str:
    kind = describe_machine().devices[0].kind if spec.device in ("", "auto") else spec.device
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if kind == "cuda" else kind

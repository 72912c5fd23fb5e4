"""Formats each event as one line of text. The daemon writes it, so that every client and the log say the same."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from tunerd_proto.scores import measured, ranking_score, scores_text
from tunerd_proto.text import counted, describe, state_name
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import Checkpoint, DatasetRevision, Event, Outcome, Progress, Run, UpdateRunRequest, run_pb2


def event_text(event: Event, run: Run) -> str:
    """`run` is the state after the event."""
    match event.WhichOneof("kind"):
        case "state":
            return _state(run)
        case "progress":
            return _progress(event.progress)
        case "step_done":
            report = event.step_done
            line = f"step {event.step}/{run.total_steps}  loss {report.loss:.4f}  lr {report.learning_rate:.2e}"
            return f"{line}  not finite, so not applied" if report.skipped else line
        case "revision_scheduled":
            return _revision(event.revision_scheduled)
        case "revision_applied":
            return f"Training on dataset revision {event.revision_applied} from step {event.step}."
        case "update_applied":
            summaries = (change.summary for change in run.changes if change.operation_id == event.update_applied)
            return f"From step {event.step}: {next(summaries, 'an update')}."
        case "memory_relief":
            recovery = event.memory_relief
            smaller = f"microbatches of {recovery.microbatch_size}"
            fix = "gradient checkpointing" if recovery.gradient_checkpointing else smaller
            fix = f"{recovery.offloaded_blocks} blocks offloaded" if recovery.offloaded_blocks else fix
            return f"Out of memory at {recovery.bucket}; redoing the step with {fix}."
        case "waiting_for":
            return f"Waiting: {describe(event.waiting_for)}" if event.waiting_for.code else "No longer waiting."
        case "checkpoint":
            return _checkpoint(event.checkpoint, run)
        case "validation":
            validation = event.validation
            scores = f", {scores_text(validation)}" if measured(validation) else ""
            weights = "the starting weights" if validation.step == 0 < run.step else f"step {validation.step}"
            return f"Validated {weights}: {counted(len(validation.images), 'image')}{scores}."
        case "export":
            where = f" to {event.export.path}" if event.export.path else ""
            return f"Exported step {event.export.step}{where}."
        case "outcome":
            return _outcome(event.outcome, event.step)
        case "warning":
            return f"Warning: {describe(event.warning)}"
    return event.notice


def summarise_update(request: UpdateRunRequest) -> str:
    def value_of(key: str) -> str:
        value: Any = MessageToDict(request.spec, preserving_proto_field_name=True)
        try:
            for part in key.split("."):
                value = value[int(part) if part.isdigit() else part]
        except LookupError:
            return "its default"
        return str(value)[:200]

    return ", ".join(f"{key} = {value_of(key)}" for key in request.update_mask.paths)


def _state(run: Run) -> str:
    if run.state == run_pb2.RUN_STATE_PREPARING:
        return f"PREPARING on {run.device}."
    if run.state == run_pb2.RUN_STATE_PAUSED and run.device:
        return f"PAUSED at step {run.step}, holding {run.device}."
    causes = " ".join(map(describe, run.problems)) if run.state == run_pb2.RUN_STATE_FAILED else ""
    return f"{state_name(run.state)} at step {run.step}. {causes}".strip()


def _checkpoint(checkpoint: Checkpoint, run: Run) -> str:
    saved = f"Saved step {checkpoint.step} ({format_bytes(checkpoint.size_bytes)})"
    if checkpoint.step != run.best.step or not run.HasField("best"):
        return f"{saved}."
    is_worse = ranking_score(run.spec) == "loss" and run.HasField("base_loss") and run.best.loss >= run.base_loss
    return f"{saved}, {'which does not beat the base model' if is_worse else 'the best so far'}."


def _outcome(outcome: Outcome, step: int) -> str:
    end = f"Training ended at step {step}."
    if outcome.stopped_early:
        end = f"Stopped early at step {step}, for lack of improvement. The result is step {outcome.step}."
    passed = sum(gate.passed for gate in outcome.gates)
    return f"{end} Gates passed: {passed} of {len(outcome.gates)}." if outcome.gates else end


def _progress(progress: Progress) -> str:
    if progress.phase in ("download", "fetch shards"):
        return f"{progress.phase} {format_bytes(progress.done)} of {format_bytes(progress.total)}"
    if progress.total == 1:
        return f"{progress.phase}: done" if progress.done else progress.phase
    return f"{progress.phase} {progress.done}/{progress.total}"


def _revision(revision: DatasetRevision) -> str:
    counts = {"skipped": revision.skipped, "held out": revision.held_out}
    counts["captions truncated"] = revision.truncated_captions
    remarks = "".join(f"; {what}: {number:,}" for what, number in counts.items() if number)
    parts = counted(revision.shards, "streamed shard") if revision.shards else counted(revision.buckets, "bucket")
    contents = f"{'about ' if revision.is_estimate else ''}{counted(revision.images, 'image')} in {parts}{remarks}"
    return f"Dataset revision {revision.number} ({contents}) takes effect at step {revision.first_step}."

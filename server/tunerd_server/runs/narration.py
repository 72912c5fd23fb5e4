"""Each event as one line for people. The daemon writes it, so that every client and the log say the same."""

from tunerd_proto.v1.run_pb2 import RUN_STATE_FAILED, RUN_STATE_PREPARING, DatasetRevision, Event, Progress, Run
from tunerd_server.runs.states import state_name
from tunerd_trainer.problems import describe


def narrate(event: Event, run: Run) -> str:
    """`run` is as the event left it."""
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
        case "checkpoint":
            return f"Saved step {event.checkpoint.step} ({event.checkpoint.size_bytes / 1e6:,.1f} MB)."
        case "validation":
            return f"Drew {_count(len(event.validation.images), 'validation image')} at step {event.validation.step}."
        case "export":
            return f"Exported step {event.export.step}."
        case "warning":
            return f"Warning: {describe(event.warning)}"
    return event.notice


def _state(run: Run) -> str:
    if run.state == RUN_STATE_PREPARING:
        return f"PREPARING on {run.device}."
    causes = " ".join(map(describe, run.problems)) if run.state == RUN_STATE_FAILED else ""
    return f"{state_name(run.state)} at step {run.step}. {causes}".strip()


def _progress(progress: Progress) -> str:
    if progress.phase == "download":
        return f"download {progress.done / 1e6:,.0f}/{progress.total / 1e6:,.0f} MB"
    if progress.total == 1:
        return f"{progress.phase}: done" if progress.done else progress.phase
    return f"{progress.phase} {progress.done}/{progress.total}"


def _revision(revision: DatasetRevision) -> str:
    skipped = f", {revision.skipped} skipped" if revision.skipped else ""
    contents = f"{_count(revision.images, 'image')} in {_count(revision.buckets, 'bucket')}{skipped}"
    return f"Dataset revision {revision.number} ({contents}) holds from step {revision.first_step}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

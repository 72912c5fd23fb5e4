"""Describes an accepted request for the run's `actions` and the audit trail."""

from tunerd_proto.internal import OperationRecord
from tunerd_proto.v1 import Run, RunAction

MAX_ACTIONS, MAX_DETAIL = 50, 300
CHANGES_NOTHING = ("validate", "checkpoint", "export")  # These are only in the audit trail.


def action_of(record: OperationRecord, run: Run) -> RunAction:
    operation = record.operation
    detail = _detail(record, run)[:MAX_DETAIL]
    return RunAction(principal=operation.principal, kind=operation.kind, detail=detail, reason=operation.reason)


def add_action(run: Run, action: RunAction) -> None:
    if action.kind not in CHANGES_NOTHING:
        run.actions.append(action)
        run.actions[-1].time.GetCurrentTime()
        if len(run.actions) > MAX_ACTIONS:
            del run.actions[1]


def _detail(record: OperationRecord, run: Run) -> str:
    operation = record.operation
    match operation.kind:
        case "create":
            origin = f"from {run.origin.run_id}@{run.origin.step}" if run.HasField("origin") else ""
            return ", ".join(filter(None, (origin, _priority(run) if run.priority or run.preempt else "")))
        case "prioritize":
            return _priority(run)
        case "export":
            return record.export.export.path
        case "pause":
            return f"at step {operation.step}" if operation.HasField("step") else ""
    return next((each.summary.removeprefix("swap ") for each in run.changes if each.operation_id == operation.id), "")


def _priority(run: Run) -> str:
    return f"priority {run.priority}{', pre-empting' if run.preempt else ''}"

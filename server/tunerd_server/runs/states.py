"""Which requests each state of a run allows."""

from tunerd_proto.names import full_id
from tunerd_proto.text import state_name
from tunerd_proto.v1 import Run, run_pb2
from tunerd_trainer.problems import refusal

ACTIVE = (run_pb2.RUN_STATE_QUEUED, run_pb2.RUN_STATE_PREPARING, run_pb2.RUN_STATE_RUNNING)
ENDED = (run_pb2.RUN_STATE_SUCCEEDED, run_pb2.RUN_STATE_FAILED, run_pb2.RUN_STATE_CANCELLED)

ALLOWED = {
    "pause": (*ACTIVE, run_pb2.RUN_STATE_PAUSED),
    "resume": (run_pb2.RUN_STATE_PAUSED, run_pb2.RUN_STATE_FAILED),
    "cancel": (*ACTIVE, run_pb2.RUN_STATE_PAUSED),
    "delete": (run_pb2.RUN_STATE_PAUSED, *ENDED),
    "prioritize": (*ACTIVE, run_pb2.RUN_STATE_PAUSED, run_pb2.RUN_STATE_FAILED),
    "swap": (*ACTIVE, run_pb2.RUN_STATE_PAUSED, run_pb2.RUN_STATE_FAILED),
    "update": (*ACTIVE, run_pb2.RUN_STATE_PAUSED, run_pb2.RUN_STATE_FAILED),
}


def require_state(run: Run, request: str) -> None:
    is_final = run.state in (run_pb2.RUN_STATE_SUCCEEDED, run_pb2.RUN_STATE_CANCELLED)
    if is_final and request in ("resume", "swap", "update"):
        has_finished = run.state == run_pb2.RUN_STATE_SUCCEEDED
        length = f"epochs={2 * run.spec.epochs:g}" if run.spec.epochs else f"steps={2 * run.total_steps}"
        longer = f" --set {length}" if run.step >= run.total_steps else ""
        fix = f"To go on from it: tunerd start --from {full_id(run)}@last{longer}" if run.checkpoints else ""
        raise refusal("WRONG_STATE", f"Run {run.id} {'has finished' if has_finished else 'was cancelled'}.", fix)
    if run.state not in ALLOWED[request]:
        *others, last = map(state_name, ALLOWED[request])
        states = f"{', '.join(others)} or {last}"
        reason = f"Run {run.id} is {state_name(run.state)}, and {request} needs a run that is {states}."
        fix = f"Cancel it first: tunerd cancel {full_id(run)}" if request == "delete" else ""
        raise refusal("WRONG_STATE", reason, fix)


def require_step_ahead(step: int, first_free: int) -> None:
    """For a request's `at_step`. `first_free` is the first step that the run has not begun."""
    if step < first_free:
        fix = f"Choose step {first_free} or later, or give no step."
        raise refusal("STEP_PASSED", f"The run is already past step {step}.", fix, field="at_step")

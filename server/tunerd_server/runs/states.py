"""Which requests each state of a run allows."""

from tunerd_proto.v1.run_pb2 import (
    RUN_STATE_CANCELLED,
    RUN_STATE_FAILED,
    RUN_STATE_PAUSED,
    RUN_STATE_PREPARING,
    RUN_STATE_QUEUED,
    RUN_STATE_RUNNING,
    RUN_STATE_SUCCEEDED,
    Run,
    RunState,
)
from tunerd_trainer.problems import refusal

ACTIVE = (RUN_STATE_QUEUED, RUN_STATE_PREPARING, RUN_STATE_RUNNING)
ENDED = (RUN_STATE_SUCCEEDED, RUN_STATE_FAILED, RUN_STATE_CANCELLED)

ALLOWED = {
    "pause": (*ACTIVE, RUN_STATE_PAUSED),
    "resume": (RUN_STATE_PAUSED, RUN_STATE_FAILED),
    "cancel": (*ACTIVE, RUN_STATE_PAUSED),
    "delete": (RUN_STATE_PAUSED, *ENDED),
    "swap": (*ACTIVE, RUN_STATE_PAUSED, RUN_STATE_FAILED),
    "update": (*ACTIVE, RUN_STATE_PAUSED, RUN_STATE_FAILED),
}


def state_name(state: RunState.ValueType) -> str:
    return RunState.Name(state).removeprefix("RUN_STATE_")


def require_state(run: Run, request: str) -> None:
    if run.state not in ALLOWED[request]:
        *others, last = map(state_name, ALLOWED[request])
        reason = (
            f"Run {run.id} is {state_name(run.state)}, and {request} needs one that is {', '.join(others)} or {last}."
        )
        raise refusal("WRONG_STATE", reason, f"Cancel it first: tunerd cancel {run.id}" if request == "delete" else "")

"""Checks a run against its tenant's limits."""

from tunerd_proto.names import full_id
from tunerd_proto.units import format_duration
from tunerd_proto.v1 import RUN_STATE_PAUSED, Problem, Run, RunSpec
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.problems import ProblemError, fixable, refusal


def require_priority_allowed(tenant: Tenant, priority: int) -> None:
    if priority > tenant.max_priority:
        reason = f"Tenant {tenant.name} may use priorities up to {tenant.max_priority}."
        raise refusal("PRIORITY_LIMIT", reason, "Lower it, or ask the admin to set it.", field="priority")


def require_queue_room(tenant: Tenant, unended: int) -> None:
    if unended >= tenant.max_queue:
        reason = f"Tenant {tenant.name} is at its limit of runs that have not ended: {tenant.max_queue:,}."
        raise refusal("QUEUE_FULL", reason, "Wait, cancel a run, or have the tenant's max_queue raised.")


def require_devices_allowed(tenant: Tenant, spec: RunSpec) -> None:
    if spec.device != "cpu" and spec.processes > tenant.max_devices:
        reason = f"The run needs {spec.processes} devices, and tenant {tenant.name} may use {tenant.max_devices}."
        raise ProblemError([fixable("DEVICE_LIMIT", "processes", reason, [f"processes={tenant.max_devices}"])])


def time_limit_problem(tenant: Tenant, run: Run) -> Problem | None:
    """A run that has done its last step is left to finish, unless it is paused there with its devices."""
    is_finishing = 0 < run.total_steps <= run.step and not (run.state == RUN_STATE_PAUSED and run.device)
    if run.run_seconds < tenant.max_run_time or is_finishing:
        return None
    reason = f"The run has had its devices for {format_duration(tenant.max_run_time)}, its tenant's max_run_time."
    fix = f"To go on in a new run: tunerd start --from {full_id(run)}@last. Or have the limit raised, and resume."
    return Problem(code="TIME_LIMIT", reason=reason, fix=fix)


def time_limit_warnings(tenant: Tenant, estimated_seconds: float) -> list[Problem]:
    if estimated_seconds <= tenant.max_run_time:
        return []
    limit, estimate = map(format_duration, (tenant.max_run_time, estimated_seconds))
    reason = (
        f"The run is estimated to take {estimate}, and will be saved and stopped after {limit}, its tenant's limit."
    )
    return [Problem(code="TIME_LIMIT", field="steps", reason=reason, fix="Shorten it, or have max_run_time raised.")]

"""Handles on a run and on an operation."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from tunerd.client.connection import Connection, Request
from tunerd.client.downloads import OnBytes, checked_bytes, download_files, export_paths, is_one_file, paths_in
from tunerd.client.saving import require_not_inputs, require_replaceable, stale_files
from tunerd.errors import FailedError, GateError, RefusedError, UnreachableError
from tunerd.spec.loading import DatasetsSource, load_datasets, load_update
from tunerd_proto.artifacts import files_of
from tunerd_proto.scores import TITLES, ranking_score
from tunerd_proto.v1 import (
    Artifact,
    Checkpoint,
    DataChanges,
    Event,
    Export,
    ExportSpec,
    Operation,
    Problem,
    Run,
    RunSpec,
    Validation,
    run_pb2,
)
from tunerd_proto.v1 import service_pb2 as api


def new_request_id() -> str:
    return os.urandom(8).hex()


class OperationHandle:
    """A request that the daemon has accepted."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection, self.id = connection, id

    def status(self) -> Operation:
        return self._connection.call(self._connection.stub.GetOperation, api.GetOperationRequest(operation_id=self.id))

    def wait(self, *, applied: bool = True, timeout: float | None = None) -> Operation:
        """With `applied=False`, returns once a swap or update is scheduled. Raises `FailedError` if it fails."""
        state = run_pb2.OPERATION_STATE_SUCCEEDED if applied else run_pb2.OPERATION_STATE_SCHEDULED
        request = api.WaitOperationRequest(operation_id=self.id, state=state)
        operation = self._connection.call(self._connection.stub.WaitOperation, request, timeout)
        if operation.state == run_pb2.OPERATION_STATE_FAILED:
            raise FailedError(f"Could not {operation.kind} run {operation.run_id}.", operation.problems)
        return operation


class RunHandle:
    """A run on a daemon. A `timeout`, in seconds, ends only the wait, with `TimedOutError`."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection, self._stub, self.id = connection, connection.stub, id

    def __repr__(self) -> str:
        return f"<tunerd run {self.id!r} at {self._connection.address}>"

    def status(self) -> Run:
        return self._connection.call(self._stub.GetRun, api.GetRunRequest(run_id=self.id))

    def spec_at(self, step: int) -> RunSpec:
        """The spec in effect once `step` steps are done, with every default filled in."""
        return self._connection.call(self._stub.GetRun, api.GetRunRequest(run_id=self.id, spec_at_step=step)).spec

    def written_spec(self, step: int | None = None) -> RunSpec:
        """The spec as its author wrote it, to start another run from. With `step`, the changes up to it are applied."""
        request = api.GetRunRequest(run_id=self.id, spec_at_step=step, as_written=True)
        return self._connection.call(self._stub.GetRun, request).spec

    def checkpoint_step(self, which: int | str) -> int:
        """The step of the `last` checkpoint, or the `best` kept step. A number is returned as it is."""
        if isinstance(which, int):
            return which
        run = self.status()
        if which == "best" and run.HasField("best"):
            return run.best.step
        if which == "last" and (steps := [each.step for each in run.checkpoints] or run.kept_steps):
            return steps[-1]
        fix = f"No kept step has a {TITLES[ranking_score(run.spec)]}. Use `last`, or a step." if which == "best" else ""
        reason = f"Run {self.id} has no {which} checkpoint."
        raise RefusedError(problems=[Problem(code="NO_CHECKPOINT", reason=reason, fix=fix)])

    def history(self, *, max_points: int = 0) -> api.History:
        """The run's scores, and its curves with at most `max_points` each, by default 300."""
        return self._connection.call(
            self._stub.GetHistory, api.GetHistoryRequest(run_id=self.id, max_points=max_points)
        )

    def validations(self) -> Iterator[Validation]:
        """Oldest first, with their images' names. See `save_images`."""
        for page in self._connection.pages(self._stub.ListValidations, api.ListValidationsRequest(run_id=self.id)):
            yield from page.validations

    def wait(self, *, step: int | None = None, timeout: float | None = None) -> Run:
        """Returns once the run has succeeded, or has done `step` steps. Raises `FailedError` if it ends otherwise."""
        self.status()  # Once the daemon has answered, the long call is retried across a daemon restart.
        run = self._connection.call(self._stub.WaitRun, api.WaitRunRequest(run_id=self.id, step=step), timeout)
        if step is not None and run.step >= step:
            return run
        if any(problem.code == "GATE_MISSED" for problem in run.problems):
            raise GateError(f"Run {run.id} missed a quality gate.", run.problems)
        if run.state == run_pb2.RUN_STATE_FAILED:
            raise FailedError(f"Run {run.id} failed at step {run.step}.", run.problems)
        if run.state == run_pb2.RUN_STATE_CANCELLED:
            raise FailedError(f"Run {run.id} was cancelled at step {run.step}.")
        if step is not None:
            raise FailedError(f"Run {run.id} ended at step {run.step}, so it never reached step {step}.")
        return run

    def watch(self, *, after: int = 0, timeout: float | None = None) -> Iterator[Event]:
        """The events after sequence number `after`, each once and in order, until the run ends."""
        self.status()
        request = api.WatchRunRequest(run_id=self.id, after_sequence=after)
        for response in self._connection.stream(self._stub.WatchRun, lambda: request, timeout):
            request.after_sequence = response.events[-1].sequence
            yield from response.events

    def logs(self, *, follow: bool = False) -> Iterator[bytes]:
        request = api.ReadLogRequest(run_id=self.id, follow=follow)
        for chunk in self._connection.stream(self._stub.ReadLog, lambda: request):
            request.offset += len(chunk.data)
            yield chunk.data

    def pause(self, *, hold: bool = False, timeout: float | None = None, reason: str = "") -> Run:
        """Returns once the run is saved and its device is free. With `hold` it keeps the device and the model."""
        request = self._request(api.PauseRunRequest, hold=hold, reason=reason)
        self._handle(self._connection.call(self._stub.PauseRun, request)).wait(timeout=timeout)
        return self.status()

    def pause_at(self, step: int, *, hold: bool = False, request_id: str = "", reason: str = "") -> OperationHandle:
        """Has the run pause once exactly `step` steps are done. Returns once that is accepted."""
        request = self._request(api.PauseRunRequest, hold=hold, at_step=step, reason=reason)
        request.request_id = request_id or request.request_id
        return self._handle(self._connection.call(self._stub.PauseRun, request))

    def resume(self, *, reason: str = "") -> Run:
        return self._connection.call(self._stub.ResumeRun, self._request(api.ResumeRunRequest, reason=reason))

    def cancel(self, *, save: bool = True, reason: str = "") -> Run:
        """Without `save`, the run stops at once, and the steps since its last checkpoint are lost."""
        request = self._request(api.CancelRunRequest, no_save=not save, reason=reason)
        return self._connection.call(self._stub.CancelRun, request)

    def renew_lease(self, seconds: float) -> None:
        """The daemon cancels the run unless this is called again within `seconds`. 0 ends the lease."""
        self._connection.call(self._stub.RenewLease, api.RenewLeaseRequest(run_id=self.id, seconds=seconds))

    def delete(self, *, reason: str = "") -> None:
        self._connection.call(self._stub.DeleteRun, self._request(api.DeleteRunRequest, reason=reason))

    def set_priority(self, priority: int, *, preempt: bool | None = None, reason: str = "") -> Run:
        """`preempt` says whether the run pauses runs of lower priority to get a device. Default: unchanged."""
        request = self._request(api.SetPriorityRequest, priority=priority, preempt=preempt, reason=reason)
        return self._connection.call(self._stub.SetPriority, request)

    def pin(self, *, reason: str = "") -> Run:
        """Keeps the run from being deleted, by retention or by `delete`, until `unpin`."""
        return self._connection.call(self._stub.PinRun, self._request(api.PinRunRequest, reason=reason))

    def unpin(self, *, reason: str = "") -> Run:
        return self._connection.call(self._stub.PinRun, self._request(api.PinRunRequest, unpin=True, reason=reason))

    def swap(self, datasets: DatasetsSource, *, at_step: int | None = None, reason: str = "") -> OperationHandle:
        """Returns once the swap is accepted. The run keeps training while the new data is prepared."""
        request = self._request(
            api.SwapDatasetsRequest, datasets=load_datasets(datasets), at_step=at_step, reason=reason
        )
        return self._handle(self._connection.call(self._stub.SwapDatasets, request))

    def compare_data(self, datasets: DatasetsSource = ()) -> DataChanges:
        """Compares the current files of `datasets`, or of the run's own datasets, with the run's last scan."""
        request = api.CompareDatasetsRequest(run_id=self.id, datasets=load_datasets(datasets))
        return self._connection.call(self._stub.CompareDatasets, request)

    def update(
        self,
        changes: Mapping[str, Any] | Iterable[str],
        *,
        at_step: int | None = None,
        reopen: bool = False,
        reason: str = "",
    ) -> OperationHandle:
        """Changes settings, such as `{"optimizer.learning_rate": 1e-5}`. Returns once that is accepted.

        With `reopen`, a run that has succeeded can be given more steps, and is then paused.
        """
        spec, keys = load_update([changes] if isinstance(changes, str) else changes)
        request = self._request(api.UpdateRunRequest, spec=spec, at_step=at_step, reopen=reopen, reason=reason)
        request.update_mask.paths.extend(keys)
        return self._handle(self._connection.call(self._stub.UpdateRun, request))

    def validate(
        self,
        prompts: Iterable[str] = (),
        *,
        base: bool = False,
        step: int | str | None = None,
        timeout: float | None = None,
    ) -> Validation:
        """Generates images for `prompts`, or the spec's. See `save_images`.

        The weights are the run's current ones, the `base` model's, or those of a kept `step`, "best" or "last".
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        request = self._request(api.ValidateRunRequest, prompts=prompts, base=base, step=self._step(step))
        return self._handle(self._connection.call(self._stub.ValidateRun, request)).wait(timeout=timeout).validation

    def checkpoint(self, *, timeout: float | None = None) -> Checkpoint:
        """Returns once the checkpoint is on disk."""
        request = self._request(api.CheckpointRunRequest)
        return self._handle(self._connection.call(self._stub.CheckpointRun, request)).wait(timeout=timeout).checkpoint

    def download(
        self,
        folder: str | os.PathLike[str],
        *,
        step: int | str | None = None,
        format: str = "",
        dtype: str = "",
        ema: bool | None = None,
        on_bytes: OnBytes | None = None,
        force: bool = False,
    ) -> list[Path]:
        """Exports the run's result, or a kept `step`, "best" or "last", into `folder`. The card is the last path.

        `format`, `dtype` and `ema` are those of the spec's `export`, which also gives their defaults. Files that
        this run did not export, or that were edited, are replaced only with `force`. If `folder` ends in
        .safetensors, an adapter is saved as that file, with no card.
        """
        known = self._checksums("exports/")  # Read first, since exporting again replaces the old export.
        export = self._export_or_find(self._step(step), ExportSpec(format=format, dtype=dtype, ema=ema))
        known |= {artifact.sha256 for artifact in export.artifacts}
        places = export_paths(Path(folder), export, known, force=force)
        stale = [] if is_one_file(Path(folder)) else list(stale_files(places))
        require_not_inputs((path for path in (*places, *stale) if path.exists()), self.status().spec)
        if not force:
            require_replaceable([*places, *stale], known)
        paths = download_files(self._connection, self.id, places, on_bytes)
        for path in stale:
            path.unlink()
        return paths

    def export_to(
        self,
        path: str,
        *,
        step: int | str | None = None,
        format: str = "",
        dtype: str = "",
        ema: bool | None = None,
        force: bool = False,
    ) -> Export:
        """Like `download`, but the daemon writes the files to `s3://BUCKET/PREFIX` or `hf://OWNER/REPO`."""
        return self._export(self._step(step), ExportSpec(path=path, format=format, dtype=dtype, ema=ema, force=force))

    def save_images(
        self, folder: str | os.PathLike[str], validation: Validation | None = None, *, force: bool = False
    ) -> list[Path]:
        """Fetches the images of one validation into `folder`, or of all validations, in a subfolder each.

        An image that is not from this run is replaced only with `force`.
        """
        if validation is None:
            images, under = list(self.artifacts("validations/")), "validations"
        else:
            images = files_of(validation)
            under = str(PurePosixPath(images[0].name).parent) if images else ""
        places = paths_in(Path(folder), images, under)
        if not force and any(path.exists() for path in places):
            require_replaceable(places, self._checksums("validations/"))
        return download_files(self._connection, self.id, places)

    def artifacts(self, prefix: str = "", *, with_pruned: bool = False) -> Iterator[Artifact]:
        request = api.ListArtifactsRequest(run_id=self.id, prefix=prefix, with_pruned=with_pruned)
        for page in self._connection.pages(self._stub.ListArtifacts, request):
            yield from page.artifacts

    def _request(self, request_class: Callable[..., Request], **fields: Any) -> Request:
        """A request with a new `request_id`, so that the daemon applies it once even if it is sent again."""
        return request_class(run_id=self.id, request_id=new_request_id(), **fields)

    def _step(self, which: int | str | None) -> int | None:
        return None if which is None else self.checkpoint_step(which)

    def _checksums(self, prefix: str) -> set[str]:
        return {artifact.sha256 for artifact in self.artifacts(prefix, with_pruned=True)}

    def _export_or_find(self, step: int | None, options: ExportSpec) -> Export:
        """A read-only token cannot make an export, but may fetch one that exists."""
        try:
            return self._export(step, options)
        except UnreachableError as error:
            if [problem.code for problem in error.problems] != ["PERMISSION_DENIED"] or options.ListFields():
                raise
            export = Export(folder=f"exports/step-{self.status().outcome.step if step is None else step:06d}")
            export.artifacts.extend(self.artifacts(f"{export.folder}/"))
            if not export.artifacts:
                raise
            return export

    def _export(self, step: int | None, options: ExportSpec) -> Export:
        request = self._request(api.ExportRunRequest, step=step, export=options)
        return self._handle(self._connection.call(self._stub.ExportRun, request)).wait().export

    def _handle(self, operation: Operation) -> OperationHandle:
        return OperationHandle(self._connection, operation.id)


def artifact_chunks(run: RunHandle, artifact: Artifact) -> Iterator[bytes]:
    return checked_bytes(run._connection, run.id, artifact)


def make_export(run: RunHandle, step: int | None) -> Export:
    """Has the daemon write the export, or find it, and downloads nothing."""
    return run._export_or_find(step, ExportSpec())

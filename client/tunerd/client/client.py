"""The entry point of the Python API."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from tunerd.client.backups import save_backup
from tunerd.client.connection import Connection
from tunerd.client.credentials import Credentials
from tunerd.client.downloads import OnBytes
from tunerd.client.handles import OperationHandle, RunHandle, new_request_id
from tunerd.client.uploads import upload_data
from tunerd.errors import RefusedError
from tunerd.spec.loading import SpecSource, load_spec
from tunerd_proto.text import state_name
from tunerd_proto.v1 import CacheUsage, Capabilities, Inspection, Progress, Run, RunSpec, RunState
from tunerd_proto.v1 import service_pb2 as api

DEFAULT_SERVER = "127.0.0.1:50051"
STATES = {state_name(state).lower(): state for state in RunState.values()[1:]}


class Client:
    """Talks to one daemon: `server`, or else the one that TUNERD_SERVER names, or else the local one.

    An address that begins with `tls://` uses TLS. Without `credentials`, those in the environment are used.

    A daemon that has never answered raises `UnreachableError` at once. One that has answered is given
    `reconnect_seconds` to come back, and calls and streams then continue where they stopped.
    """

    def __init__(
        self, server: str | None = None, *, credentials: Credentials | None = None, reconnect_seconds: float = 60
    ) -> None:
        self.server = server or os.environ.get("TUNERD_SERVER") or DEFAULT_SERVER
        self._connection = Connection(self.server, credentials or Credentials.from_environment(), reconnect_seconds)
        self._stub = self._connection.stub

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def capabilities(self) -> Capabilities:
        return self._connection.call(self._stub.GetCapabilities, api.GetCapabilitiesRequest())

    def check(self, spec: SpecSource, *, assume_device: str = "") -> api.CheckSpecResponse:
        """Returns the spec with its defaults and a memory estimate, or raises `RefusedError` with every problem.

        `assume_device`, such as "rtx4090", checks the spec for a machine with that device.
        """
        request = api.CheckSpecRequest(spec=load_spec(spec), assume_device=assume_device)
        return self._connection.call(self._stub.CheckSpec, request)

    def upload(self, spec: SpecSource, *, on_bytes: OnBytes | None = None) -> RunSpec:
        """Uploads the spec's local dataset files that the daemon lacks. Returns the spec with the uploaded paths."""
        uploaded = load_spec(spec)
        upload_data(self._connection, uploaded, on_bytes)
        return uploaded

    def inspect(
        self, spec: SpecSource, *, contact_sheet: bool = False, on_progress: Callable[[Progress], None] | None = None
    ) -> Inspection:
        """Scans the spec's datasets as a run would. The result's `problems` say why a run would refuse them."""
        request = api.InspectDatasetsRequest(spec=load_spec(spec), contact_sheet=contact_sheet)
        for response in self._connection.stream(self._stub.InspectDatasets, lambda: request):
            if on_progress and response.HasField("progress"):
                on_progress(response.progress)
        return response.inspection

    def cache(self, *, prune: bool = False) -> CacheUsage:
        """Measures the daemon's cache. With `prune`, first removes every entry that no run needs."""
        if prune:
            return self._connection.call(self._stub.PruneCache, api.PruneCacheRequest())
        return self._connection.call(self._stub.GetCacheUsage, api.GetCacheUsageRequest())

    def drain(self, *, undo: bool = False, reason: str = "", timeout: float | None = None) -> api.DrainResponse:
        """For the admin: saves every run, and keeps them all queued until `undo`. Returns once no device is in use."""
        return self._connection.call(self._stub.Drain, api.DrainRequest(undo=undo, reason=reason), timeout)

    def backup(self, file: str | os.PathLike[str], *, force: bool = False) -> Path:
        """For the admin: saves every tenant's runs in a file for `tunerd restore`. Only `force` replaces a file."""
        save_backup(self._connection, path := Path(file), force=force)
        return path

    def start(
        self,
        spec: SpecSource,
        *,
        id: str = "",
        paused: bool = False,
        priority: int = 0,
        origin: tuple[str, int | str] | None = None,
        keep_data: bool = False,
        lease_seconds: float = 0,
        request_id: str = "",
        labels: Mapping[str, str] | None = None,
        preempt: bool = False,
        reason: str = "",
    ) -> RunHandle:
        """Checks the spec and queues the run. Calls with the same `request_id` all return the same run.

        `origin` is a run's id and one of its kept steps, at which the new run begins: a step, "best" or "last".
        The datasets are read as they are now, unless `keep_data`. For `lease_seconds`, see `RunHandle.renew_lease`.
        With `preempt`, the run pauses runs of lower `priority` if no device is free.
        """
        request = api.CreateRunRequest(spec=load_spec(spec), run_id=id, paused=paused, priority=priority, labels=labels)
        request.request_id = request_id or new_request_id()
        request.keep_data, request.lease_seconds = keep_data, lease_seconds
        request.preempt, request.reason = preempt, reason
        if origin:
            request.origin.run_id, request.origin.step = origin[0], self.run(origin[0]).checkpoint_step(origin[1])
        return self.run(self._connection.call(self._stub.CreateRun, request).id)

    def run(self, id: str) -> RunHandle:
        """A handle on an existing run. The daemon is not asked until the handle is used."""
        return RunHandle(self._connection, id)

    def operation(self, id: str) -> OperationHandle:
        return OperationHandle(self._connection, id)

    def list(
        self, *, labels: Mapping[str, str] | None = None, states: Iterable[str] = (), tenant: str = ""
    ) -> Iterator[Run]:
        """The runs that have all of `labels` and are in one of `states`, such as "running". Newest first.

        The admin gets every tenant's runs, unless `tenant` names one.
        """
        request = api.ListRunsRequest(
            labels=labels, tenant=tenant, states=map(_state, [states] if isinstance(states, str) else states)
        )
        for page in self._connection.pages(self._stub.ListRuns, request):
            yield from page.runs


def _state(name: str) -> RunState.ValueType:
    if name.lower() not in STATES:
        raise RefusedError(f"{name!r} is not a run's state. Use one of: {', '.join(STATES)}.")
    return STATES[name.lower()]

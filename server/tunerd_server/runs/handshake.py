"""Runs the handshake's stages for the daemon: the rules in a thread, and the other stages as jobs."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from tunerd_proto.internal import DatasetListing, DryRun, Job, Recipe, Result
from tunerd_proto.v1 import (
    CheckSpecResponse,
    DatasetRevision,
    DatasetSpec,
    Event,
    InspectDatasetsRequest,
    Inspection,
    Machine,
    ModelDescription,
    ModelSpec,
    Problem,
    RunSpec,
)
from tunerd_server.jobs.claims import Claim
from tunerd_server.runs.access import Access
from tunerd_server.runs.host import Host
from tunerd_server.tenants.limits import require_devices_allowed
from tunerd_trainer.core.files import write_file
from tunerd_trainer.handshake.check import Checked, check_for_inspection, check_rules, check_swap, describe_model
from tunerd_trainer.handshake.result import check_result
from tunerd_trainer.handshake.result_cache import dry_run_cache_file, probe_cache_file, read_dry_run
from tunerd_trainer.hardware.known_devices import assumed_machine
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.spec.datasets import dataset_problems
from tunerd_trainer.spec.defaults import fill_datasets


class Handshake:
    def __init__(self, host: Host, access: Access) -> None:
        self._host, self._access, self._cache = host, access, access.cache_dir

    async def check(
        self, spec: RunSpec, assume_device: str = "", *, is_fork: bool = False, keep_data: bool = False
    ) -> CheckSpecResponse:
        machine = await self._host.machine()
        if assume_device:
            machine = assumed_machine(assume_device, machine, spec.processes)
        elsewhere = bool(assume_device) or keep_data
        checked = await asyncio.to_thread(
            check_rules, spec, machine, self._access.allowed(), data_may_be_elsewhere=elsewhere
        )
        if not assume_device:
            require_devices_allowed(self._access.tenant, checked.recipe.spec)
        if checked.listing.partial:
            checked = checked.with_listing(await self._list_datasets(checked.recipe.spec))
        if spec.model.vae and not assume_device:
            async with self._host.dry_running:
                await self._run(Job(recipe=checked.recipe, check_vae=True))
        if checked.recipe.spec.validation.scores:
            async with self._host.dry_running:
                await self._run(Job(recipe=checked.recipe, check_scorer=True))
        skipped = []
        if assume_device:
            skipped.append(f"The probe and the disk check were skipped: {assume_device} is only assumed.")
        elif not await self._probe_if_free(checked):
            skipped.append("The probe was skipped: the device is busy. A run is probed when it gets the device.")
        dry_run = await self.dry_run(checked.recipe, machine)
        cache = None if assume_device else self._cache
        accepted = await asyncio.to_thread(
            check_result, checked, dry_run, cache, is_fork=is_fork, cache_limit=self._host.cache_room.limit
        )
        accepted.skipped_checks.extend(skipped)
        return accepted

    async def check_swap(self, datasets: Sequence[DatasetSpec], recipe: Recipe) -> list[Problem]:
        """Checks `datasets`, fills in their defaults, and returns the warnings about them."""
        listing, warnings = await asyncio.to_thread(check_swap, datasets, recipe, self._access.allowed())
        if listing.partial and (problems := (await self._list_datasets(RunSpec(datasets=datasets))).problems):
            raise ProblemError(problems)
        return warnings

    async def try_scan(self, recipe: Recipe, folder: RunFolder) -> None:
        """Raises the errors that the run's first scan would raise. That scan then finds every file in the cache."""
        first = DatasetRevision(number=1, datasets=recipe.spec.datasets)
        async with self._host.inspecting:
            await self._run(Job(recipe=recipe, run_folder=str(folder.root), scan=first))

    async def name_images(self, dataset: DatasetSpec) -> Sequence[str]:
        fill_datasets([dataset], "", None)
        if problems := list(dataset_problems([dataset], None)):
            raise ProblemError(problems)
        async with self._host.listing:
            return (await self._run(Job(name_images=dataset))).names.names

    async def describe_model(self, model: ModelSpec) -> ModelDescription:
        return await asyncio.to_thread(describe_model, model, self._access.allowed())

    async def inspect(self, request: InspectDatasetsRequest, on_event: Callable[[Event], None]) -> Inspection:
        recipe = await asyncio.to_thread(
            check_for_inspection, request.spec, await self._host.machine(), self._access.allowed()
        )
        async with self._host.inspecting:
            return (await self._run(Job(recipe=recipe, inspect=request), on_event)).inspection

    async def dry_run(self, recipe: Recipe, machine: Machine) -> DryRun:
        cache_file = await asyncio.to_thread(dry_run_cache_file, self._cache, recipe, machine)
        if not (dry_run := read_dry_run(cache_file)):
            async with self._host.dry_running:
                dry_run = (await self._run(Job(recipe=recipe, dry_run=machine))).dry_run
            write_file(cache_file, dry_run.SerializeToString(), durable=False)
        return dry_run

    async def needs_probe(self, spec: RunSpec, device_id: str) -> bool:
        return not (await self._probe_cache_file(spec, device_id)).exists()

    async def probe(self, spec: RunSpec, device_id: str, log: Path | None = None) -> None:
        """The caller must have claimed the device."""
        await self._host.launcher.run(Job(recipe=Recipe(spec=spec), device=device_id, probe=True), log)
        write_file(await self._probe_cache_file(spec, device_id), b"", durable=False)

    async def _run(self, job: Job, on_event: Callable[[Event], None] = lambda event: None) -> Result:
        return await self._host.launcher.run(self._access.granted(job), on_event=on_event)

    async def _list_datasets(self, spec: RunSpec) -> DatasetListing:
        async with self._host.listing:
            return (await self._run(Job(recipe=Recipe(spec=spec), list_datasets=True))).listing

    async def _probe_if_free(self, checked: Checked) -> bool:
        spec = checked.recipe.spec
        if not await self.needs_probe(spec, checked.device.id):
            return True
        async with self._host.probing:  # Otherwise one check would find the device busy with another's probe.
            with self._host.devices.use(Claim(spec.device, self._access.tenant, goes_first=True)) as claim:
                if claim.device and await self.needs_probe(spec, claim.device):
                    await self.probe(spec, claim.device)
                return bool(claim.device)

    async def _probe_cache_file(self, spec: RunSpec, device_id: str) -> Path:
        machine = await self._host.machine()
        device = next(each for each in machine.devices if each.id == device_id)
        return probe_cache_file(self._cache, spec, device, machine)

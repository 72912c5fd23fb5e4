"""Runs the handshake's stages for the daemon: the rules in a thread, and the other stages as jobs."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from tunerd_proto.internal import DatasetListing, DryRun, Job, Recipe
from tunerd_proto.v1 import (
    CheckSpecResponse,
    DatasetRevision,
    DatasetSpec,
    Event,
    InspectDatasetsRequest,
    Inspection,
    Machine,
    Problem,
    RunSpec,
)
from tunerd_server.jobs.devices import Claim, DevicePool
from tunerd_server.jobs.launcher import Launcher
from tunerd_server.nodes.cluster import Cluster
from tunerd_trainer.core.files import write_file
from tunerd_trainer.handshake.check import Checked, check_for_inspection, check_rules, check_swap
from tunerd_trainer.handshake.result import check_result
from tunerd_trainer.handshake.result_cache import dry_run_cache_file, probe_cache_file, read_dry_run
from tunerd_trainer.hardware.known_devices import assumed_machine
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.spec.datasets import dataset_problems
from tunerd_trainer.spec.defaults import fill_datasets
from tunerd_trainer.storage.allowed import AllowedPaths


class Handshake:
    def __init__(
        self, launcher: Launcher, devices: DevicePool, cache: Path, allowed: AllowedPaths, cluster: Cluster
    ) -> None:
        self._launcher, self._devices, self._cache, self._allowed = launcher, devices, cache, allowed
        self._describing = asyncio.create_task(self._describe(cluster))
        self._probing, self._dry_running = asyncio.Lock(), asyncio.Semaphore(2)
        self._listing, self._inspecting = asyncio.Semaphore(4), asyncio.Semaphore(2)

    def close(self) -> None:
        self._describing.cancel()

    async def machine(self) -> Machine:
        return await asyncio.shield(self._describing)

    async def check(
        self, spec: RunSpec, assume_device: str = "", *, is_fork: bool = False, keep_data: bool = False
    ) -> CheckSpecResponse:
        machine = await self.machine()
        if assume_device:
            machine = assumed_machine(assume_device, machine, spec.processes)
        elsewhere = bool(assume_device) or keep_data
        checked = await asyncio.to_thread(check_rules, spec, machine, self._allowed, data_may_be_elsewhere=elsewhere)
        if checked.listing.partial:
            checked = checked.with_listing(await self._list_datasets(checked.recipe.spec))
        if spec.model.vae and not assume_device:
            async with self._dry_running:
                await self._launcher.run(self._with_data_access(Job(recipe=checked.recipe, check_vae=True)))
        if checked.recipe.spec.validation.scores:
            async with self._dry_running:
                await self._launcher.run(self._with_data_access(Job(recipe=checked.recipe, check_scorer=True)))
        skipped = []
        if assume_device:
            skipped.append(f"The probe and the disk check were skipped: {assume_device} is only assumed.")
        elif not await self._probe_if_free(checked):
            skipped.append("The probe was skipped: the device is busy. A run is probed when it gets the device.")
        dry_run = await self.dry_run(checked.recipe, machine)
        cache = None if assume_device else self._cache
        accepted = await asyncio.to_thread(check_result, checked, dry_run, cache, is_fork=is_fork)
        accepted.skipped_checks.extend(skipped)
        return accepted

    async def check_swap(self, datasets: Sequence[DatasetSpec], recipe: Recipe) -> list[Problem]:
        """Checks `datasets`, fills in their defaults, and returns the warnings about them."""
        listing, warnings = await asyncio.to_thread(check_swap, datasets, recipe, self._allowed)
        if listing.partial and (problems := (await self._list_datasets(RunSpec(datasets=datasets))).problems):
            raise ProblemError(problems)
        return warnings

    async def try_scan(self, recipe: Recipe, folder: RunFolder) -> None:
        """Raises the errors that the run's first scan would raise. That scan then finds every file in the cache."""
        first = DatasetRevision(number=1, datasets=recipe.spec.datasets)
        async with self._inspecting:
            job = Job(recipe=recipe, run_folder=str(folder.root), scan=first)
            await self._launcher.run(self._with_data_access(job))

    async def name_images(self, dataset: DatasetSpec) -> Sequence[str]:
        fill_datasets([dataset], "", None)
        if problems := list(dataset_problems([dataset], None)):
            raise ProblemError(problems)
        async with self._listing:
            return (await self._launcher.run(self._with_data_access(Job(name_images=dataset)))).names.names

    async def inspect(self, request: InspectDatasetsRequest, on_event: Callable[[Event], None]) -> Inspection:
        recipe = await asyncio.to_thread(check_for_inspection, request.spec, await self.machine(), self._allowed)
        async with self._inspecting:
            job = self._with_data_access(Job(recipe=recipe, inspect=request))
            return (await self._launcher.run(job, on_event=on_event)).inspection

    async def dry_run(self, recipe: Recipe, machine: Machine) -> DryRun:
        cache_file = await asyncio.to_thread(dry_run_cache_file, self._cache, recipe, machine)
        if not (dry_run := read_dry_run(cache_file)):
            async with self._dry_running:
                dry_run = (await self._launcher.run(Job(recipe=recipe, dry_run=machine))).dry_run
            write_file(cache_file, dry_run.SerializeToString(), durable=False)
        return dry_run

    async def needs_probe(self, spec: RunSpec, device_id: str) -> bool:
        return not (await self._probe_cache_file(spec, device_id)).exists()

    async def probe(self, spec: RunSpec, device_id: str, log: Path | None = None) -> None:
        """The caller must have claimed the device."""
        await self._launcher.run(Job(recipe=Recipe(spec=spec), device=device_id, probe=True), log)
        write_file(await self._probe_cache_file(spec, device_id), b"", durable=False)

    def _with_data_access(self, job: Job) -> Job:
        job.MergeFrom(Job(cache_folder=str(self._cache), allowed_paths=self._allowed.roots))
        return job

    async def _list_datasets(self, spec: RunSpec) -> DatasetListing:
        async with self._listing:
            job = self._with_data_access(Job(recipe=Recipe(spec=spec), list_datasets=True))
            return (await self._launcher.run(job)).listing

    async def _probe_if_free(self, checked: Checked) -> bool:
        spec = checked.recipe.spec
        if not await self.needs_probe(spec, checked.device.id):
            return True
        async with self._probing:  # Otherwise one check would find the device busy with another's probe.
            with self._devices.use(Claim(spec.device, rank=())) as claim:
                if claim.device and await self.needs_probe(spec, claim.device):
                    await self.probe(spec, claim.device)
                return bool(claim.device)

    async def _probe_cache_file(self, spec: RunSpec, device_id: str) -> Path:
        machine = await self.machine()
        device = next(each for each in machine.devices if each.id == device_id)
        return probe_cache_file(self._cache, spec, device, machine)

    async def _describe(self, cluster: Cluster) -> Machine:
        machine = (await self._launcher.run(Job(describe=True))).machine
        machine.nodes, machine.processes_per_node = cluster.nodes, cluster.processes_per_node
        self._devices.add(machine)
        return machine

"""Writes an export to S3 or to the Hugging Face Hub."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.internal import Publish, Recipe
from tunerd_proto.v1 import ExportSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.models.methods.lora_export import LORA_STEM, AdapterFiles
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.exports.card import CARD, model_card
from tunerd_trainer.spec.exports import export_taken
from tunerd_trainer.storage import hub
from tunerd_trainer.storage.interface import HUB_SCHEME
from tunerd_trainer.storage.s3 import S3


def publish_export(recipe: Recipe, root: Path, request: Publish, reporter: Reporter) -> None:
    """Copies an export from the run's folder, `root`, to the request's destination."""
    export, options = request.export, request.options
    destination = options.path.rstrip("/")
    files = {each.name.removeprefix(f"{export.folder}/"): root / each.name for each in export.artifacts}
    if destination.startswith(HUB_SCHEME):
        _push(recipe, export.step, options, files, reporter)
        return
    remote = S3()
    _require_no_leftovers(destination, files, lambda name: remote.marked_sha256(f"{destination}/{name}") is not None)
    sums = {each.name.removeprefix(f"{export.folder}/"): each.sha256 for each in export.artifacts}
    for name in () if options.force else files:
        found = remote.marked_sha256(f"{destination}/{name}")
        ours = (sha256_of(path) for path in root.glob(f"exports/step-*/{name}"))  # The run's other exports.
        if found is not None and found not in (sums[name], *request.pruned_sha256) and found not in ours:
            raise ProblemError([export_taken(f"{destination}/{name}")])
    # A pipeline's index goes last, so that a reader who finds it also finds every part.
    for name in reporter.track("publish", sorted(files, key=lambda name: ("/" not in name, name))):
        remote.write(files[name], f"{destination}/{name}", sums[name], reporter.idle)


def _push(recipe: Recipe, step: int, options: ExportSpec, files: dict[str, Path], reporter: Reporter) -> None:
    _require_no_leftovers(options.path, files, hub.files_in(options.path).__contains__)
    card = model_card(recipe, step, options, files, is_public=True)
    public: dict[str, Path | bytes] = {**files, CARD: card.encode()}
    with ThreadPoolExecutor(1) as thread:
        for destination in reporter.track("publish", [options.path]):
            message = f"Add the weights of step {step}"
            pushing = thread.submit(hub.push, destination, public, message, private=options.private)
            while wait([pushing], timeout=1).not_done:  # Each request has a timeout.
                reporter.idle()
            pushing.result()


def _require_no_leftovers(destination: str, names: Collection[str], is_there: Callable[[str], bool]) -> None:
    """An index of old shards, or an old file for ComfyUI, would be loaded in place of the new weights."""
    stale = [f"{name}.index.json" for name in names if name.endswith("model.safetensors")]
    stems = {name.removesuffix(".safetensors").removesuffix("_comfyui") for name in names if name.startswith(LORA_STEM)}
    stale += sorted({name for stem in stems for name in AdapterFiles.of(stem)}.difference(names))
    if found := next(filter(is_there, stale), None):
        reason = f"{destination} contains {found}, which would make programs load old weights instead of the new ones."
        raise refusal("OUTPUT_TAKEN", reason, "Delete that file, or export to another path.", field="export.path")

"""The images that go with each validation prompt: an edit's references, a first frame, or a control image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image

from tunerd_proto.dataset_files import CONTROL, REFERENCE, reference_count, sha256_of
from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import DatasetRevision
from tunerd_trainer.core.buckets import CENTRE, Size
from tunerd_trainer.core.files import write_folder
from tunerd_trainer.core.journal import specs_of
from tunerd_trainer.data.cache import Prompt
from tunerd_trainer.data.reading import read_in_order
from tunerd_trainer.data.references import edit_references
from tunerd_trainer.data.samples import Asset, Crop, Geometry, plain_view
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import manifest_of
from tunerd_trainer.storage.paths import Storage


@dataclass(frozen=True)
class PromptImages:
    """References are copied into the run's folder, so that validation does not depend on the user's files."""

    recipe: Recipe
    folder: RunFolder
    layout: Layout
    storage: Storage

    def control(self, index: int, size: Size) -> Crop:
        """Prompt n gets the control image of held-out sample n or, if none is held out, of training sample n."""
        samples = list(islice(manifest_of(self.folder, self._revision()), index + 1))
        crops = plain_view(samples[index % len(samples)]._replace(bucket=size)).crops()
        return next(crop for crop in crops if crop.asset.role == CONTROL)

    def copy_references(self) -> None:
        """Copies those that are missing. Until the run's first validation, it also renews the others."""
        renew = not self.folder.has_validated()
        for index in range(len(self.recipe.spec.validation.edits)):
            self._copy(index, renew)
        with suppress(ProblemError):  # The run may never need these. If it does, that validation gives the error.
            self._copy(None, renew)

    def references(self, prompts: Sequence[str]) -> list[tuple[Crop, ...]]:
        """For each prompt. Those of `validation.edits` come last, and have their own."""
        edits = [edit.prompt for edit in self.recipe.spec.validation.edits]
        count = len(edits) if list(prompts[len(prompts) - len(edits) :]) == edits else 0
        wanted = [*[None] * (len(prompts) - count), *range(count)]
        for edit in set(wanted):
            self._copy(edit, renew=False)
        return [self._copies(edit) for edit in wanted]

    def to_encode(self, prompts: Sequence[str], negative_prompt: str = "") -> Iterator[Prompt]:
        """Every text, with its references, that validating with `prompts` or with `validation.edits` needs."""
        references = self.layout.family.references
        if not references or not references.reach_text_encoder:
            yield from (Prompt(text) for text in ("", *prompts))
            return
        negatives = {negative_prompt, *(spec.validation.negative_prompt for spec in specs_of(self.recipe))}
        own = ((index, [edit.prompt]) for index, edit in enumerate(self.recipe.spec.validation.edits))
        for edit, texts in ((None, prompts), *own):
            copies = self._copies(edit)
            yield from (Prompt(text, copies) for text in (*texts, *negatives))

    def _place(self, edit: int | None) -> Path:
        """`edit` is an index into `validation.edits`, or None for the references that all other prompts share."""
        return self.folder.references("shared" if edit is None else f"edit-{edit}")

    def _copy(self, edit: int | None, renew: bool) -> None:
        if self._place(edit).exists() and not renew:
            return
        spec = self.recipe.spec
        crops = self._of_first_sample() if edit is None else edit_references(self.storage, self.layout, spec, edit)
        if pixels := dict(read_in_order(self.storage, crops)):
            with write_folder(self._place(edit)) as draft:
                for number, crop in enumerate(crops):
                    pixels[crop].save(draft / f"{number:02d}.png", icc_profile=None)

    def _copies(self, edit: int | None) -> tuple[Crop, ...]:
        return tuple(map(_whole_image, sorted(self._place(edit).glob("*.png"))))

    def _of_first_sample(self) -> tuple[Crop, ...]:
        """The references of the first sample that has any: a held-out one or, if none is held out, a trained one.

        An image-to-video model gets that sample's first frame.
        """
        spec = self.recipe.spec
        if self.layout.family.starts_from_image:
            return (plain_view(next(iter(manifest_of(self.folder, self._revision())))).crops()[0],)
        if not any(map(reference_count, (*spec.datasets, *spec.validation.datasets))):
            return ()
        views = map(plain_view, manifest_of(self.folder, self._revision()))
        return next(filter(None, (view.references() for view in views)), ())

    def _revision(self) -> DatasetRevision:
        recipe = self.recipe
        if not (revisions := [change.revision for change in recipe.journal.changes if change.HasField("revision")]):
            raise refusal("NO_DATA", "Validation needs the run's images, which are not scanned yet.", "Resume the run.")
        return recipe.held_out if recipe.HasField("held_out") else revisions[0]


def _whole_image(path: Path) -> Crop:
    with Image.open(path) as image:
        geometry = Geometry(Size(*image.size), Size(*image.size))
    asset = Asset(Location(str(path.absolute())), sha256_of(path), REFERENCE, geometry)
    return Crop(asset, "white", *geometry, CENTRE, flipped=False)

"""The images that go with each validation prompt: an edit model's references, or a ControlNet's control image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import DatasetRevision
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.journal import specs_of
from tunerd_trainer.data.cache import Prompt
from tunerd_trainer.data.references import edit_references
from tunerd_trainer.data.samples import Crop, plain_view
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import manifest_of
from tunerd_trainer.storage.paths import Storage


@dataclass(frozen=True)
class PromptImages:
    recipe: Recipe
    folder: RunFolder
    layout: Layout
    storage: Storage

    def control(self, index: int, size: Size) -> Crop:
        """Prompt n gets the control image of held-out sample n or, if none is held out, of training sample n."""
        samples = list(islice(manifest_of(self.folder, self._revision()), index + 1))
        return plain_view(samples[index % len(samples)]._replace(bucket=size)).crops()[1]

    def references(self, prompts: Sequence[str]) -> list[tuple[Crop, ...]]:
        """For each prompt. Those of `validation.edits` come last, and have their own."""
        edits = [edit.prompt for edit in self.recipe.spec.validation.edits]
        count = len(edits) if list(prompts[len(prompts) - len(edits) :]) == edits else 0
        shared = self._of_first_sample() if len(prompts) > count else ()
        return [*[shared] * (len(prompts) - count), *map(self._of_edit, range(count))]

    def to_encode(self, prompts: Sequence[str], negative_prompt: str = "") -> Iterator[Prompt]:
        """Every text, with its references, that validating with `prompts` or with `validation.edits` needs."""
        references = self.layout.family.references
        if not references or not references.reach_text_encoder:
            yield from (Prompt(text) for text in ("", *prompts))
            return
        negatives = {negative_prompt, *(spec.validation.negative_prompt for spec in specs_of(self.recipe))}
        edits = self.recipe.spec.validation.edits
        # A reference that cannot be read fails the validation that needs it, and not the run.
        with suppress(ProblemError):
            shared = self._of_first_sample()
            yield from (Prompt(text, shared) for text in (*prompts, *negatives))
        for index, edit in enumerate(edits):
            with suppress(ProblemError):
                own = self._of_edit(index)
                yield from (Prompt(text, own) for text in (edit.prompt, *negatives))

    def _of_edit(self, index: int) -> tuple[Crop, ...]:
        return edit_references(self.storage, self.layout, self.recipe.spec, index)

    def _of_first_sample(self) -> tuple[Crop, ...]:
        """The references of the first sample that has any: a held-out one or, if none is held out, a trained one."""
        spec = self.recipe.spec
        if not any(map(reference_count, (*spec.datasets, *spec.validation.datasets))):
            return ()
        views = map(plain_view, manifest_of(self.folder, self._revision()))
        return next(filter(None, (view.references() for view in views)), ())

    def _revision(self) -> DatasetRevision:
        recipe = self.recipe
        if not (revisions := [change.revision for change in recipe.journal.changes if change.HasField("revision")]):
            raise refusal("NO_DATA", "Validation needs the run's images, which are not scanned yet.", "Resume the run.")
        return recipe.held_out if recipe.HasField("held_out") else revisions[0]

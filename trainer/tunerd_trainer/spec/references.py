"""Checks a spec's reference images against what its model takes."""

from collections.abc import Iterator, Sequence

from tunerd_proto.dataset_files import reference_count
from tunerd_proto.v1 import DatasetSpec, Problem, RunSpec
from tunerd_trainer.core.buckets import MAX_SIDE
from tunerd_trainer.core.text_settings import varies_tags
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.datasets import MAX_DATASETS, path_problems
from tunerd_trainer.spec.priors import cannot_generate
from tunerd_trainer.spec.values import MAX_PROMPTS, Range, range_problems

SIDES = Range(16, MAX_SIDE // 2, 1024)
TAG_KEYS = ("shuffle_tags", "tag_dropout")


def reference_problems(datasets: Sequence[DatasetSpec], layout: Layout, key: str = "datasets") -> Iterator[Problem]:
    for index, dataset in enumerate(datasets[:MAX_DATASETS]):
        field = f"{key}[{index}]"
        if dataset.references and dataset.reference_columns:
            reason = "The dataset has both `references` and `reference_columns`, so their order is not clear."
            fixes = ([f"{field}.{key}=null"] for key in ("reference_columns", "references"))
            yield fixable("UNKNOWN_VALUE", f"{field}.references", reason, *fixes)
        if "" in dataset.reference_columns or len(set(dataset.reference_columns)) < len(dataset.reference_columns):
            reason, fix = "A column's name is empty or is repeated.", "Name each column of reference images once."
            yield Problem(code="UNKNOWN_VALUE", field=f"{field}.reference_columns", reason=reason, fix=fix)
        if dataset.HasField("reference_resolution"):
            yield from range_problems(f"{field}.reference_resolution", dataset.reference_resolution, SIDES)
        if varies_tags(dataset) and layout.family.references and layout.family.references.reach_text_encoder:
            reason = f"{layout.family.name} encodes a caption together with images, so its tags cannot vary by step."
            yield fixable("FAMILY_UNSUPPORTED", field, reason, [f"{field}.{each}=null" for each in TAG_KEYS])
        if dataset.generate and layout.family.references and layout.family.references.are_required:
            yield cannot_generate(field, f"{layout.family.name} needs a reference image")
            continue
        name = "reference_columns" if dataset.reference_columns else "references"
        yield from _count_problems(reference_count(dataset), layout.family, f"{field}.{name}")


def edit_problems(spec: RunSpec, layout: Layout) -> Iterator[Problem]:
    for index, edit in enumerate(spec.validation.edits[:MAX_PROMPTS]):
        field = f"validation.edits[{index}].references"
        if not edit.references or not all(edit.references):
            reason = "The edit lacks a reference image."
            fix = "Give its path, or move the prompt to validation.prompts."
            yield Problem(code="REQUIRED", field=field, reason=reason, fix=fix)
            continue
        if not layout.family.starts_from_image:
            yield from _count_problems(len(edit.references), layout.family, field)
        elif len(edit.references) > 1:
            reason = f"A clip starts from one image, and this has {len(edit.references):,}."
            yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix="Give one.")
        yield from (problem for path in edit.references for problem in path_problems(path, field))


def _count_problems(count: int, family: FamilyFacts, field: str) -> Iterator[Problem]:
    references = family.references
    if count and not references:
        editors = [each for each in FAMILIES.values() if each.references]
        editors = [each for each in editors if each.single_file == family.single_file] or editors
        fix = f"Use an edit model, such as {' or '.join(each.published[0] for each in editors)}."
        fix += " For a single file, name it in model.pipeline."
        if family.starts_from_image:
            fix = "Leave them out: each clip's own first frame is its image."
        yield Problem(
            code="FAMILY_UNSUPPORTED", field=field, reason=f"{family.name} takes no reference images.", fix=fix
        )
    elif references and count > references.max_count:
        reason = f"A sample has {count:,} reference images, and {family.name} takes at most {references.max_count}."
        yield Problem(code="OUT_OF_RANGE", field=field, reason=reason, fix="Give fewer.")
    elif references and references.are_required and not count:
        fix = "Name a folder of them in `references`, or a table's column in `reference_columns`."
        yield Problem(code="REQUIRED", field=field, reason=f"{family.name} needs reference images to edit.", fix=fix)

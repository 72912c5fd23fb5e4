"""Checks the keys of a dataset of class images."""

from collections.abc import Iterator

from tunerd_proto.v1 import DatasetSpec, Problem
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.values import Range, choice_problems, range_problems

WEIGHT, GENERATED = Range(0, 100, 1, open_low=True), Range(1, 100_000, 200)
FILE_KEYS = (
    *("path", "image_folder", "image_column", "caption_column", "masks", "mask_column", "alpha_mask"),
    *("conditioning", "conditioning_column", "references", "reference_columns"),
)


def prior_problems(dataset: DatasetSpec, field: str) -> Iterator[Problem]:
    yield from choice_problems(f"{field}.prior_target", dataset.prior_target or "images", ("images", "base"))
    if dataset.HasField("prior_preservation"):
        yield from range_problems(f"{field}.prior_preservation", dataset.prior_preservation, WEIGHT)
    if not dataset.HasField("generate"):
        if dataset.prior_target == "base" and not dataset.HasField("prior_preservation"):
            yield _only_for_class_images(field, "prior_target")
        return
    yield from range_problems(f"{field}.generate", dataset.generate, GENERATED)
    if field.startswith("validation"):
        reason, fix = "Held-out images cannot be generated.", "Give a folder of real images, or remove this dataset."
        yield Problem(code="UNKNOWN_VALUE", field=f"{field}.generate", reason=reason, fix=fix)
    elif given := [key for key in FILE_KEYS if getattr(dataset, key)]:
        reason = f"Generated images have no files, so the dataset cannot have both `generate` and `{given[0]}`."
        fixes = ([f"{field}.{key}=null" for key in keys] for keys in (["generate"], given))
        yield fixable("UNKNOWN_VALUE", f"{field}.generate", reason, *list(fixes)[not dataset.path :])
    elif not dataset.caption.isprintable() or not (dataset.caption.strip() or dataset.captions == "none"):
        reason = "To generate class images, the dataset needs a `caption` of one line."
        yield fixable("REQUIRED", f"{field}.caption", reason, [f"{field}.caption=a photo of a person"])
    elif not dataset.HasField("prior_preservation"):
        yield _only_for_class_images(field, "generate")


def cannot_generate(field: str, why: str) -> Problem:
    fix = "Give a folder of class images as the dataset's `path`, in place of `generate`."
    return Problem(
        code="FAMILY_UNSUPPORTED", field=f"{field}.generate", reason=f"{why}, which a generated image lacks.", fix=fix
    )


def base_target_problems(dataset: DatasetSpec, field: str, method: str) -> Iterator[Problem]:
    if dataset.prior_target == "base" and method not in ADAPTERS:
        reason = f"The base model's prediction comes from switching an adapter off, and {method} trains no adapter."
        yield fixable("WRONG_METHOD", f"{field}.prior_target", reason, [f"{field}.prior_target=images"])


def _only_for_class_images(field: str, key: str) -> Problem:
    reason = f"`{key}` is for class images, and the dataset has no `prior_preservation`."
    return fixable("REQUIRED", f"{field}.prior_preservation", reason, [f"{field}.prior_preservation=1"])

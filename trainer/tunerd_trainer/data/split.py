"""How many images `validation.split` holds out, and whether there are that many to spare."""

from collections.abc import Iterator

from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.problems import fixable


def split_count(split: float, images: int) -> int:
    return int(split) if split >= 1 or not split else max(1, round(split * images))


def split_problems(spec: RunSpec, images: int, spare: int, trained_before: int = 0) -> Iterator[Problem]:
    """`spare` of the `images` can be held out. `trained_before` cannot, since the starting checkpoint saw them."""
    if (count := split_count(spec.validation.split, images)) <= spare:
        return
    overrides = [f"validation.split={spare if trained_before else max(1, spare // 10) if spare else 0}"]
    if not spare and not spec.validation.datasets:  # These need held-out images, and there would be none.
        overrides += [f"{key}=null" for key in ("gates", "early_stopping") if getattr(spec, key).ListFields()]
    reason = f"The split holds out {count:,} of {images:,} images"
    if not trained_before:
        yield fixable("OUT_OF_RANGE", "validation.split", f"{reason}, and each dataset must keep one.", overrides)
        return
    reason += f", but only {spare:,} can be spared: the loss on images that the checkpoint trained on would be too low."
    problem = fixable("ALREADY_TRAINED_ON", "validation.split", reason, overrides)
    problem.fix += ", or give new images as validation.datasets, or start from the base model."
    yield problem

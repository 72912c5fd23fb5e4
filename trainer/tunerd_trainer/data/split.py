"""How many images `validation.split` holds out, and whether there are that many to spare."""

from collections.abc import Iterator

from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.problems import fixable


def split_count(split: float, images: int) -> int:
    return int(split) if split >= 1 or not split else max(1, round(split * images))


def split_problems(spec: RunSpec, images: int, spare: int, trained_before: int = 0) -> Iterator[Problem]:
    """`spare` of the `images` may be held out. `trained_before` may not, since the first weights have seen them."""
    if (count := split_count(spec.validation.split, images)) <= spare:
        return
    remedy = [f"validation.split={spare if trained_before else max(1, spare // 10) if spare else 0}"]
    if not spare and not spec.validation.datasets:  # Nothing is left for these to judge.
        remedy += [f"{key}=null" for key in ("gates", "early_stopping") if getattr(spec, key).ListFields()]
    reason = f"It holds out {count:,} of {images:,} images"
    if not trained_before:
        yield fixable("OUT_OF_RANGE", "validation.split", f"{reason}, and each dataset must keep one.", remedy)
        return
    reason += (
        f", but only {spare:,} can be spared: the loss on those that the checkpoint was trained on would flatter it."
    )
    problem = fixable("ALREADY_TRAINED_ON", "validation.split", reason, remedy)
    problem.fix += ", or give new images as validation.datasets, or start from the base model."
    yield problem

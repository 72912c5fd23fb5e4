"""The defaults that the file `lora.init` implies, and warnings about a LoRA file's weights that are passed over."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import PurePosixPath

from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.models.layout import LORA_FILES
from tunerd_trainer.models.lora_contents import (
    FileLayer,
    LoraContents,
    column_dora_problem,
    lora_contents,
    method_for,
    unusable_lora,
)
from tunerd_trainer.models.lora_names import target_for
from tunerd_trainer.models.sources import ModelSource
from tunerd_trainer.problems import ProblemError, fixable
from tunerd_trainer.spec.defaults import DEFAULT_RANK

INIT, WITHOUT_TEXT = "lora.init", "lora.text_encoders=false"


def with_init_defaults(given: RunSpec, source: ModelSource) -> RunSpec:
    """Fills in the adapter's unset keys so that it can hold the file. Raises if no adapter can."""
    if INIT not in source.lora_shapes or given.method not in ("", *ADAPTERS):
        return given
    spec, family = deepcopy(given), source.layout.family
    lora = spec.lora
    layers = _contents(source, INIT, with_text=lora.text_encoders or not lora.HasField("text_encoders")).layers
    if problems := list(_problems(layers, spec, source)):
        raise ProblemError(problems)
    spec.method = spec.method or method_for(layers)
    if any(each.place.text_encoder for each in layers):
        lora.text_encoders = True
    if not lora.HasField("rank"):
        lora.rank = max(DEFAULT_RANK, *(each.rank for each in layers))
    if not lora.targets:
        names = (name for each in layers if not each.place.text_encoder for name in each.place.layers)
        needed = sorted({target_for(name, family.lora_targets) for name in names})
        lora.targets.extend(dict.fromkeys([*family.lora_targets, *needed]))
    if not lora.HasField("factor") and spec.method == "lokr" and (factor := _lokr_factor(layers)):
        lora.factor = factor
    return spec


def unread_lora_warnings(spec: RunSpec, source: ModelSource) -> Iterator[Problem]:
    for key in (key for key in source.lora_shapes if key != INIT or spec.method in ADAPTERS):
        contents = _contents(source, key, with_text=key == INIT and spec.lora.text_encoders)
        why = "lora.text_encoders is false" if key == INIT else "an assistant applies only to the denoiser"
        if keys := contents.unread_text:
            reason = f"The text encoder weights in {key}, such as {keys[0]}, are passed over, since {why}."
            yield Problem(code="NO_EFFECT", field=key, reason=reason)
        if keys := contents.embeddings:
            reason = f"The textual inversions in {key}, such as {keys[0]}, are passed over, and are in no export."
            yield Problem(code="NO_EFFECT", field=key, reason=reason)


def _contents(source: ModelSource, key: str, *, with_text: bool) -> LoraContents:
    refuse = partial(unusable_lora, PurePosixPath(source.files[LORA_FILES[key][0]][1]).name, key)
    return lora_contents(source.lora_shapes[key], source.layout, refuse, with_text=with_text)


def _problems(layers: list[FileLayer], spec: RunSpec, source: ModelSource) -> Iterator[Problem]:
    family = source.layout.family
    for place in (each.place for each in layers if each.place.text_encoder):
        if place.is_clip and place.text_encoder not in family.clip_encoders:
            reason = f"{spec.lora.init} is for another model: {family.name} has no CLIP as its {place.text_encoder}."
            yield Problem(
                code="LORA_MISMATCH", field=INIT, reason=reason, fix="Give a LoRA that was trained for this model."
            )
            break
        if not place.is_clip:
            reason = (
                f"{spec.lora.init} adapts a text encoder that is not a CLIP (see {place.name}), which tunerd does not "
                "train. The run can start from the file's denoiser weights alone."
            )
            yield fixable("LORA_MISMATCH", INIT, reason, [WITHOUT_TEXT])
            break
    if spec.export.format == "diffusers" and any(each.scales_columns for each in layers):
        yield column_dora_problem()


def _lokr_factor(layers: list[FileLayer]) -> int:
    """The side of the file's small factors, if it was evidently set: most have it, and none has a longer one."""
    sides = Counter(side for each in layers for side in each.shapes.get("w1", ()))
    return max(sides) if sides and sides[max(sides)] > sides.total() / 2 else 0

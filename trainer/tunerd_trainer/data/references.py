"""The size at which an edit model gets a reference image, and the references of validation prompts."""

import hashlib
import math

from tunerd_proto.dataset_files import REFERENCE
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.buckets import CENTRE, Size, buckets_for, nearest_bucket
from tunerd_trainer.data.images import decode
from tunerd_trainer.data.samples import Asset, Crop, Geometry, are_aligned
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import printable
from tunerd_trainer.storage.paths import Storage

MAX_ASPECT_RATIO = 8
SAME_SCALE = 0.05  # An aligned reference takes its target's very size, if its own differs by less than this.


def reference_geometry(layout: Layout, side: int, source: Size, target: Geometry | None = None) -> Geometry:
    """A reference keeps its own shape, unless it has its target's. Raises ValueError if it is too narrow.

    The two are then taken for a picture before and after an edit, and get the same crop. Otherwise the model would
    learn to zoom and shift.
    """
    assert layout.family.references  # The handshake refuses references for other families.
    _require_usable_shape(source)
    own = layout.family.references.size(source, side, layout.canvas)
    if not target or not are_aligned(source, target.source):
        return Geometry(source, own)
    scale = math.sqrt(math.prod(own) / math.prod(target.bucket))
    scaled = Size(*(layout.canvas.nearest(each * scale) for each in target.bucket))
    return Geometry(source, target.bucket if abs(scale - 1) < SAME_SCALE else scaled)


def edit_references(storage: Storage, layout: Layout, spec: RunSpec, index: int) -> tuple[Crop, ...]:
    """Reads the references of `validation.edits[index]`, as their files are now."""
    dataset, crops = spec.datasets[0], []
    for path in spec.validation.edits[index].references:
        sha256, size = read_edit_reference(storage, path, index)
        if layout.family.starts_from_image:
            sizes = buckets_for(spec.validation.resolution.partition(",")[0], layout.canvas)
            geometry = Geometry(size, nearest_bucket(size, sizes))
        else:
            geometry = reference_geometry(layout, layout.edit_side(spec), size)
        asset = Asset(Location(path), sha256, REFERENCE, geometry)
        crops.append(Crop(asset, dataset.background, *geometry, CENTRE, flipped=False))
    return tuple(crops)


def read_edit_reference(storage: Storage, path: str, index: int) -> tuple[str, Size]:
    """The SHA-256 and the size of one reference of `validation.edits[index]`."""
    field = f"validation.edits[{index}].references"
    try:
        if not storage.file(path):
            fix = "Give an image file. To send one to a daemon on another machine, add --upload."
            raise refusal("DATASET_NOT_FOUND", f"{printable(path)} is not a file.", fix, field=field)
        data = storage.read(path)
        _require_usable_shape(size := Size(*decode(path, data).size))
    except (OSError, ValueError) as error:
        reason = f"{printable(path)} cannot be used as a reference: {getattr(error, 'strerror', None) or error}."
        raise refusal("DATASET_UNREADABLE", reason, "Replace the file, or give another.", field=field) from error
    return hashlib.sha256(data).hexdigest(), size


def _require_usable_shape(source: Size) -> None:
    if max(source) > MAX_ASPECT_RATIO * min(source):
        raise ValueError(f"a reference image is {source}, and its sides may differ by at most {MAX_ASPECT_RATIO} times")

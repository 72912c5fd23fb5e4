"""The files that a validation refers to."""

from tunerd_proto.v1 import Artifact, Validation


def files_of(validation: Validation) -> list[Artifact]:
    """Each once, and those of the first image first."""
    images = (*validation.images, *validation.drift_images)
    files = (each for image in images for each in (image.artifact, *image.references, image.nearest.artifact))
    return list({each.name: each for each in files if each.name}.values())

"""`python -m tunerd_trainer.demo.faces FOLDER` writes the photographs for `tunerd demo --pretrained`.

They are the 100 faces that scikit-image ships, from Labeled Faces in the Wild (Huang, Mattar, Lee and Learned-Miller).
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import lfw_subset

FOLDERS = {"few-faces": range(20), "all-faces": range(92), "held-out-faces": range(92, 100)}


def write_faces(folder: Path, numbers: range) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, face in zip(numbers, lfw_subset()[numbers], strict=True):
        Image.fromarray(np.round(255 * face).astype(np.uint8)).save(folder / f"{number:02d}.png")
    return folder


if __name__ == "__main__":
    for name, numbers in FOLDERS.items():
        write_faces(Path(sys.argv[1], name), numbers)

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from tests.support.daemon import cli

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def pixels_in(folder):
    return np.stack([np.asarray(Image.open(path), dtype=float) for path in sorted(folder.iterdir())])


def features(images):
    """The red channel, which both inks fill, at the 8 x 8 of the original digits."""
    small = images[..., 0].reshape(len(images), 8, 4, 8, 4).mean(axis=(2, 4)).reshape(len(images), -1)
    return small / small.max(axis=1, keepdims=True)


@pytest.mark.slow
def test_the_demo_draws_the_digits_asked_for_and_its_swap_changes_their_colour(tmp_path):
    result = cli("demo", "--output", tmp_path)

    assert result.returncode == 0, result.stderr
    assert "$ tunerd swap lora orange.yaml" in result.stdout
    assert Image.open(tmp_path / "contact-sheet.png").width > 600
    digits = load_digits()
    classifier = SVC(C=10).fit(digits.data / digits.data.max(axis=1, keepdims=True), digits.target)
    folders = [tmp_path / "images" / name for name in ("base", "lora/step-000100", "lora/step-000400")]
    base, before, after = map(pixels_in, folders)
    asked = [WORDS.index(path.stem.partition("-")[2]) for folder in folders for path in sorted(folder.iterdir())]
    read = classifier.predict(features(np.concatenate([base, before, after])))
    blue_share = [images[..., 2].sum() / images[..., 0].sum() for images in (before, after)]
    print(f"{(read == asked).sum()} of {len(asked)} read as asked; blue / red: {np.round(blue_share, 2)}")
    assert (read == asked).mean() >= 0.9
    assert blue_share[0] > 0.85
    assert blue_share[1] < 0.15


def test_the_demo_never_clears_a_folder_that_is_not_its_own(tmp_path):
    (tmp_path / "model").mkdir()

    result = cli("demo", "--output", tmp_path)

    assert (result.returncode, [path.name for path in tmp_path.iterdir()]) == (2, ["model"])

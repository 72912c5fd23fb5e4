import numpy as np
import pytest
from PIL import Image

from tests.support.daemon import cli

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def pixels_in(folder):
    return np.stack([np.asarray(Image.open(path), dtype=float) for path in sorted(folder.glob("*.png"))])


def read_digits(images, examples):
    """Each is read as the example whose red channel, which both inks fill, is most like its own."""
    paths = sorted(examples.glob("*.png"))
    known, unknown = (each[..., 0].reshape(len(each), -1) for each in (pixels_in(examples), images))
    nearest = np.corrcoef(unknown, known)[: len(unknown), len(unknown) :].argmax(axis=1)
    return np.array([WORDS.index(paths[index].with_suffix(".txt").read_text()) for index in nearest])


@pytest.mark.full
def test_the_demo_generates_the_digits_asked_for_and_its_swap_changes_their_colour(tmp_path):
    result = cli("demo", "--output", tmp_path)

    assert result.returncode == 0, result.stderr
    assert "$ tunerd swap lora orange.yaml" in result.stdout
    assert Image.open(tmp_path / "contact-sheet.png").width > 600
    folders = [tmp_path / "images" / name for name in ("base", "lora/step-000100", "lora/step-000400")]
    base, before, after = map(pixels_in, folders)
    asked = [WORDS.index(path.stem.partition("-")[2]) for folder in folders for path in sorted(folder.iterdir())]
    read = read_digits(np.concatenate([base, before, after]), tmp_path / "white-digits")
    blue_share = [images[..., 2].sum() / images[..., 0].sum() for images in (before, after)]
    print(f"{(read == asked).sum()} of {len(asked)} read as asked; blue / red: {np.round(blue_share, 2)}")
    assert (read == asked).mean() >= 0.9
    assert blue_share[0] > 0.85
    assert blue_share[1] < 0.15


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_pretrained_demo_passes_its_gate_and_turns_the_images_to_grey_faces(tmp_path):
    result = cli("demo", "--pretrained", "--output", tmp_path, env={"HF_HUB_OFFLINE": "0"})

    assert result.returncode == 0, result.stderr
    assert all(
        words in result.stdout + result.stderr
        for words in ("PAUSED at step", "dataset revision 2", "Gates passed: 1 of 1")
    )
    base, _, tuned = (pixels_in(folder) for folder in sorted((tmp_path / "images" / "faces").iterdir()))
    mean_face = np.mean([Image.open(path).resize((32, 32)) for path in (tmp_path / "held-out-faces").iterdir()], axis=0)
    likeness = [
        np.mean([np.corrcoef(one.mean(2).ravel(), mean_face.ravel())[0, 1] for one in each]) for each in (base, tuned)
    ]
    print(f"correlation with the mean held-out face: {np.round(likeness, 2)}")
    assert likeness[1] > likeness[0] + 0.2
    assert tuned.std(axis=3).mean() < 0.5 * base.std(axis=3).mean()


def test_the_demo_never_clears_a_folder_that_is_not_its_own(tmp_path):
    (tmp_path / "model").mkdir()

    result = cli("demo", "--output", tmp_path)

    assert (result.returncode, [path.name for path in tmp_path.iterdir()]) == (2, ["model"])


def test_nor_one_of_its_own_that_has_been_added_to(tmp_path):
    (tmp_path / ".tunerd-demo").write_text("{}")
    (theirs := tmp_path / "state" / "runs" / "mine" / "log.txt").parent.mkdir(parents=True)
    theirs.touch()

    assert (cli("demo", "--output", tmp_path).returncode, theirs.exists()) == (2, True)

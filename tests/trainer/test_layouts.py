"""A dataset as another tool left it gives the clean folder's samples, or a refusal whose fix gives them."""

import io
import json
import re
import shlex
import subprocess
import zipfile

import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from tests.support.data import picture
from tests.support.layouts import KOHYA, LAYOUTS, OTHER, PAIRED_ROWS, REFUSED, each, pushed, under, zipped
from tests.support.scans import CAPTIONS, CLEAN, IMAGES, RECORDS, A, B, C, beside, contents, lines, scan_dataset
from tunerd import load_spec
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.paths import Storage


def refusal_of(scan, *arguments, **settings):
    with pytest.raises(ProblemError) as raised:
        scan(*arguments, **settings)
    return raised.value.problems[0]


def overrides_in(fix):
    return [shlex.split(word)[0].rstrip(",") for word in re.findall(r"--set ('[^']*'|\S+='[^']*'|\S+)", fix)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_clean_folders_samples_and_pixels(name, scan, tmp_path):
    files, settings = LAYOUTS[name]

    scanned = scan(files, **settings)

    assert (contents(scanned), scanned.skips) == (CLEAN, [])
    read_again = read_crops(Storage(tmp_path), [crop for each in scanned.samples for crop in plain_view(each).crops()])
    assert [image.tobytes() for image in read_again] == [picture((32, 32), seed).tobytes() for seed in range(3)]


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_what_it_found_and_its_first_fix_works(name, scan, tmp_path):
    files, settings, words = REFUSED[name]

    problem = refusal_of(scan, files, **settings)

    assert re.search(words, problem.reason)
    fix = problem.fix.partition(", or ")[0]
    for command in re.findall(r"`(.*)`", fix):
        subprocess.run(["sh", "-c", command], check=True)
    spec = load_spec({"datasets": [{"path": tmp_path / "data" / settings.get("path", "")}]}, overrides_in(fix)[:1])
    assert contents(scan_dataset(spec.datasets[0], tmp_path / "cache")) == CLEAN


@pytest.mark.parametrize("settings", [{}, {"caption": "x"}])
@pytest.mark.parametrize("archive", ["", "my project.zip"])
def test_a_kohya_project_is_refused_with_its_subject_and_class_datasets(archive, settings, scan, tmp_path):
    files = under("img/5_zwx fox", IMAGES) | {"reg/1_fox/0.png": OTHER} | each("model/sample/{}_e000001_00.png")

    problem = refusal_of(scan, {archive: zipped(under("fox", files))} if archive else files, archive, **settings)

    datasets = load_spec({"datasets": [{"path": tmp_path / "data" / archive}]}, overrides_in(problem.fix)).datasets
    samples = [scan_dataset(dataset, tmp_path / "cache").samples for dataset in datasets]
    assert [[(each.captions[0], each.repeats) for each in own] for own in samples] == [
        [("zwx fox", 5)] * 3,
        [("fox", 1)],
    ]
    assert [dataset.prior_preservation for dataset in datasets] == [0, 1]


@pytest.mark.parametrize(
    "files",
    [
        LAYOUTS["caches and samples"][0],
        LAYOUTS["unused masks and conditioning images"][0],
        LAYOUTS["an imagefolder with two image columns"][0],
    ],
    ids=["samples", "masks", "columns"],
)
def test_one_caption_for_all_does_not_make_targets_of_the_other_images(files, scan):
    scanned = scan(files, caption="x")

    assert contents(scanned) == [(data, ("x",)) for data in (A, B, C)]
    assert [note for note in scanned.notes if note.startswith("Ignored") and ".png" in note]


SPLITS = ["train", "Train", "", "test"]
SPLIT_ROWS = [row | {"split": split} for row, split in zip([*RECORDS, {"image": "d.png"}], SPLITS, strict=True)]


@pytest.mark.parametrize(
    "files",
    [
        IMAGES | {"d.png": OTHER, "d.txt": "x", "metadata.jsonl": lines(SPLIT_ROWS)},
        {"0.parquet": pushed([A, B, C, OTHER], text=[*CAPTIONS, "x"], split=SPLITS)},
    ],
    ids=["files", "embedded"],
)
def test_the_rows_of_other_splits_are_ignored_and_noted(files, scan):
    scanned = scan(files)

    assert (contents(scanned), scanned.skips) == (CLEAN, [])
    assert "`split` column" in "".join(scanned.notes)


def test_a_captioned_photo_of_a_mask_is_a_target(scan):
    assert len(scan({"a.png": A, "a.txt": "a fox", "a_mask.png": B, "a_mask.txt": "a fox in a mask"}).samples) == 2


def test_a_column_goes_by_the_name_that_hugging_face_gives_its_feature(scan):
    scanned = scan(IMAGES | each("x{}.png") | {"metadata.jsonl": PAIRED_ROWS}, conditioning_column="edge")

    assert [sample.assets[1].location.path[-6:] for sample in scanned.samples] == ["xa.png", "xb.png", "xc.png"]


@pytest.mark.parametrize(
    ("files", "settings", "note"),
    [
        ({"t": pushed([A], text=["a fox"], conditioning_image=[B])}, {}, "name it in `conditioning_column`"),
        ({"t": "image,caption,tags\na.png,a fox,red"}, {}, "`tags` are not part of the captions"),
        ({"t": json.dumps({"a": KOHYA["a"]})}, {"caption_column": "caption"}, "^$"),
    ],
)
def test_a_column_that_is_not_used_is_noted_unless_the_spec_chose(files, settings, note, scan):
    scanned = scan(IMAGES | files, "t", **settings)

    assert contents(scanned) == [(A, ("a fox",))]
    assert re.search(note, "".join(scanned.notes))


@pytest.mark.parametrize("old", ["/old", "{}"])
def test_a_missing_image_of_a_moved_table_is_not_taken_for_another_of_its_name(old, scan, tmp_path):
    rows = ({"image": f"{old.format(tmp_path / 'data')}/{name}", "text": name} for name in ("birds/a.png", "a.png"))

    scanned = scan({"a.png": A, "t": lines(rows)}, "t")

    assert (contents(scanned), len(scanned.skips)) == ([(A, ("a.png",))], 1)


@pytest.mark.parametrize(
    ("files", "path", "words"),
    [
        (each("{}.npz", b"PK"), "", "only files that end in .npz. Latents"),
        ({"0.parquet": "version https://git-lfs.github.com/spec/v1\n"}, "", "git lfs pull"),
        ({"d.zip": zipped(beside())[:-30]}, "d.zip", "d.zip cannot be read as an archive"),
        ({"d.zip": zipped(beside(), zipfile.ZIP_BZIP2)}, "d.zip", "another method than Deflate"),
        ({"d.tar": "not a tar"}, "d.tar", "d.tar cannot be read as an archive"),
        ({"t": LAYOUTS["a saved dataset"][0]["data-00000-of-00002.arrow"][:-900]}, "t", "damaged after row 0"),
    ],
    ids=lambda value: "",
)
def test_what_cannot_be_read_is_named_truthfully(files, path, words, scan):
    assert words in refusal_of(scan, files, path).reason


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_archive_with_two_files_of_one_name_is_refused(scan):
    with zipfile.ZipFile(data := io.BytesIO(zipped(beside())), "a") as archive:
        archive.writestr("a.png", OTHER)

    assert "several files named a.png" in refusal_of(scan, {"d.zip": data.getvalue()}, "d.zip").reason


def test_a_damaged_member_of_an_archive_costs_no_other(scan):
    archive = zipped(beside() | {"d.png": OTHER, "d.txt": "x"}, zipfile.ZIP_STORED)

    scanned = scan({"d.zip": archive.replace(OTHER, OTHER[::-1])}, "d.zip")

    assert contents(scanned) == CLEAN
    assert [(skip.name[-11:], "Damaged" in skip.reason) for skip in scanned.skips] == [("d.zip/d.png", True)]


@pytest.mark.parametrize("code_page", ["utf-8", "cp932"])
def test_a_zips_names_may_be_in_any_code_page(code_page, scan):
    name = "小川のそばの小さなイモリ".encode(code_page)
    archive = zipped({f"3_{'x' * len(name)}/a.png": A}).replace(b"x" * len(name), name)

    (sample,) = scan({"d.zip": archive}, "d.zip").samples

    assert (sample.captions, sample.repeats) == ((name.decode(code_page),), 3)


def test_an_archive_is_read_only_within_the_allowed_paths(tmp_path):
    (tmp_path / "d.zip").write_bytes(zipped(IMAGES))
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link.zip").symlink_to(tmp_path / "d.zip")

    with pytest.raises(ProblemError, match="outside the daemon's allowed paths"):
        Storage(tmp_path, AllowedPaths([str(allowed)])).read(f"{allowed}/link.zip/a.png")


TEXT = "a café & a fox"
XMP = '<x:xmpmeta><dc:description><rdf:Alt><rdf:li xml:lang="x-default">a café &amp; a fox</rdf:li></rdf:Alt></dc:description></x:xmpmeta>'.encode()  # noqa: E501
PARAMETERS = f"{TEXT} <lora:fur:0.8>\nNegative prompt: blurry\nSteps: 20, Sampler: Euler a"
GRAPH = {
    "3": {"class_type": "KSampler", "inputs": {"positive": ["9", 0], "negative": ["9", 1]}},
    "9": {"class_type": "ControlNetApplyAdvanced", "inputs": {"positive": ["7", 0], "negative": ["6", 0]}},
    "6": {"class_type": "CLIPTextEncode", "inputs": {"text": "blurry", "clip": ["4", 1]}},
    "7": {"class_type": "CLIPTextEncode", "inputs": {"text": TEXT, "clip": ["4", 1]}},
}


def saved(kind, **options):
    picture((32, 32), 0).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def with_text(**chunks):
    info = PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    return saved("PNG", pnginfo=info)


def exif(comment=None, **tags):
    block = Image.Exif()
    block.update({ExifTags.Base[name]: value for name, value in tags.items()})
    if comment:
        block.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + comment.encode("utf-16-be")
    return block


def with_iptc(text):
    record = b"\x1c\x02\x78" + len(text).to_bytes(2) + text
    resource = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + len(record).to_bytes(4) + record
    return saved("JPEG", extra=b"\xff\xed" + (len(resource) + 2).to_bytes(2) + resource)


EMBEDDED = {
    "XMP, over a camera's EXIF": saved("JPEG", xmp=XMP, exif=exif(ImageDescription="SONY DSC")),
    "IPTC": with_iptc(TEXT.encode()),
    "EXIF": saved("JPEG", exif=exif(ImageDescription=TEXT.encode())),
    "AUTOMATIC1111's PNG": with_text(parameters=PARAMETERS),
    "AUTOMATIC1111's JPEG": saved("JPEG", exif=exif(PARAMETERS)),
    "SwarmUI": with_text(parameters=json.dumps({"sui_image_params": {"prompt": TEXT}})),
    "InvokeAI": with_text(invokeai_metadata=json.dumps({"positive_prompt": TEXT})),
    "ComfyUI's PNG": with_text(prompt=json.dumps(GRAPH), workflow="{}"),
    "ComfyUI's WebP": saved("WEBP", exif=exif(Model=f"prompt:{json.dumps(GRAPH)}", ImageDescription="workflow:{}")),
}
TWO_PROMPTS = GRAPH | {"5": {"class_type": "BasicGuider", "inputs": {"conditioning": ["6", 0]}}}
NOT_CAPTIONS = {
    "bare.png": A,
    "camera.jpg": saved("JPEG", exif=exif("Screenshot", ImageDescription="OLYMPUS DIGITAL CAMERA   ")),
    "malformed.png": with_text(prompt="[1]", parameters='{"prompt": 1}'),
    "two.png": with_text(prompt=json.dumps(TWO_PROMPTS)),
}


@pytest.mark.parametrize("name", EMBEDDED)
def test_a_caption_can_come_from_the_image_file_itself(name, scan):
    scanned = scan({"a.png": EMBEDDED[name], "a.txt": "other"} | NOT_CAPTIONS, captions="embedded")

    assert [sample.captions for sample in scanned.samples] == [(TEXT,)]
    assert [skip.name.rpartition("/")[2] for skip in scanned.skips if "no description" in skip.reason] == [
        *NOT_CAPTIONS
    ]

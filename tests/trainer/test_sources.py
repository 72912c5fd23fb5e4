"""However a dataset is kept, it gives the same images with the same captions, or says what is wrong."""

import base64
import errno
import io
import itertools
import json
import os
import re
import unicodedata

import pytest

from tests.support.data import picture
from tests.support.scans import (
    CAPTIONS,
    CLEAN,
    IMAGES,
    RECORDS,
    ROWS,
    A,
    B,
    C,
    beside,
    contents,
    delimited,
    in_parquet,
    lines,
    png,
)
from tunerd_trainer.data import scan_files
from tunerd_trainer.data import scanner as examination
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage import local
from tunerd_trainer.storage.paths import Storage

FOLDERS = {
    "txt": beside(),
    "caption": beside(".caption"),
    "upper case": {name.upper(): content for name, content in beside().items()},
    "caption in another case": beside(".TXT"),
    "after the whole name": beside(".png.txt"),
    "bom": beside(encode=lambda text: text.encode("utf-8-sig")),
    "utf-16": beside(encode=lambda text: text.encode("utf-16")),
    "cp1252": beside(encode=lambda text: text.encode("cp1252")),
    "decomposed": beside(encode=lambda text: unicodedata.normalize("NFD", text)),
    "several lines": beside(encode=lambda text: " " + text.replace(" ", "\r\n") + "\r\n\r\n"),
    "an empty table": beside() | {"metadata.jsonl": ""},
    "nested": {f"{name[0]}/deep/{name}": content for name, content in beside().items()},
    "wrong extension": {name.replace(".png", ".jpg"): content for name, content in beside().items()},
    "no extension": {name.removesuffix(".png"): content for name, content in beside().items()},
    "odd names": {f"[1] *.v2 %20\n\udce9{name}": content for name, content in beside().items()},
    "litter": beside() | dict.fromkeys(("._a.png", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", "@eaDir/a.png"), A),
    "an ellipsis": {f"...{name}": content for name, content in beside().items()},
    "raw twins and videos": beside() | {"a.dng": b"II*", "a.mp4": b"video"},
    "metadata about something else": beside() | {"metadata.csv": "file_name,label", "metadata.json": '{"title": "x"}'},
    "splits": {f"train/{name}": content for name, content in beside().items()} | {"test/d.png": A, "test/d.txt": "x"},
    "shards of two splits, and a banner": {
        "data/train-00000-of-00001.parquet": in_parquet(image=[A, B, C], text=CAPTIONS),
        "data/test-00000-of-00001.parquet": in_parquet(image=[C], text=["x"]),
        "banner.png": A,
    },
    "metadata.jsonl": IMAGES | {"metadata.jsonl": lines({"file_name": name, "text": text} for name, text in ROWS)},
    "metadata.csv": {f"train/{name}": data for name, data in (IMAGES | {"metadata.csv": delimited()}).items()},
    "parquet shards": {
        "data/0.parquet": in_parquet(image=[A, B], text=CAPTIONS[:2]),
        "data/1.parquet": in_parquet(image=[C], text=CAPTIONS[2:]),
    },
}
TABLES = {
    "csv": delimited(),
    "tsv": delimited(delimiter="\t"),
    "semicolons and crlf": delimited(delimiter=";", lineterminator="\r\n"),
    "pipes": delimited(delimiter="|"),
    "bom": delimited().encode("utf-8-sig"),
    "utf-16": delimited(delimiter="\t").encode("utf-16"),
    "cp1252": delimited().encode("cp1252"),
    "title": "Our pictures, spring\n\n" + delimited(),
    "title like a header": "Images, spring\n" + delimited(),
    "tabs and no header": delimited(ROWS[0], ROWS[1:], delimiter="\t"),
    "lists of one": lines({"images": [name], "captions": [text]} for name, text in ROWS),
    "empty rows": delimited(rows=[(), ROWS[0], ("", ""), *ROWS[1:], ()]),
    "several lines": delimited(rows=[(name, text.replace(" ", "\n")) for name, text in ROWS]),
    "other names": delimited((" Prompt", "id", "File Name"), [(text, 1, name) for name, text in ROWS]),
    "no header": delimited(ROWS[0], ROWS[1:]),
    "backslashes": delimited(rows=[(f".\\{name}", text) for name, text in ROWS]),
    "windows paths": delimited(rows=[(f"C:\\Users\\me\\{name.upper()}", text) for name, text in ROWS]),
    "stems": delimited(rows=[(name[0], text) for name, text in ROWS]),
    "base64": delimited(rows=[(base64.b64encode(IMAGES[name]).decode(), text) for name, text in ROWS]),
    "jsonl": lines(RECORDS),
    "json": json.dumps(RECORDS, indent=2),
    "terminal colours": lines({"image": name, "text": f"\x1b[1;32m{text}\x1b[0m"} for name, text in ROWS),
    "json under a key": json.dumps({"version": 1, "data": RECORDS}),
    "json by name": json.dumps(dict(ROWS)),
    "kohya's json": json.dumps({name[0]: {"caption": text} for name, text in ROWS}),
    "parquet of paths": in_parquet(path=list(IMAGES), caption=CAPTIONS),
    "parquet of bytes": in_parquet(image=[A, B, C], text=CAPTIONS),
    "hugging face's parquet": in_parquet(image=[{"bytes": data, "path": None} for data in (A, B, C)], text=CAPTIONS),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_any_folder_gives_the_clean_result(name, scan):
    scanned = scan(FOLDERS[name])

    assert (contents(scanned), scanned.skips) == (CLEAN, [])


@pytest.mark.parametrize("file", ["table.parquet", "table.csv"])
@pytest.mark.parametrize("name", TABLES)
def test_any_table_gives_the_clean_result_whatever_it_is_called(name, file, scan, tmp_path):
    scanned = scan(IMAGES | {file: TABLES[name]}, file)

    assert (contents(scanned), scanned.skips) == (CLEAN, [])
    read_again = read_crops(Storage(tmp_path), [plain_view(scanned.samples[index]).crops()[0] for index in (0, 2, 2)])
    assert [image.tobytes() for image in read_again] == [picture((32, 32), seed).tobytes() for seed in (0, 2, 2)]


@pytest.mark.parametrize(
    ("files", "settings", "captions"),
    [
        ({"red_fox.png": A}, {"captions": "filename"}, ("red fox",)),
        ({"a.png": A, "a.txt": "other"}, {"caption": "a fox"}, ("a fox",)),
        ({"a.png": A, "a.txt": "other", "a.tags": "fox"}, {"captions": ".tags"}, ("fox",)),
        ({"a.png": A, "a.txt": "a fox"}, {"trigger": "sks"}, ("sks, a fox",)),
        ({"a.png": A, "a.txt": "an SKS fox"}, {"trigger": "sks"}, ("an SKS fox",)),
        ({"a.png": A, "a.txt": "\n"}, {"trigger": "sks"}, ("sks",)),
        ({"10_sks fox/a.png": A}, {}, ("sks fox",)),
        ({"a.png": A, "a.txt": "рыжая лиса".encode("cp1251")}, {"encoding": "cp1251"}, ("рыжая лиса",)),
        ({"a.png": A, "t": lines([{"image": "a.png", "text": ["one", "two", "one"]}])}, {"path": "t"}, ("one", "two")),
        ({"a.png": A, "t": "image,text\na.png,one\na.png,two"}, {"path": "t"}, ("one", "two")),
        ({"a.png": A, "t": "image,text\na.png,\"['one', 'two']\""}, {"path": "t"}, ("one", "two")),
        ({"a.png": A, "t": "image,text\na.png,\"['one, 1'\n 'two']\""}, {"path": "t"}, ("one, 1", "two")),
        ({"pics/a.png": A, "t": "image,text\nPICS\\A.PNG,one"}, {"path": "t"}, ("one",)),
        ({"a.png": A, "t": 'image\ttext\na.png\t"one\na.png\ttwo"'}, {"path": "t"}, ('"one', 'two"')),
        (
            {"a.png": A, "t": "Bild,Text,Lang\na.png,one,two"},
            {"path": "t", "image_column": "bild", "caption_column": "Lang"},
            ("two",),
        ),
    ],
)
def test_captions_come_from_where_the_spec_says(files, settings, captions, scan):
    assert contents(scan(files, **settings)) == [(A, captions)]


def test_two_images_with_one_stem_share_its_caption_unless_one_has_its_own(scan):
    scanned = scan({"a.jpg": A, "a.png": B, "a.webp": C, "a.txt": "both", "a.webp.txt": "own"})

    assert contents(scanned) == [(A, ("both",)), (B, ("both",)), (C, ("own",))]


def test_each_unusable_image_of_a_folder_is_named_with_its_reason(scan, tmp_path):
    files = {
        "small.png": png(0, (40, 15)),
        "long.png": A,
        "huge.png": A,
        "blank.png": A,
        "binary.png": A,
        "bare.png": A,
    }
    files["layers.psd"] = b"8BPS"
    captions = {"long.txt": "word " * 5000, "huge.txt": "x" * 2**21, "blank.txt": " ", "binary.txt": A}
    scan(beside() | files | captions | dict.fromkeys(("small.txt", "link.txt", "pipe.txt", "vast.txt"), "a fox"))
    (tmp_path / "data" / "link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "data" / "pipe.png")
    with (tmp_path / "data" / "vast.png").open("wb") as sparse:
        sparse.truncate(2**31)

    scanned = scan({}, min_size=16)

    assert contents(scanned) == CLEAN
    assert {name.rpartition("/")[2]: reason for name, reason in scanned.skips} == {
        "bare.png": "the image has no .txt or .caption file beside it",
        "binary.png": "the caption in binary.txt is unusable: the file is not text",
        "blank.png": "the caption is empty",
        "huge.png": "the caption in huge.txt is unusable: the file is over 1 MiB",
        "layers.psd": "the image format is not supported; convert it to PNG or JPEG",
        "link.png": "the file cannot be read: No such file or directory",
        "long.png": "the caption is longer than 20,000 characters",
        "pipe.png": "the file cannot be read: Not a regular file",
        "small.png": "the image is 40x15, and `min_size` asks for a shorter side of 16",
        "vast.png": "the file is over 1 GiB",
    }


@pytest.mark.parametrize(
    ("table", "place", "reason"),
    [
        (delimited() + "d.png,gone", "line 5", "d.png does not exist"),
        (delimited() + "a.png,a fox, red", "line 5", "more cells than the header"),
        (delimited() + "http://127.0.0.1:9/d.png,far", "line 5", "the URL does not begin"),
        ("// ours\n" + lines(RECORDS), "line 1", "not JSON"),
        (lines([*RECORDS, {"image": {"url": "x"}}]), "line 4", "names no image"),
        (delimited(rows=[("C:/1/a.png", CAPTIONS[0]), *ROWS[1:], ("C:/2/a.png", "x")]), "line 5", "the same file"),
        (lines(RECORDS) + '{"image": "a.png",', "line 4", "not JSON"),
        (lines(RECORDS) + '{"image": "a.png", "caption": "x", "caption": "y"}', "line 4", "'caption' is given twice"),
        (lines([*RECORDS, {"image": "a.png", "caption": {"en": "x"}}]), "line 4", "neither text nor a list"),
        (in_parquet(image=[A, B, C, None], text=[*CAPTIONS, "x"]), "row 4", "the file is empty"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_row_is_named_by_its_line_and_costs_no_other(table, place, reason, scan, tmp_path):
    scanned = scan(IMAGES | {"table": table}, "table")

    assert contents(scanned) == CLEAN
    assert [(skip.name, reason in skip.reason) for skip in scanned.skips] == [(f"{tmp_path}/data/table, {place}", True)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "image,text,prompt\na.png,x,y",
            "several columns that may contain the captions: 'text', 'prompt'.*caption_column",
        ),
        ("photo,text\na.png,x", "no image column among its columns: 'photo', 'text'.*image_column"),
        ('image,text\na.png,x\nb.png,"y\nc.png,z', "a quote in line 3 is not closed"),
        ('[\n{"image": "a.png"}\n{"image": "b.png"}]', "line 3 is not JSON"),
        ('image,text\na.png,"x\nb.png,y\nc.png,z"', "a quote in line 2 is not closed"),
        ("[" * 100_000, "nested too deeply"),
        (in_parquet(image=[A], text=["x"])[:-20], "Parquet file is damaged"),
        ("", "the file is empty"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: "",
)
def test_a_table_that_is_ambiguous_or_damaged_is_refused_with_the_cause(table, message, scan):
    with pytest.raises(ProblemError, match=f"data/table.*{message}"):
        scan(IMAGES | {"table": table}, "table")


def test_a_rescan_decodes_only_what_changed_even_at_the_same_size_and_time(scan, tmp_path, monkeypatch):
    decoded, decode, path = [], scan_files.decode, tmp_path / "data" / "a.txt"
    monkeypatch.setattr(local, "SETTLING_NANOSECONDS", -(10**9))
    scan(beside())
    monkeypatch.setattr(scan_files, "decode", lambda name, data: decoded.append(data) or decode(name, data))
    before = path.stat()
    path.with_suffix(".new").write_text("a fox, tan")
    os.utime(path.with_suffix(".new"), ns=(before.st_atime_ns, before.st_mtime_ns))
    path.with_suffix(".new").replace(path)

    scanned = scan({"d.png": A, "d.txt": "new"})

    assert contents(scanned) == [(A, ("a fox, tan",)), *CLEAN[1:], (A, ("new",))]
    assert decoded == [A]


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"img/10_fox/a.png": A, "img/10_fox/a.txt": "x"}, "repeat nothing, since .*: 10_fox"),
        ({"a.png": A, "a.txt": "x", "metadata.csv": "image,text\na.png,y"}, "caption file is not read, .*: a.png"),
        ({"train/a.png": A, "train/a.txt": "x", "val/b.png": B}, "not in the train split: val/b.png"),
        ({"a.png": A, "a.txt": b"a fox\x92s den"}, "read as cp1252: 1 .a.txt: a fox\u2019s den"),
    ],
)
def test_what_is_assumed_is_noted(files, note, scan):
    (found,) = scan(files).notes

    assert re.search(note, found)


def test_an_outage_while_a_tables_images_are_read_skips_none_and_is_not_remembered(scan, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "Input/output error")

    def break_the_disk(*arguments):
        outage.setattr(
            local.Local, "open", lambda self, path: Failing(table) if next(opened) > 1 else io.BytesIO(table)
        )
        return readers(*arguments)

    monkeypatch.setattr(local, "SETTLING_NANOSECONDS", -(10**9))
    readers, opened, table = examination.readers, itertools.count(), TABLES["parquet of bytes"]
    with monkeypatch.context() as outage:
        outage.setattr(examination, "readers", break_the_disk)
        with pytest.raises(ProblemError, match="Input/output error") as raised:
            scan({"table": table}, "table")

    assert raised.value.retryable
    assert contents(scan({}, "table")) == CLEAN


def test_each_line_of_a_caption_file_can_be_a_caption_of_its_own(scan):
    scanned = scan({"a.png": A, "a.txt": "a fox\r\n\r\n an owl \n"}, caption_per_line=True)

    assert contents(scanned) == [(A, ("a fox", "an owl"))]


def test_a_tables_images_may_lie_in_another_folder(scan, tmp_path):
    files = {f"pictures/{name}": data for name, data in IMAGES.items()} | {"tables/t.csv": delimited()}

    assert contents(scan(files, "tables/t.csv", image_folder=tmp_path / "data" / "pictures")) == CLEAN


@pytest.mark.parametrize(
    ("caption", "code_page"),
    [
        ("湖边的一只苍鹭，清晨", "gbk"),  # noqa: RUF001
        ("выдра плывёт по реке", "cp1251"),
        ("ryś śpi na śniegu, późny wieczór", "cp1250"),
        ("小川のそばの小さなイモリ", "shift_jis"),
        ("a fox\u2019s den", "cp1252"),
    ],
)
def test_a_code_page_is_detected(caption, code_page, scan):
    assert contents(scan({"a.png": A, "a.txt": caption.encode(code_page)})) == [(A, (caption,))]


def test_a_stray_byte_in_a_table_is_noted_and_with_an_encoding_named_by_its_line(scan):
    files = IMAGES | {"table": delimited().encode() + b"a.png,caf\xe9 noir"}

    assert [note for note in scan(files, "table").notes if "is not Unicode" in note]
    with pytest.raises(ProblemError, match="line 5 is not utf-8"):
        scan(files, "table", encoding="utf-8")


def test_encoding_overrides_the_guess_and_leaves_unicode_alone(scan):
    files = {"a.png": A, "a.txt": "São Paulo à noite".encode("cp1252"), "b.png": B, "b.txt": "renée"}

    assert contents(scan(files, encoding="cp1252")) == [(A, ("São Paulo à noite",)), (B, ("renée",))]


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"a.png": A, "a-masklabel.png": B, "a-condlabel.png": C}, {"caption": "a sks fox"}),
        ({"a.png": A, "a.txt": "a [trigger] fox", "_controls/a.depth.png": B}, {"trigger": "sks"}),
        (
            {"train/a.png": A, "test/b.png": B, "metadata.csv": "file_name,text\ntrain/a.png,a sks fox\ntest/b.png,x"},
            {},
        ),
    ],
)
def test_what_other_tools_leave_among_the_pictures_is_not_trained_on(files, settings, scan):
    found = scan(files, **settings)

    assert (contents(found), found.skips) == ([(A, ("a sks fox",))], [])
    assert [note for note in found.notes if note.startswith("Ignored")]


@pytest.mark.parametrize(
    ("edges", "paired", "skipped"),
    [
        (["birds/1.png"], ["birds/1.png"], ["1.png", "fish/1.png"]),
        (["1.png"], ["1.png"], ["birds/1.png", "fish/1.png"]),
        (["1.png", "fish/1.png"], ["1.png", "fish/1.png"], ["birds/1.png"]),
    ],
)
def test_no_image_gets_anothers_conditioning_image(edges, paired, skipped, scan, tmp_path):
    files = {"images/1.png": A, "images/birds/1.png": B, "images/fish/1.png": C} | {
        f"edges/{name}": A for name in edges
    }
    data = tmp_path / "data"

    found = scan(files, "images", caption="x", conditioning=data / "edges")

    pairs = [tuple(asset.location.path for asset in sample.assets) for sample in found.samples]
    assert pairs == [(f"{data}/images/{name}", f"{data}/edges/{name}") for name in paired]
    assert [skip.name for skip in found.skips] == [f"{data}/images/{name}" for name in skipped]

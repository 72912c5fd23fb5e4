"""WebDataset shards and patterns: as their writers save them, and damaged or forged."""

import hashlib
import io
import json
import os
import re
import tarfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.problems import problem_of
from tests.support.scans import CAPTIONS, CLEAN, A, B, C, contents, png, scan_dataset, write_files
from tests.support.shards import members_of, sample, tar_of, write_shards
from tunerd_proto.shard_patterns import matching
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.reading import read_in_order
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.storage.paths import Storage

TRIPLES = list(zip("abc", (A, B, C), CAPTIONS, strict=True))


def fields(**makers):
    """Each keyword is an ending, with `_` for a dot, and gives the member's bytes from the image and the caption."""
    return [
        (f"{key}.{ending.replace('_', '.')}", make(image, caption))
        for key, image, caption in TRIPLES
        for ending, make in makers.items()
    ]


def image(image, caption):
    return image


def text(image, caption):
    return caption.encode()


def record(key):
    return lambda image, caption: json.dumps({key: caption, "url": "x"}).encode()


PLAIN = fields(png=image, txt=text)
SHARDS = {
    "plain": (tar_of(PLAIN), {}),
    "GNU format, with long names": (tar_of([("x" * 200 + n, d) for n, d in PLAIN], format=tarfile.GNU_FORMAT), {}),
    "captions first, in a folder": (tar_of([(f"./d.1/{n}", d) for n, d in PLAIN[1::2] + PLAIN[::2]]), {}),
    "upper case": (tar_of(fields(JPG=image, TXT=text)), {}),
    "with macOS's attributes": (tar_of([each for n, d in PLAIN for each in ((f"._{n}", b"x"), (n, d))]), {}),
    "a caption in JSON": (tar_of(fields(json=record("caption"), webp=image)), {}),
    "text before JSON": (tar_of(fields(json=lambda *_: b'{"caption": "old"}', jpg=image, txt=text)), {}),
    "a named key": (tar_of(fields(png=image, txt=lambda *_: b"old", json=record("long"))), {"caption_column": "long"}),
    "a named field": (tar_of(fields(png=image, long_txt=text, txt=lambda *_: b"old")), {"caption_column": "long"}),
    "another ending": (tar_of(fields(png=image, tags=text)), {"captions": ".tags"}),
    "Windows text": (tar_of(fields(png=image, txt=lambda _, c: f"{c}\r\n".encode("utf-8-sig"))), {}),
    "dots in the names": (tar_of([(f"photo.{n}", d) for n, d in PLAIN]), {}),
    "an unused mask": (tar_of(fields(mask_png=lambda *_: png(9), png=image, txt=text)), {}),
    "a named image": (tar_of(fields(a_png=lambda *_: png(9), b_png=image, txt=text)), {"image_column": "b"}),
    "concatenated, with one key": (b"".join(tar_of([("0.png", i), ("0.txt", c.encode())]) for _, i, c in TRIPLES), {}),
}


@pytest.fixture
def scan(tmp_path):
    def scan(files, path="", **settings):
        write_files(tmp_path / "data", files)
        return scan_dataset(DatasetSpec(path=str(tmp_path / "data" / path), **settings), tmp_path / "cache")

    return scan


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_gives_the_clean_folders_samples(name, scan):
    shard, settings = SHARDS[name]

    scanned = scan({"00000.tar": shard}, **settings)

    assert (contents(scanned), scanned.skips) == (CLEAN, [])


def test_the_fields_of_a_sample_are_its_mask_and_its_conditioning_image(scan, tmp_path):
    members = fields(mask_png=lambda *_: B, jpg=image, edge_png=lambda *_: C, txt=text)[:-4]
    members += [("c.jpg", C), ("c.txt", b"alone"), ("c.edge.png", A)]

    scanned = scan({"00000.tar": tar_of(members)}, mask_column="mask", conditioning_column="edge.png")

    hashes = [{asset.role: asset.sha256 for asset in each.assets} for each in scanned.samples]
    a, b, c = (hashlib.sha256(each).hexdigest() for each in (A, B, C))
    assert hashes == [{"target": a, "mask": b, "control": c}, {"target": b, "mask": b, "control": c}]
    assert scanned.skips == [(f"{tmp_path}/data/00000.tar/c.jpg", "the sample has no mask")]
    assert len(dict(read_in_order(Storage(tmp_path), plain_view(scanned.samples[0]).crops()))) == 3


@pytest.mark.parametrize(
    ("path", "numbers"),
    [
        ("", range(6)),
        ("00001.tar", [2, 3]),
        ("*.tar", range(6)),
        ("0000?.tar", range(6)),
        ("{00001..00002}.tar", [2, 3, 4, 5]),
        ("0000{0,2}.tar", [0, 1, 4, 5]),
        ("../**/00000.tar", [0, 1]),
    ],
)
def test_a_folder_a_glob_or_braces_name_the_shards(path, numbers, tmp_path):
    folder = write_shards(tmp_path / "set [1]" / "data", [2, 2, 2])

    scanned = scan_dataset(DatasetSpec(path=os.path.normpath(folder / path)), tmp_path / "cache")

    assert [each.captions[0] for each in scanned.samples] == [sample(number)[1] for number in numbers]


def test_a_mistyped_column_is_named_with_the_fields_that_there_are(scan):
    scanned = scan({"00000.tar": tar_of(fields(png=image, json=record("long")))}, caption_column="lng")

    assert "no 'lng' among .png, .json, whose JSON has long, url" in scanned.skips[0].reason


def test_the_shards_of_another_split_are_left_out(scan):
    files = {"set-train-00.tar": tar_of(PLAIN[:2]), "set-train-01.tar": tar_of(PLAIN[2:])}

    assert contents(scan(files | {"set-validation-00.tar": tar_of(members_of([7]))})) == CLEAN


@pytest.mark.parametrize(
    ("path", "settings", "words"),
    [
        ("{00000..00003}.tar", {}, "missing in .*: 00002.tar, 00003.tar"),
        ("train-*.tar", {}, "No file in .* matches"),
        ("{0..999999999999}.tar", {}, "more than 200,000 names"),
        ("{1..999}{1..999}{1..999}.tar", {}, "more than 200,000 names"),
        ("0000*", {}, "ends in .tar"),
        ("", {"masks": "/"}, "cannot be paired with a folder"),
    ],
)
def test_a_wrong_pattern_is_refused_with_its_cause(path, settings, words, tmp_path):
    dataset = DatasetSpec(path=str(write_shards(tmp_path / "data", [1, 1]) / path), **settings)

    problem = problem_of(scan_dataset, dataset, tmp_path)

    assert re.search(words, f"{problem.reason} {problem.fix}")


@pytest.mark.parametrize("pattern", ["a{08..11}.tar", "a{8..11}.tar", "{a,b}{0..2}x{,y}.tar", "a{1}{3..1}.tar"])
def test_braces_expand_as_in_bash(pattern):
    with os.popen(f"bash -c 'echo {pattern}'") as shell:
        assert sorted(matching(pattern, [])[1]) == sorted(shell.read().split())


def scan_bytes(folder, data):
    (folder / "00000.tar").write_bytes(data)
    return scan_dataset(DatasetSpec(path=str(folder / "00000.tar")), folder / "cache")


WHOLE = tar_of(members_of(range(5)))
ORIGINALS = {(hashlib.sha256(image).hexdigest(), (caption,)) for image, caption in map(sample, range(5))}
END = len(WHOLE.rstrip(b"\0"))
HEADERS = [member.offset for member in tarfile.TarFile(fileobj=io.BytesIO(WHOLE))]


@given(st.integers(0, END) | st.sampled_from(HEADERS))
def test_a_shard_that_was_cut_off_keeps_its_whole_samples_and_is_named(tmp_path_factory, length):
    scanned = scan_bytes(tmp_path_factory.mktemp("cut"), WHOLE[:length])

    assert {(each.target.sha256, each.captions) for each in scanned.samples} <= ORIGINALS
    assert len(scanned.samples) == sum(offset <= length for offset in HEADERS[2::2])
    assert any("00000.tar" in skip.name and "shard" in skip.reason for skip in scanned.skips)


@given(st.sampled_from(HEADERS), st.integers(0, 511), st.binary(min_size=1, max_size=40))
def test_a_damaged_header_never_gives_a_wrong_sample_nor_loses_one_in_silence(tmp_path_factory, header, at, noise):
    noise = noise[: 512 - at]
    scanned = scan_bytes(
        tmp_path_factory.mktemp("header"), WHOLE[: header + at] + noise + WHOLE[header + at + len(noise) :]
    )

    found = {(each.target.sha256, each.captions) for each in scanned.samples}
    assert found <= ORIGINALS
    assert found == ORIGINALS or scanned.skips


NAMES = st.lists(st.sampled_from(["..", ".", "", "a", "/", "\\", "\n", "\x1b[2J", "é", "\udce9", "etc"]), max_size=6)
KINDS = st.sampled_from([tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])


@given(NAMES, KINDS)
def test_a_members_name_or_link_never_leads_out_of_its_shard(tmp_path_factory, parts, kind):
    folder = tmp_path_factory.mktemp("names")
    (folder / "outside.png").write_bytes(B)
    member = tarfile.TarInfo("/".join([*parts, "outside.png"]))
    member.type, member.linkname = kind, str(folder / "outside.png")
    caption = ("/".join([*parts, "outside.txt"]), b"inside")

    scanned = scan_bytes(folder, tar_of([(member, A if kind == tarfile.REGTYPE else b""), caption]))

    assert contents(scanned) == ([(A, ("inside",))] if kind == tarfile.REGTYPE else [])
    assert len(scanned.samples) + len(scanned.skips) == 1
    assert all(str(each.target.location).isprintable() for each in scanned.samples)
    assert {path.name for path in folder.iterdir()} <= {"00000.tar", "outside.png", "cache"}


@pytest.mark.parametrize(
    ("name", "kind", "size", "words"),
    [
        ("x.png", tarfile.REGTYPE, 2**30 + 512, "x.png is over 1 GiB"),
        ("a.txt", tarfile.REGTYPE, 2**28, "over 1 MiB"),
        ("x", tarfile.GNUTYPE_LONGNAME, 2**28, "damaged"),
        ("x", tarfile.XHDTYPE, 2**28, "damaged"),
        ("x.png", tarfile.REGTYPE, -512, "damaged"),
        ("x.png", tarfile.REGTYPE, 2**70, "damaged"),
    ],
)
def test_a_members_size_is_checked_before_it_is_read(name, kind, size, words, tmp_path):
    member = tarfile.TarInfo(name)
    member.type, member.size = kind, size
    start = tar_of([("a.png", A), ("x.txt", b"x")]).rstrip(b"\0")
    with (tmp_path / "00000.tar").open("wb") as shard:
        shard.write(start + bytes(-len(start) % 512) + member.tobuf(tarfile.GNU_FORMAT))
        shard.truncate(shard.tell() + min(abs(size), 2**31) + 1024)

    tracemalloc.start()
    scanned = scan_dataset(DatasetSpec(path=str(tmp_path / "00000.tar")), tmp_path / "cache")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert any(words in skip.reason for skip in scanned.skips)
    assert peak < 2**25

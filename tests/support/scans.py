"""Three tiny images with their captions, ways to store them, and a scan of what was stored."""

import csv
import hashlib
import io
import json
from types import SimpleNamespace

import pyarrow as pa
from pyarrow import parquet

from tests.support.data import picture
from tunerd_trainer.core.buckets import Canvas
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.scanner import Scanner
from tunerd_trainer.spec.defaults import fill_datasets


def png(seed, size=(32, 32)):
    picture(size, seed).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


IMAGES = {f"{name}.png": png(seed) for seed, name in enumerate("abc")}
A, B, C = IMAGES.values()
CAPTIONS = ("a fox, red", 'the "caf\xe9" \u2013 at night', "no")
ROWS = list(zip(IMAGES, CAPTIONS, strict=True))
RECORDS = [{"image": name, "caption": caption} for name, caption in ROWS]
CLEAN = [(data, (caption,)) for data, caption in zip(IMAGES.values(), CAPTIONS, strict=True)]


def delimited(header=("image", "caption"), rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def in_parquet(**columns):
    parquet.write_table(pa.table(columns), data := io.BytesIO(), row_group_size=2)
    return data.getvalue()


def beside(suffix=".txt", encode=str.encode):
    return IMAGES | {name[0] + suffix: encode(caption) for name, caption in ROWS}


def write_files(folder, files):
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)


def scan_dataset(dataset, cache):
    fill_datasets([dataset], "32", None)
    return Scanner(SimpleNamespace(canvas=Canvas(8, 32)), cache, Reporter()).scan(dataset, "datasets", 0)


def contents(scanned):
    known = {hashlib.sha256(data).hexdigest(): data for data in IMAGES.values()}
    return [(known[sample.target.sha256], sample.captions) for sample in scanned.samples]

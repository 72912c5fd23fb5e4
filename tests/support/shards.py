"""Datasets as WebDataset, Parquet and Arrow shards, in which every sample has its own image and caption."""

import io
import os
import tarfile
from contextlib import suppress
from functools import cache

import pyarrow as pa
from pyarrow import parquet

from tests.support.scans import png

SIZES = ((32, 32), (32, 32), (48, 24))


@cache
def sample(number):
    return png(number, SIZES[number % len(SIZES)]), f"picture {number}"


def tar_of(members, **options):
    """`members` are names or `TarInfo`s, each with its bytes."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", **options) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def members_of(numbers):
    pairs = ((number, *sample(number)) for number in numbers)
    return [each for n, image, text in pairs for each in ((f"{n:06}.png", image), (f"{n:06}.txt", text.encode()))]


def write_shards(folder, counts, kind="tar", first=0, padding=0):
    """Shard n has `counts[n]` samples, which are numbered from `first`. `padding` makes a tar file that much larger."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, count in enumerate(counts):
        numbers, first = range(first, first + count), first + count
        if kind == "tar":
            (folder / f"{index:05}.tar").write_bytes(tar_of(members_of(numbers)) + bytes(padding))
            continue
        rows = [{"image": {"bytes": image, "path": None}, "text": text} for image, text in map(sample, numbers)]
        table, path = pa.Table.from_pylist(rows), folder / f"data-{index:05}-of-{len(counts):05}.{kind}"
        if kind == "parquet":
            parquet.write_table(table, path, row_group_size=4)
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=4)
    return folder


def number_of(view):
    return int(view.sample.captions[0].split()[-1])


def size_of(folder):
    """Of a folder that may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total

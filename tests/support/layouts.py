"""The same three captioned images, as other trainers and tools leave them."""

import io
import json
import tarfile
import zipfile

import pyarrow as pa
from pyarrow import parquet

from tests.support.scans import CAPTIONS, IMAGES, RECORDS, ROWS, A, B, C, beside, in_parquet, lines, png

OTHER = png(9)
HALVES = {name[0]: text.partition(", ")[::2] for name, text in ROWS}
KOHYA = {stem: {"caption": caption} | ({"tags": tags} if tags else {}) for stem, (caption, tags) in HALVES.items()}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def each(pattern, content=OTHER):
    return {pattern.format(stem): content for stem in "abc"}


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        for name, content in reversed(files.items()):
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, mode="w"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for name, content in reversed(files.items()):
            member, raw = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    return data.getvalue()


def hugging_face(images, features=None, *, new_writer=pa.ipc.new_stream, **columns):
    """A shard of `save_to_disk`, or with Parquet's writer, of `push_to_hub`."""
    metadata = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}} | (features or {})}})}
    table = pa.table({"image": [{"bytes": data, "path": "x.png"} for data in images], **columns}, metadata=metadata)
    with new_writer(data := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return data.getvalue()


def pushed(images, features=None, **columns):
    return hugging_face(images, features, new_writer=parquet.ParquetWriter, **columns)


SAVED = {
    "data-00000-of-00002.arrow": hugging_face([A, B], text=CAPTIONS[:2]),
    "data-00001-of-00002.arrow": hugging_face([C], text=CAPTIONS[2:]),
    "cache-3abe5661c0818160.arrow": hugging_face([A], text=["mapped"]),
    "state.json": '{"_data_files": [{"filename": "data-00000-of-00002.arrow"}]}',
    "dataset_info.json": "{}",
}
LABELS = {"label": {"names": CAPTIONS[::-1], "_type": "ClassLabel"}}
PAIRED_ROWS = lines({"file_name": name, "edge_file_name": f"x{name}", "text": text} for name, text in ROWS)
DOWNLOADED = {"caption": CAPTIONS, "key": list("abc"), "status": ["success"] * 3}
JSON_BESIDE = {f"{name[0]}.json": json.dumps({"caption": text, "width": 32}) for name, text in ROWS}

# Each is the files, and the dataset's keys.
LAYOUTS = {
    "kohya's metadata": (IMAGES | {"meta_cap.json": json.dumps(KOHYA)}, {}),
    "kohya's metadata as the path": (
        IMAGES | {"m.json": json.dumps(dict(reversed(KOHYA.items())))},
        {"path": "m.json"},
    ),
    "kohya's stages, beside the folder": (
        under("train_data", IMAGES | each("{}.npz", b"PK") | each("{}.txt", "tags") | each("{}.caption", "caption"))
        | {"meta_cap.json": json.dumps(dict.fromkeys("abc", "draft")), "meta_lat.json": json.dumps(KOHYA)},
        {},
    ),
    "kohya's full paths, from another machine": (
        under("img", IMAGES) | {"meta_clean.json": json.dumps({f"/content/img/{k}.png": v for k, v in KOHYA.items()})},
        {},
    ),
    "kohya's and musubi-tuner's lines": (
        IMAGES | {"t.jsonl": lines({"image_path": f"/workspace/in/{k}.png"} | v for k, v in KOHYA.items())},
        {"path": "t.jsonl"},
    ),
    "tags alone": (IMAGES | {"meta_dd.json": json.dumps({n[0]: {"tags": t.split(", ")} for n, t in ROWS})}, {}),
    "caches and samples": (
        beside()
        | each("{}_0032x0032_sdxl.npz", b"PK")
        | each("_latent_cache/{}_Zm9v.safetensors", b"0")
        | each("_t_e_cache/{}_Zm9v.safetensors", b"0")
        | each("_controls/{}.depth.jpg")
        | each("{}-condlabel.png")
        | each("output/sample/{}_e000001_00_20250101120000_1.png")
        | each("output/{}/samples/1735732800000__000000250_0.jpg")
        | each("workspace/samples/0 - {}/2025-01-01_12-00-00-training-sample-30-1-0.jpg")
        | each("validation_images/step_100_{}_32x32.png")
        | {".aitk_size.json": "{}", "aspect_ratio_bucket_indices_fox.json": '{"aspect_ratio_bucket_indices": {}}'},
        {},
    ),
    "unused masks and conditioning images": (
        under("images", beside() | each("{}_mask.png")) | each("conditioning_images/{}.png"),
        {},
    ),
    "JSON beside each image": (IMAGES | JSON_BESIDE, {"captions": ".json"}),
    "ai-toolkit's JSON dataset": (
        IMAGES | {"d.json": json.dumps({name: {"caption": text, "caption_short": "x"} for name, text in ROWS})},
        {"path": "d.json"},
    ),
    "img2dataset's files": (
        under("00000", beside() | JSON_BESIDE) | {"00000.parquet": in_parquet(**DOWNLOADED), "00000_stats.json": "{}"},
        {},
    ),
    "img2dataset's Parquet": (
        {"00000.parquet": in_parquet(**DOWNLOADED, jpg=[A, B, C], txt=CAPTIONS), "00000_stats.json": "{}"},
        {},
    ),
    "an imagefolder with two image columns": (IMAGES | each("x{}.png") | {"metadata.jsonl": PAIRED_ROWS}, {}),
    "an imagefolder's own column name": (
        IMAGES | {"metadata.jsonl": lines({"photo_file_name": name, "text": text} for name, text in ROWS)},
        {},
    ),
    "a saved dataset": (SAVED, {}),
    "a saved DatasetDict": (under("train", SAVED) | under("holdout", SAVED) | {"dataset_dict.json": "{}"}, {}),
    "an Arrow file": ({"t": hugging_face([A, B, C], text=CAPTIONS, new_writer=pa.ipc.new_file)}, {"path": "t"}),
    "a pushed configuration with splits": (
        {
            "en/train-00000-of-00001.parquet": pushed([A, B, C], text=CAPTIONS),
            "en/dev-00000-of-00001.parquet": pushed([OTHER], text=["x"]),
            "README.md": "---",
        },
        {},
    ),
    "a ZIP of a folder": (
        {"d.zip": zipped(under("fox", under("train", beside()) | each("test/{}.png")) | each("__MACOSX/._{}.png"))},
        {"path": "d.zip"},
    ),
    "a ZIP with backslashes": (
        {
            "d.ZIP": zipped(
                {f"in\\{name}": data for name, data in IMAGES.items()}
                | {"metadata.json": json.dumps([record | {"image": f"in/{record['image']}"} for record in RECORDS])}
            )
        },
        {"path": "d.ZIP"},
    ),
    "a folder within a ZIP": ({"d.zip": zipped(under("in", beside()) | each("out/{}.png"))}, {"path": "d.zip/in"}),
    "img2dataset's shards": (
        {f"0000{n}.tar": tarred({"0.png": IMAGES[name], "0.txt": text}) for n, (name, text) in enumerate(ROWS)}
        | {"00000.parquet": in_parquet(**DOWNLOADED)},
        {},
    ),
    "a tar": ({"d.tar": tarred(under(".", beside()))}, {"path": "d.tar"}),
    "a folder named like a ZIP": (under("d.zip", beside()), {"path": "d.zip"}),
}
# Each is also followed by words of its refusal, whose first fix gives the clean result.
REFUSED = {
    "a table of another name": (IMAGES | {"captions.jsonl": lines(RECORDS)}, {}, "captions.jsonl lists captions"),
    "JSON beside each image": (IMAGES | JSON_BESIDE, {}, "None of the 3 images"),
    "tag files": (beside(".tags"), {}, "None of the 3 images"),
    "class labels": ({"train-00000-of-00001.parquet": pushed([A, B, C], LABELS, label=[2, 1, 0])}, {}, "'label'"),
    "two configurations": (
        {f"{side}/train-00000-of-00001.parquet": pushed([A, B, C], text=CAPTIONS) for side in (512, 768)},
        {},
        "configurations or splits: 512, 768",
    ),
    "a kohya project with old samples": (
        under("img/1_fox", beside()) | each("model/sample/{}_e000001_00.png"),
        {},
        "kohya project, with its subject in img",
    ),
    "a compressed tar": ({"my d.tar.gz": tarred(beside(), "w:gz")}, {"path": "my d.tar.gz"}, "compressed archive"),
    "a ZIP in a folder": ({"d.zip": zipped(beside())}, {}, r"holds archives \(d.zip\)"),
    "an imagefolder's ZIP": ({"d.zip": zipped(IMAGES), "metadata.jsonl": lines(RECORDS)}, {}, "holds archives"),
    "compressed WebDataset shards": (
        {
            f"0000{n}.tar.gz": tarred({"0.png": IMAGES[name], "0.txt": text}, "w:gz")
            for n, (name, text) in enumerate(ROWS)
        },
        {},
        r"holds compressed WebDataset shards \(00000.tar.gz",
    ),
}

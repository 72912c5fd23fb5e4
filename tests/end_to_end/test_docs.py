"""Runs the docs' snippets as they are printed. The stand-in Hub serves tiny models under the real ones' names."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from tests.support.data import CASES, write_images
from tests.support.scorers import DEFAULT_SCORER
from tests.support.shards import write_shards
from tests.support.single_files import write_single_file
from tests.support.stock import stock_pipeline, with_fp16_variants
from tests.support.videos import write_videos
from tunerd import load_spec

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
SPEC = {"model": {"path": SDXL}, "datasets": [{"path": "photos"}], "steps": 1000}


def snippets(page, *kinds):
    found = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [(kind, text) for kind, text in found if kind in kinds]


@pytest.fixture
def follow(daemon, hub, models, scorer, tmp_path):
    """Runs a page's snippets in turn, in `tmp_path`."""
    hub.repos |= {SDXL: with_fp16_variants(models["sdxl"], tmp_path / "sdxl"), "Freepik/F-Lite": models["f-lite"]}
    hub.repos[DEFAULT_SCORER] = scorer
    env = os.environ | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub")}
    env |= {"TUNERD_SERVER": daemon.address, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    programs = {"yaml": ["tee", "spec.yaml"], "sh": ["bash", "-e"], "python": [sys.executable]}

    def follow(*found):
        for kind, text in found:
            result = subprocess.run(programs[kind], input=text, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            said = re.sub("Warning: The result's likeness.*", "", result.stderr)  # The tiny model learns no fox.
            assert kind != "sh" or "import" in text or "warn" not in said.lower(), result.stderr

    yield follow
    daemon.cancel_all()
    for run in daemon.client.list():
        if run.id.startswith(("fox", "rates")):
            daemon.client.run(run.id).delete()


@pytest.mark.slow
def test_getting_started_ends_in_an_image(follow, images, tmp_path):
    shutil.copytree(images, tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))

    follow(*snippets("docs/getting-started.md", "yaml", "sh", "python"))

    loras = {path.parent.name for path in tmp_path.glob("*/pytorch_lora_weights.safetensors")}
    assert loras == {"out", "latest", "small", "picked"}
    assert all((tmp_path / name).exists() for name in ("crops.png", "images", "rates.html"))
    assert len(Image.open(tmp_path / "fox.png").getcolors(2**24)) > 100


@pytest.mark.full
def test_the_python_page(follow, daemon, images, other_images, spec_file, tmp_path):
    shutil.copytree(other_images, tmp_path / "more-photos")
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(yaml.safe_load(spec_file.read_text()) | {"steps": 520}))
    found = snippets("docs/python.md", "python")

    follow(*((kind, text.replace("127.0.0.1:50051", daemon.address)) for kind, text in found))

    assert len(list(tmp_path.glob("images/*.png"))) == 1
    assert len([*tmp_path.glob("out/*.safetensors"), *tmp_path.glob("work/exports/*/*.safetensors")]) == 2


@pytest.mark.full
def test_the_commands_on_the_other_pages(follow, daemon, images, other_images, spec_file, tmp_path):
    (tmp_path / "more-photos.yaml").write_text(f"datasets: [{other_images}]")
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(yaml.safe_load(spec_file.read_text()) | {"steps": 1000}))
    shutil.copytree(CASES / "flux-full-quantized", tmp_path / "config")
    shutil.copytree(images, tmp_path, dirs_exist_ok=True)
    (tmp_path / "train.csv").write_text("image_path,caption\n002.png,a fox\n")
    fox = daemon.client.start(tmp_path / "spec.yaml", id="fox", paused=True)
    changing, forking = snippets("docs/control.md", "sh")

    follow(changing)
    fox.resume()
    fox.wait(step=501)
    fox.pause()
    follow(forking, *(each for page in ("results", "data", "handshake") for each in snippets(f"docs/{page}.md", "sh")))

    assert daemon.client.run("fox-lion").status().spec.optimizer.name == "lion"
    assert b'"F16"' in (tmp_path / "out" / "pytorch_lora_weights.safetensors").read_bytes()
    write_images(tmp_path, [(512, 512)] * 3)
    follow(*snippets("docs/moving.md", "sh"))
    assert load_spec(tmp_path / "spec.yaml").model.path == "Freepik/F-Lite"


@pytest.mark.full
def test_the_page_on_comparing(follow, daemon, spec_file, tmp_path):
    settings = {"steps": 260, "validation": {"split": 2, "inference_steps": 2}}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(yaml.safe_load(spec_file.read_text()) | settings))
    daemon.client.start(tmp_path / "spec.yaml", id="fox").wait()

    follow(*snippets("docs/comparing.md", "sh"))

    assert all((tmp_path / name).exists() for name in ("picked", "night", "grid.html"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=page.stem) for page in PAGES for _, text in snippets(page, "yaml")],
)
def test_each_piece_of_a_spec_is_accepted_with_no_warning(text, daemon, hub, s3, models, scorer, images, tmp_path):
    hub.repos[DEFAULT_SCORER] = scorer
    hub.repos[SDXL] = with_fp16_variants(models["sdxl"], tmp_path / "sdxl")
    hub.repos["black-forest-labs/FLUX.2-klein-base-4B"] = models["flux2-klein"]
    hub.repos["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"] = models["wan"]
    hub.repos["Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"] = models["wan-i2v"]
    write_videos(tmp_path / "clips")
    for name in ("photos", "edges", "my-dog", "other-dogs", "before", "styles", "after", "masks"):
        write_images(tmp_path / name, [(64, 64)] * 40)
    shutil.copy(images / "000.png", tmp_path / "harbour.png")
    (tmp_path / "edits.csv").write_text("original,edited,caption\nbefore/000.png,after/000.png,make it night\n")
    (tmp_path / "prompts.json").write_text('{"owl": "a snowy owl"}')
    write_single_file("sdxl", stock_pipeline(models["sdxl"]), tmp_path / "community-mix.safetensors")
    factors = {"lora_A": torch.ones(2, 32), "lora_B": torch.ones(32, 2)}
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    save_file({f"{layer}.{key}.weight": each for key, each in factors.items()}, tmp_path / "fox.safetensors")
    rows = [{"image": (images / "000.png").read_bytes(), "text": "a fox"}]
    (table := tmp_path / "table").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table / "captions.parquet")
    for name in (name for name in ("acme/herons", "acme/foxes") if name in text):
        published = hub.dataset({"data/train.parquet": (table / "captions.parquet").read_bytes()})
        text = text.replace(name, published).replace("@v2", "@main")
    bucket = s3.bucket(write_shards(tmp_path / "shards", [1] * 128) if ".tar" in text else table)
    text = text.replace("s3://pictures", f"s3://{bucket}/data")
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(SPEC | yaml.safe_load(text)))

    assert not daemon.client.check(tmp_path / "spec.yaml").warnings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists(), name
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
            anchor
        )

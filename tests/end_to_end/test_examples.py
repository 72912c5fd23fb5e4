import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.full_sizes import full_size_configs
from tests.support.models import FAMILIES, LLM_FAMILIES
from tunerd import load_spec

SPECS = Path(__file__).parents[2] / "examples" / "specs"
EXAMPLES = {
    "sd35-lora": "sd3",
    "flux-lora": "flux",
    "sdxl-lora": "sdxl",
    "sdxl-controlnet": "sdxl",
    "sd15-full": "sd",
    "pixart-sigma-full": "pixart-sigma",
    "f-lite-lora": "f-lite",
    "deepfloyd-if-lora": "deepfloyd-if",
    "ddpm-lora": "ddpm",
    "z-image-turbo-lora": "z-image",
    "flux2-klein-edit": "flux2-klein",
    **{f"{family}-lora": family for family in (*LLM_FAMILIES, "chroma", "flux-kontext", "wan", "wan-i2v", "wan2.2")},
}


def test_every_family_has_an_example_and_every_example_is_checked():
    assert (set(EXAMPLES.values()), set(EXAMPLES)) == ({*FAMILIES, "wan2.2"}, {path.stem for path in SPECS.iterdir()})


@pytest.mark.full
@pytest.mark.parametrize(("name", "family"), EXAMPLES.items())
def test_an_example_fits_a_24_gb_card_with_no_warning(name, family, daemon, models, images, tmp_path):
    model = full_size_configs(family, models[family], tmp_path / "model")
    for folder in ("photos", "edges", "before", "after", "clips"):
        shutil.copytree(images, tmp_path / folder)
    spec = load_spec(shutil.copy(SPECS / f"{name}.yaml", tmp_path), [f"model.path={model}"])
    shutil.copy(images / "000.png", tmp_path / "harbour.png")
    if spec.model.assistant_lora:
        factors = {"lora_A": torch.zeros(32, 3840), "lora_B": torch.zeros(3840, 32)}
        tensors = {f"diffusion_model.layers.0.attention.to_q.{key}.weight": each for key, each in factors.items()}
        save_file(tensors, file := tmp_path / "assistant.safetensors")
        spec.model.assistant_lora = str(file)

    checked = daemon.client.check(spec, assume_device="rtx4090")

    print(name, checked.spec.microbatch_size, checked.spec.gradient_checkpointing, checked.estimate)
    assert (checked.family, checked.images, list(checked.warnings)) == (family.removesuffix("2.2"), 7, [])

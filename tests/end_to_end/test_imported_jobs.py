import shutil

import torch
from safetensors.torch import load_file

from tests.support import models as tiny
from tests.support.daemon import cli
from tests.support.data import CASES, write_images
from tests.support.stock import stock_pipeline
from tunerd import load_spec
from tunerd_trainer.library import train


def test_an_ai_toolkit_job_trains_every_linear_layer_in_the_blocks(models, tmp_path):
    write_images(tmp_path / "photos", [(64, 64)] * 2)
    job = shutil.copy(CASES / "ai-toolkit" / "job.yaml", tmp_path)
    result = cli("import", "ai-toolkit", job, f"--set=model.path={models['flux']}")
    assert (result.returncode, result.stderr) == (0, "")
    (tmp_path / "spec.yaml").write_text(result.stdout)

    export = train(load_spec(tmp_path / "spec.yaml", [f"model.max_text_tokens={tiny.TEXT_TOKENS}"]), tmp_path / "run")

    weights = load_file(export / "pytorch_lora_weights.safetensors")
    trained = {key.removesuffix(".lora_B.weight") for key, each in weights.items() if "lora_B" in key and each.any()}
    modules = stock_pipeline(models["flux"]).transformer.named_modules(prefix="transformer")
    in_blocks = {name for name, each in modules if isinstance(each, torch.nn.Linear) and "blocks" in name}
    assert trained == in_blocks | {"transformer.proj_out"}  # Its name ends as that of the single blocks' last layer.

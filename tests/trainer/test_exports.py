"""What we export, loaded by stock diffusers."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support.data import picture, write_images
from tests.support.models import WITHOUT_BIASES
from tests.support.steps import prepare_run, saved_denoiser
from tests.support.stock import denoiser_of, stock_pipeline, stock_posterior, with_denoiser, with_lora
from tests.support.stock import stock_latents as sample
from tunerd_proto.v1.spec_pb2 import ExportSpec
from tunerd_trainer.library import train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.stages import export
from tunerd_trainer.spec.exports import export_options

FAST, LORA = "optimizer.learning_rate=1e-2", "pytorch_lora_weights.safetensors"


def trained_pipeline(spec, folder, base):
    """The stock pipeline, around the trainer's own denoiser."""
    return with_denoiser(stock_pipeline(base), saved_denoiser(spec, folder))


def exported_as(spec, folder, **options):
    prepared = prepare_run(spec, folder)
    return (
        folder
        / export(
            prepared.job,
            prepared.folder.saved_step(),
            export_options(prepared.spec, ExportSpec(**options)),
            prepared.reporter,
        ).folder
    )


def assert_alike(loaded, trained, base, family, share=1e-3):
    expected = sample(trained, family)
    assert (sample(loaded, family) - expected).norm() < share * (sample(stock_pipeline(base), family) - expected).norm()


@pytest.mark.parametrize(("method", "alpha"), [("lora", 13), ("dora", 7)])
@pytest.mark.full_unless(family=["flux", "sdxl", "f-lite", "ddpm"])
def test_an_exported_adapter_gives_the_trained_models_output(family, method, alpha, models, make_spec, tmp_path):
    spec = make_spec(f"method={method}", f"lora={{rank: 4, alpha: {alpha}, dropout: 0.1}}", FAST, family=family)

    loaded = with_lora(stock_pipeline(models[family]), train(spec, tmp_path))

    assert_alike(loaded, trained_pipeline(spec, tmp_path, models[family]), models[family], family)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("sd", "to_q, to_out.0, net.0.proj, net.2, proj_in, conv1, time_emb_proj"),
        ("sdxl", "to_q, to_k, to_v, to_out.0, proj_out, conv2, conv_shortcut"),
        ("flux", "to_q, to_k, to_v, to_out.0, add_k_proj, to_add_out"),
    ],
)
def test_kohyas_keys_come_back_through_diffusers_converter(family, targets, models, make_spec, tmp_path):
    spec = make_spec(f"lora={{rank: 4, alpha: 13, targets: [{targets}]}}", FAST, "export.format=kohya", family=family)

    exported = train(spec, tmp_path)

    tensors = load_file(exported / LORA)
    assert all(re.fullmatch(r"lora_(unet|transformer)_\w+\.(alpha|lora_(up|down)\.weight)", key) for key in tensors)
    assert {tensor.item() for key, tensor in tensors.items() if key.endswith("alpha")} == {13}
    loaded = with_lora(stock_pipeline(models[family]), exported)
    assert_alike(loaded, trained_pipeline(spec, tmp_path, models[family]), models[family], family)


def test_kohyas_keys_for_sd3_give_the_same_change_of_weights(make_spec, tmp_path):
    """diffusers has no converter for these."""
    spec = make_spec("lora={rank: 4, alpha: 13}", FAST)
    plain = load_file(train(spec, tmp_path) / LORA)

    kohya = load_file(exported_as(spec, tmp_path, format="kohya", dtype="fp16") / LORA)

    assert 2 * len(kohya) == 3 * len(plain)
    for layer in (key.removesuffix(".lora_A.weight") for key in plain if "lora_A" in key):
        up, down, alpha = (
            kohya[f"lora_{layer.replace('.', '_')}.{end}"] for end in ("lora_up.weight", "lora_down.weight", "alpha")
        )
        expected = plain[f"{layer}.lora_B.weight"] @ plain[f"{layer}.lora_A.weight"]
        assert up.dtype == down.dtype == torch.float16
        assert (alpha / 4 * up.float() @ down.float() - expected).norm() <= 2e-3 * expected.norm()


@pytest.mark.parametrize(("family", "method"), [("sdxl", "full"), ("pixart-sigma", "lora")])
def test_kohyas_keys_are_refused_where_nothing_reads_them(family, method, make_spec, tmp_path):
    with pytest.raises(ProblemError, match=r"No program reads .* --set export\.format=auto"):
        train(make_spec(f"method={method}", "export.format=kohya", family=family), tmp_path)


@pytest.mark.parametrize("family", WITHOUT_BIASES)
@pytest.mark.full_unless(family=["flux2-klein"])
def test_bitfit_is_refused_for_a_denoiser_without_biases(family, make_spec, tmp_path):
    with pytest.raises(ProblemError, match="trains only biases, and this denoiser has none"):
        prepare_run(make_spec("method=bitfit", family=family), tmp_path)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WITHOUT_BIASES])
@pytest.mark.full_unless(family=["sd3", "sd"])
def test_a_bitfit_export_is_the_base_with_other_biases(family, models, make_spec, tmp_path):
    exported = train(make_spec("method=bitfit", family=family), tmp_path)

    base, tuned = (denoiser_of(stock_pipeline(folder)).state_dict() for folder in (models[family], exported))

    changed, biases = (
        {key for key in base if not torch.equal(base[key], tuned[key])},
        {key for key in base if key.endswith(".bias")},
    )
    assert changed <= biases
    assert len(changed) > 0.9 * len(biases)


def test_a_full_export_takes_the_chosen_dtype_or_says_that_it_cannot(make_spec, tmp_path):
    spec, name = make_spec("method=full"), "transformer/diffusion_pytorch_model.safetensors"
    exact = load_file(train(spec, tmp_path) / name)

    narrow = load_file(exported_as(spec, tmp_path, dtype="bf16") / name)

    torch.testing.assert_close(narrow, {key: each.bfloat16() for key, each in exact.items()}, rtol=0, atol=0)
    with pytest.raises(ProblemError, match="loss that is not finite"):
        train(huge := make_spec("method=full", "steps=1", "optimizer.learning_rate=1e6"), tmp_path / "big")
    with pytest.raises(ProblemError, match="too large for fp16"):
        exported_as(huge, tmp_path / "big", dtype="fp16")


def test_a_full_f_lite_export_holds_the_rotary_tables_that_its_own_code_loads(make_spec, tmp_path):
    exported = train(make_spec("method=full", family="f-lite"), tmp_path)

    tensors = load_file(exported / "dit_model" / "diffusion_pytorch_model.safetensors")

    angles = torch.tensor([3, 3 / 100, 500, 500 / 100])  # Row 3 and column 500, for a head of 8.
    assert tensors["rope.freqs_hw_cos"].shape == (512, 512, 4)
    torch.testing.assert_close(tensors["rope.freqs_hw_cos"][3, 500], angles.cos())
    torch.testing.assert_close(tensors["rope.freqs_hw_sin"][3, 500], angles.sin())
    assert json.loads((exported / "model_index.json").read_text())["dit_model"] == ["f_lite.model", "DiT"]


@pytest.mark.full_unless(family=["flux", "deepfloyd-if"])
def test_a_full_export_stands_alone_even_from_sharded_half_precision_files(family, models, make_spec, tmp_path):
    stock_pipeline(models[family]).to(torch.float16).save_pretrained(
        tmp_path / "base", variant="fp16", max_shard_size="8KB"
    )
    assert list((tmp_path / "base").glob("*/*fp16-00002-of-*"))
    spec = make_spec("method=full", f"model.path={tmp_path / 'base'}", family=family)
    exported = train(spec, tmp_path / "run")
    denoiser = saved_denoiser(spec, tmp_path / "run")
    shutil.rmtree(tmp_path / "base")

    loaded = stock_pipeline(exported)

    torch.testing.assert_close(denoiser_of(loaded).state_dict(), denoiser.state_dict(), rtol=0, atol=0)
    assert sample(loaded, family).isfinite().all()


def sample_with_its_own_sampler(folder, family):
    if family != "ddpm":
        return sample(stock_pipeline(folder), family, 30)
    pipeline, noise = diffusers.DDPMPipeline.from_pretrained(folder), torch.Generator().manual_seed(1)
    return 2 * pipeline(num_inference_steps=100, output_type="pt", generator=noise).images - 1


@pytest.mark.full
def test_a_full_fine_tune_on_one_image_gives_that_image_back(family, models, make_spec, tmp_path):
    data = write_images(tmp_path / "data", [(32, 32)])
    recipe = ("method=full", "steps=1500", "batch_size=8", "caption_dropout=0", "checkpoint.every=0")
    optimizer = "optimizer={learning_rate: 2e-3, schedule: cosine}"
    stock = stock_pipeline(models[family])
    target, _ = stock_posterior(stock, picture((32, 32), (0, 0)))

    exported = train(make_spec(*recipe, optimizer, f"datasets[0].path={data}", family=family), tmp_path / "run")

    before, after = (
        (sample_with_its_own_sampler(each, family) - target).norm() / target.norm()
        for each in (models[family], exported)
    )
    print(f"{family}: the latent's relative error went from {before:.2f} to {after:.3f}")
    assert before > 1
    # From a predicted noise, the sampler magnifies the model's error up to 15 times.
    assert after < (0.1 if FAMILIES[family].flow else 0.4)

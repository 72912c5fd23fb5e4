"""Models that come as one file, and VAEs that replace a model's own."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from torch.nn.utils import parameters_to_vector

from tests.support import models as tiny
from tests.support.calls import assert_called_as_in_stock
from tests.support.data import write_images
from tests.support.memory import share_left_in_files
from tests.support.problems import problem_of
from tests.support.single_files import RULES, in_scaled_fp8, original_denoiser, original_vae, write_single_file
from tests.support.steps import prepare_run
from tests.support.stock import denoiser_of, stock_latents, stock_pipeline
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.library import check, train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.pinning import pin_model
from tunerd_trainer.models.quantization import quantizable_layers
from tunerd_trainer.models.single_file import contents_of

LORA = "pytorch_lora_weights.safetensors"


def community_model(family, models, folder):
    """Every weight differs from the base's, but those of SD3's first text encoder, which its file lacks."""
    pipeline = stock_pipeline(models[family])
    torch.manual_seed(1)
    for name, part in pipeline.components.items():
        if isinstance(part, torch.nn.Module) and (family, name) != ("sd3", "text_encoder"):
            for weight in part.parameters():
                weight.data += 0.01 * torch.randn_like(weight)
    pipeline.save_pretrained(folder)
    return pipeline


@pytest.fixture
def sd_file(models, tmp_path):
    return write_single_file("sd", stock_pipeline(models["sd"]), tmp_path / "community.safetensors")


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
def test_a_single_file_trains_and_exports_as_the_same_weights_in_a_folder_do(family, models, make_spec, tmp_path):
    pipeline = community_model(family, models, tmp_path / "folder")
    file = write_single_file(family, pipeline, tmp_path / "community.safetensors")
    settings = ("method=full", f"model.pipeline={models[family]}")

    ours, theirs = (
        stock_pipeline(train(make_spec(*settings, f"model.path={path}", family=family), f"{path}-run"))
        for path in (file, tmp_path / "folder")
    )

    # In norms, since Adam magnifies the rounding of a single gradient near 0.
    base, mine, other = (parameters_to_vector(denoiser_of(each).parameters()) for each in (pipeline, ours, theirs))
    assert (mine - other).norm() < 1e-3 * (other - base).norm()
    torch.testing.assert_close(ours.vae.state_dict(), pipeline.vae.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(stock_latents(ours, family), stock_latents(theirs, family), rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_a_flux_file_with_only_a_denoiser_in_fp8_loads(models, make_spec, tmp_path):
    """diffusers' converter takes only the published width."""
    base = shutil.copytree(models["flux"], tmp_path / "base")
    wide = {"attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": (16, 56, 56)}
    config = diffusers.FluxTransformer2DModel.load_config(base / "transformer")
    denoiser = diffusers.FluxTransformer2DModel.from_config(config | wide)
    denoiser.save_config(base / "transformer")
    tensors = {name: each.to(torch.float8_e4m3fn) for name, each in original_denoiser("flux", denoiser, "").items()}
    save_file(tensors, file := tmp_path / "flux.safetensors")

    prepared = prepare_run(make_spec(f"model.path={file}", f"model.pipeline={base}", family="flux"), tmp_path / "run")

    loaded = prepared.model.load("transformer", torch.bfloat16, HOST).state_dict()
    mapped = prepared.model.load_mapped("transformer", torch.bfloat16)
    for name, weight in denoiser.state_dict().items():
        assert torch.equal(loaded[name], weight.to(torch.float8_e4m3fn).bfloat16()), name
        assert torch.equal(loaded[name], mapped.state_dict()[name].bfloat16()), name
    assert share_left_in_files(mapped) == 1


def loaded_from(file, family, models, make_spec):
    spec = make_spec(f"model.path={file}", f"model.pipeline={models[family]}", family=family)
    recipe = check_rules(spec, describe_machine()).recipe
    recipe.model.CopyFrom(pin_model(recipe.spec, file.parent, Reporter(lambda report: None)))
    return BaseModel(recipe)


def assert_has_weights(model, expected):
    """Whether the denoiser is loaded whole, or left in its file to be quantized."""
    part = model.layout.family.denoiser
    mapped = model.load_mapped(part, torch.float32)
    on_use = {f"{name}.weight": mapped.get_submodule(name).weight for name in quantizable_layers(mapped)}
    for ours in (model.load(part, torch.float32, HOST).state_dict(), mapped.state_dict() | on_use):
        torch.testing.assert_close(dict(ours), dict(expected), rtol=0, atol=0)
    assert share_left_in_files(mapped) > 0.8


@pytest.mark.parametrize("family", [name for name, facts in FAMILIES.items() if facts.single_file])
def test_a_denoiser_alone_under_diffusers_names_loads_whatever_its_ending(family, models, make_spec, tmp_path):
    tensors = {name: 2 * each for name, each in denoiser_of(stock_pipeline(models[family])).state_dict().items()}
    save_file(tensors, file := tmp_path / ("model.sft", "model.ckpt", "model")[len(family) % 3])

    assert_has_weights(loaded_from(file, family, models, make_spec), tensors)


@pytest.mark.parametrize("family", [name for name in RULES if name != "flux"])  # Its converter needs the full width.
def test_a_denoiser_alone_under_its_original_names_loads_also_in_scaled_fp8(family, models, make_spec, tmp_path):
    denoiser = denoiser_of(stock_pipeline(models[family]))
    original = original_denoiser(family, denoiser, ("model.diffusion_model.", "")[len(family) % 2])
    stored, restored = in_scaled_fp8(original, ("weight_scale", "scale_weight")[len(family) > 5])
    files = {name: tmp_path / f"{name}.safetensors" for name in ("original", "stored", "restored")}
    for name, tensors in zip(files, (original, stored, restored), strict=True):
        save_file({key.replace("_norm.scale", "_norm.weight"): each for key, each in tensors.items()}, files[name])

    plain, scaled, twin = (loaded_from(file, family, models, make_spec) for file in files.values())

    assert_has_weights(plain, denoiser.state_dict())
    assert_has_weights(scaled, twin.load(twin.layout.family.denoiser, torch.float32, HOST).state_dict())
    assert len(stored) > len(original)


def test_the_text_encoders_of_a_scaled_fp8_file_are_scaled_too(models, make_spec, tmp_path):
    stored, restored = in_scaled_fp8(
        load_file(write_single_file("sd3", stock_pipeline(models["sd3"]), tmp_path / "whole"))
    )
    save_file(stored, tmp_path / "stored")
    save_file(restored, tmp_path / "restored")

    scaled, twin = (loaded_from(tmp_path / name, "sd3", models, make_spec) for name in ("stored", "restored"))

    for part in ("text_encoder_2", "text_encoder_3"):
        torch.testing.assert_close(
            *(each.load(part, torch.float32, HOST).state_dict() for each in (scaled, twin)), rtol=0, atol=0
        )


def test_a_file_that_fits_several_published_models_lists_them_and_its_unread_parts_get_a_warning(
    models, make_spec, tmp_path
):
    tensors = original_denoiser("qwen-image", stock_pipeline(models["qwen-image"]).transformer)
    save_file(tensors | {"vae.conv1.weight": torch.ones(1)}, file := tmp_path / "all-in-one.safetensors")
    spec = make_spec(f"model.path={file}", family="qwen-image")

    problem = problem_of(check, spec, tmp_path)
    spec.model.pipeline = str(models["qwen-image"])
    (warning,) = check(spec, tmp_path).warnings

    assert (problem.field, "Qwen/Qwen-Image-Edit-2511" in problem.fix) == ("model.pipeline", True)
    assert "model.pipeline's is used instead" in warning.reason


def test_sd3_without_t5_trains_as_its_stock_pipeline_runs(models, make_spec, tmp_path, monkeypatch):
    stock = diffusers.StableDiffusion3Pipeline.from_pretrained(
        models["sd3"], text_encoder_3=None, tokenizer_3=None, dtype=torch.float32
    )
    stock.save_pretrained(tmp_path / "model")
    data = write_images(tmp_path / "data", [(32, 32)])
    settings = (f"model.path={tmp_path / 'model'}", f"datasets[0].path={data}", "batch_size=1", "caption_dropout=0")

    assert_called_as_in_stock("sd3", stock, prepare_run(make_spec(*settings), tmp_path / "run"), monkeypatch, 32, 32)


def test_a_files_markers_set_the_objective_unless_the_spec_does(models, make_spec, tmp_path):
    markers = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    file = write_single_file("sdxl", stock_pipeline(models["sdxl"]), tmp_path / "v.safetensors", **markers)
    settings = (f"model.path={file}", f"model.pipeline={models['sdxl']}")

    marked, told = (
        check(make_spec(*settings, *more, family="sdxl"), tmp_path).spec.objective
        for more in ((), ("objective.zero_terminal_snr=false",))
    )

    assert (marked.prediction, marked.zero_terminal_snr) == ("v", True)
    assert (told.prediction, told.zero_terminal_snr) == ("v", False)


@pytest.mark.parametrize(
    ("shapes", "base"),
    [
        ({"double_blocks.0.img_mod.lin.weight": [1], "guidance_in.in_layer.weight": [1]}, "FLUX.1-dev"),
        ({"model.diffusion_model.double_blocks.0.img_mod.lin.weight": [1]}, "FLUX.1-schnell"),
        ({f"joint_blocks.{n}.x_block.attn.qkv.weight": [1] for n in range(38)}, "stable-diffusion-3.5-large"),
        ({"single_stream_modulation.lin.weight": [1], "guidance_in.in_layer.weight": [1]}, "FLUX.2-dev"),
        ({"double_blocks.0.img_attn.qkv.weight": [1], "distilled_guidance_layer.in_proj.bias": [1]}, "Chroma1-HD"),
        ({"input_blocks.0.0.weight": [1], "label_emb.0.0.weight": [1]}, "stable-diffusion-xl-base-1.0"),
    ],
)
def test_the_published_base_is_told_from_the_names(shapes, base):
    assert contents_of("file", shapes).base.partition("/")[2] == base


def changed(change):
    def write(file):
        save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)

    return write


def quantized_as(dtype, scale):
    return changed(lambda own: own | {"a.weight": torch.ones(4, 64).to(dtype), "a.weight_scale": scale})


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "MODEL_DAMAGED", "is truncated"),
        (lambda file: file.write_text("<html>Please log in</html>"), "MODEL_DAMAGED", "has no header"),
        (changed(lambda _: {"lora_unet_x.alpha": torch.ones(1)}), "FAMILY_UNSUPPORTED", "lora.init"),
        (quantized_as(torch.int8, torch.ones(1)), "FAMILY_UNSUPPORTED", "other than fp8"),
        (quantized_as(torch.float8_e4m3fn, torch.ones(4, 2)), "FAMILY_UNSUPPORTED", "other than fp8"),
        (changed(lambda own: own | {"edm_mean": torch.ones(1)}), "FAMILY_UNSUPPORTED", "EDM"),
        (
            changed(lambda own: own | {"model.diffusion_model.input_blocks.0.0.weight": torch.ones(32, 9, 3, 3)}),
            "SHAPE_MISMATCH",
            "Inpainting",
        ),
        (
            changed(lambda own: {name: each for name, each in own.items() if "0.mlp.fc1.weight" not in name}),
            "MODEL_DAMAGED",
            "weights are missing",
        ),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(damage, code, words, sd_file, models, make_spec, tmp_path):
    damage(sd_file)

    spec = make_spec(f"model.path={sd_file}", f"model.pipeline={models['sd']}", family="sd")
    problem = problem_of(train, spec, tmp_path / "run")

    assert problem.code == code
    assert words in problem.reason + problem.fix


def test_a_file_needs_a_base_of_its_own_family(sd_file, models, make_spec, tmp_path):
    unknown, wrong = (
        problem_of(check, make_spec(f"model.path={sd_file}", *more, family="sd"), tmp_path)
        for more in ((), (f"model.pipeline={models['sdxl']}",))
    )

    assert (unknown.code, unknown.field) == ("REQUIRED", "model.pipeline")
    assert (wrong.code, wrong.field) == ("SHAPE_MISMATCH", "model.pipeline")


def test_another_vae_in_any_form_is_trained_with_and_exported(models, make_spec, tmp_path):
    other = community_model("sd", models, tmp_path / "pipeline").vae
    other.save_pretrained(tmp_path / "alone")
    save_file(original_vae(other), tmp_path / "original.safetensors")
    shutil.copytree(tmp_path / "alone", shutil.copytree(models["sd"], tmp_path / "twin") / "vae", dirs_exist_ok=True)
    forms = ("pipeline", "alone", "original.safetensors", "alone/diffusion_pytorch_model.safetensors")

    def trained(name, *settings):
        return train(make_spec(*settings, family="sd"), tmp_path / "runs" / name, cache=tmp_path / "cache")

    own, twin = trained("own"), trained("twin", f"model.path={tmp_path / 'twin'}")
    replaced = [trained(str(index), f"model.vae={tmp_path / form}") for index, form in enumerate(forms)]
    whole = trained("whole", "method=full", f"model.vae={tmp_path / 'original.safetensors'}")

    def weights_in(folder):
        return save(load_file(folder / LORA))  # Without the header, which names the base model.

    assert set(map(weights_in, replaced)) == {weights_in(twin)} != {weights_in(own)}
    torch.testing.assert_close(stock_pipeline(whole).vae.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_vae_with_other_latents_is_refused(models, make_spec, tmp_path):
    wide = diffusers.AutoencoderKL.from_config(tiny.vae(None).config, latent_channels=16)
    save_file(original_vae(wide), tmp_path / "wide.safetensors")

    for family, vae, words in (
        ("sd", models["sd3"], "scaling_factor"),
        ("sd", tmp_path / "wide.safetensors", "4 latent channels"),
        ("deepfloyd-if", models["sd"], "trains on pixels"),
    ):
        problem = problem_of(check, make_spec(f"model.vae={vae}", family=family), tmp_path)
        assert (problem.field, words in problem.reason) == ("model.vae", True), problem

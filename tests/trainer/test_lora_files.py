"""`lora.init` in each program's format. At step 0, each layer must act as the base's weight plus the file's change."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import save_file

from tests.support import single_files
from tests.support.adapters import (
    LAYERS,
    assert_same_change,
    attached,
    export,
    loaded_by,
    matrices_of,
    modules_of,
    networks_of,
    randomize,
    text_encoders_of,
)
from tests.support.problems import problem_of
from tests.support.stock import denoiser_of, stock_pipeline
from tests.support.web_uis import comfyui_weights
from tunerd_trainer.library import check, train

COMFYUI = "pytorch_lora_weights_comfyui.safetensors"
PIXART = {
    "^transformer_blocks": "blocks",
    r"attn1\.to_([qkv])": r"attn.qkv|\1|",
    r"attn2\.to_q": "cross_attn.q_linear",
    r"attn2\.to_([kv])": r"cross_attn.kv_linear|\1|",
    r"attn1\.to_out\.0": "attn.proj",
    r"attn2\.to_out\.0": "cross_attn.proj",
    r"ff\.net\.0\.proj": "mlp.fc1",
    r"ff\.net\.2": "mlp.fc2",
    "^pos_embed": "x_embedder",
    r"^caption_projection\.linear_": "y_embedder.y_proj.fc",
    r"^adaln_single\.emb\.timestep_embedder\.linear_(\d)": lambda match: f"t_embedder.mlp.{2 * int(match[1]) - 2}",
    r"^adaln_single\.linear": "t_block.1",
    "^proj_out": "final_layer.linear",
}
OTHER_RULES = {"pixart-sigma": PIXART, "chroma": single_files.FLUX, "flux-kontext": single_files.FLUX}


def kohya(name):
    return f"lora_unet_{name.replace('.', '_')}", "lora_down.weight", "lora_up.weight"


def toolkit(name):
    return f"diffusion_model.{name}", "lora_A.weight", "lora_B.weight"


def lycoris(name):
    return f"lycoris_{name.replace('.', '_')}", "lora_down.weight", "lora_up.weight"


def weights_of(networks):
    return {name: each.weight.detach() for name, each in modules_of(networks).items() if type(each) in LAYERS}


def original(family, weights):
    """The same weights under the names, and in the fused layers, of the family's own code."""
    swapped = single_files.SWAPPED.get(family.removesuffix("-kontext"), "$")
    tensors = {
        f"{name}.weight": torch.cat(each.chunk(2)[::-1]) if re.match(swapped, name) else each
        for name, each in weights.items()
    }
    renamed = single_files.renamed(tensors, (single_files.RULES | OTHER_RULES).get(family, {}))
    return {name.removesuffix(".weight"): each for name, each in renamed.items()}


def random_lora(weights, keys, dora_axis=None):
    """A file's tensors, in which the rank and the alpha differ from layer to layer, and the weights that it gives."""
    torch.manual_seed(0)
    tensors, merged = {}, {}
    for index, (name, weight) in enumerate(weights.items()):
        rank, alpha, (key, down_key, up_key) = 1 + index % 19, 1.0 + index % 5, keys(name)
        down, up = torch.randn(rank, *weight.shape[1:]) / 10, torch.randn(len(weight), rank) / 10
        merged[name] = weight + alpha / rank * (up @ down.flatten(1)).view_as(weight)
        up = up.view(*up.shape, *[1] * (weight.ndim - 2))
        tensors |= {f"{key}.{down_key}": down, f"{key}.{up_key}": up, f"{key}.alpha": torch.tensor(alpha)}
        if dora_axis is not None:
            others = [axis for axis in range(weight.ndim) if axis != dora_axis]
            norms = torch.linalg.vector_norm(merged[name], dim=others, keepdim=True)
            tensors[f"{key}.dora_scale"] = norms * (growth := 0.8 + 0.4 * torch.rand_like(norms))
            merged[name] *= growth
    return tensors, merged


def assert_close(found, expected):
    for name, weight in expected.items():
        assert (found[name] - weight).norm() < 1e-4 * weight.norm(), name


@pytest.fixture
def spec_with(make_spec, tmp_path):
    def make(tensors, *overrides, family="sd", metadata=None):
        save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "x.safetensors", metadata)
        return make_spec(f"lora.init={tmp_path / 'x.safetensors'}", *overrides, family=family)

    return make


@pytest.fixture
def first_weights(spec_with, models):
    """Of every layer, at step 0 of a run whose spec has only `lora.init`."""

    def weights(tensors, *overrides, family="sd", **options):
        _, modules = attached(spec_with(tensors, *overrides, family=family, **options))
        return weights_of(networks_of(stock_pipeline(models[family]))) | matrices_of(networks_of(modules))

    return weights


@pytest.fixture
def denoiser_weights(models):
    return lambda family: weights_of({"": denoiser_of(stock_pipeline(models[family]))})


@pytest.mark.parametrize(("keys", "names"), [(kohya, "original"), (toolkit, "original"), (lycoris, "diffusers")])
@pytest.mark.full_unless(keys=[kohya], family=["sdxl", "sd3", "flux", "flux2-klein", "krea2", "z-image"])
def test_a_lora_on_every_layer_with_any_rank_and_alpha(family, keys, names, denoiser_weights, first_weights):
    base, named = denoiser_weights(family), original if names == "original" else lambda _, weights: weights
    tensors, merged = random_lora(named(family, base), keys)

    found = first_weights(tensors, family=family)

    assert_close(named(family, {name: found[name] for name in base}), merged)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_kohyas_dora_on_either_axis_starts_and_exports_whole(family, axis, models, spec_with, tmp_path):
    base = stock_pipeline(models[family])
    own = weights_of({"": denoiser_of(base)})
    tensors, merged = random_lora(original(family, own), kohya, dora_axis=axis)
    model, modules = attached(spec_with(tensors, family=family))

    assert_close(original(family, matrices_of(networks_of(modules))), merged)

    card, trained = export(model, randomize(modules), tmp_path), matrices_of(networks_of(modules))
    patched, unused = comfyui_weights(family, denoiser_of(base), tmp_path / COMFYUI)
    assert unused == []
    assert_same_change(patched, trained, base)
    assert_same_change(loaded_by(card, stock_pipeline(models[family]), tmp_path), trained, base)


def test_a_dora_on_the_inputs_trains_on_packed_layers_and_has_no_diffusers_format(
    denoiser_weights, spec_with, tmp_path
):
    tensors, _ = random_lora(original("flux", denoiser_weights("flux")), kohya, dora_axis=1)
    settings = ("model.quantization=int8-quanto", "precision=bf16", "steps=1")

    problem = problem_of(check, spec_with(tensors, "export.format=diffusers", family="flux"), tmp_path)
    exported = train(spec_with(tensors, *settings, *problem.overrides, family="flux"), tmp_path / "run")

    assert {path.name for path in exported.iterdir()} == {COMFYUI, "README.md"}


def test_xlabs_names_as_diffusers_reads_them(models, denoiser_weights, first_weights):
    names = {"img_attn.qkv": "qkv_lora1", "txt_attn.qkv": "qkv_lora2", "img_attn.proj": "proj_lora1"}
    names = {f"double_blocks.0.{name}": f"double_blocks.0.processor.{theirs}" for name, theirs in names.items()}
    names |= {
        f"single_blocks.0.{name}": f"single_blocks.0.processor.{theirs}_lora"
        for name, theirs in (("linear1", "qkv"), ("linear2", "proj"))
    }
    weights = original("flux", denoiser_weights("flux"))
    weights["single_blocks.0.linear1"] = weights["double_blocks.0.img_attn.qkv"]  # They leave out the MLP's rows.
    tensors, _ = random_lora(
        {name: weights[name] for name in names}, lambda name: (names[name], "down.weight", "up.weight")
    )
    tensors = {name: each for name, each in tensors.items() if not name.endswith(".alpha")}
    (stock := stock_pipeline(models["flux"])).load_lora_weights(dict(tensors))

    assert_close(first_weights(tensors, family="flux"), matrices_of(networks_of(stock)))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(
            r=3, lora_alpha=7, rank_pattern={"to_k": 20}, alpha_pattern={r"attn2\.to_q": 2}, use_rslora=True
        ),
        peft.LoKrConfig(r=2, alpha=7, decompose_factor=4, decompose_both=True, alpha_pattern={"to_k": 1}),
        peft.LoKrConfig(r=2, alpha=7, use_effective_conv2d=True),
        peft.LoKrConfig(r=64, alpha=7),
    ],
    ids=["patterns", "low-rank LoKr", "Tucker LoKr", "full LoKr"],
)
def test_what_peft_saves(config, models, make_spec, tmp_path):
    config.target_modules, stock = ["to_q", "to_k", "conv1"], stock_pipeline(models["sd"])
    adapted = peft.get_peft_model(stock.unet, config)
    torch.manual_seed(0)
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path)

    _, modules = attached(make_spec(f"lora.init={tmp_path / 'adapter_model.safetensors'}", family="sd"))

    assert_close(matrices_of(networks_of(modules)), matrices_of(networks_of(stock)))


@pytest.mark.parametrize("rank", [2, 0])
def test_lycoris_lokr_on_a_fused_layer_that_can_be_split(rank, denoiser_weights, first_weights, spec_with, tmp_path):
    base, name = denoiser_weights("flux"), "double_blocks.0.img_attn.qkv"
    rows, columns = (weight := original("flux", base)[name]).shape

    def lokr(factor):
        torch.manual_seed(0)
        small, up, down = torch.randn(factor, 4), torch.randn(rows // factor, 2), torch.randn(2, columns // 4)
        own = {"lokr_w1": small, "alpha": torch.tensor(3.0 if rank else 1e10).half()}  # As ai-toolkit saves it.
        own |= {"lokr_w2_a": up, "lokr_w2_b": down} if rank else {"lokr_w2": up @ down}
        change = torch.kron(small, up @ down) * (3 / rank if rank else 1)
        return {f"{kohya(name)[0]}.{kind}": each for kind, each in own.items()}, change

    found = first_weights(lokr(6)[0], family="flux")
    problem = problem_of(attached, spec_with(lokr(4)[0], family="flux"))

    assert_close(original("flux", {each: found[each] for each in base}), {name: weight + lokr(6)[1]})
    assert "cannot be split" in problem.reason


def test_a_tucker_convolution_in_narrow_dtypes(denoiser_weights, first_weights):
    weight, key = denoiser_weights("sd")[name := "mid_block.resnets.0.conv1"], "lora_unet_middle_block_0_in_layers_2"
    torch.manual_seed(0)
    down, mid = torch.randn(2, weight.shape[1], 1, 1).bfloat16(), torch.randn(2, 2, 3, 3).half()
    up = torch.randn(len(weight), 2, 1, 1).to(torch.float8_e4m3fn)
    inputs = outputs = torch.randn(1, weight.shape[1], 3, 3)
    for each in (down, mid, up):
        outputs = torch.conv2d(outputs, each.float())

    found = first_weights(
        {f"{key}.lora_{kind}.weight": each for kind, each in zip(("down", "mid", "up"), (down, mid, up), strict=True)}
    )

    torch.testing.assert_close(torch.conv2d(inputs, found[name] - weight), outputs, atol=1e-3, rtol=1e-4)


TEXT_KEYS = {
    "kohya": lambda number, name: (f"lora_te{number}_{name.replace('.', '_')}", *kohya("")[1:]),
    "ComfyUI": lambda number, name: (f"text_encoders.clip_{'lg'[number - 1]}.transformer.{name}", *toolkit("")[1:]),
    "old diffusers": lambda number, name: (
        f"text_encoder{'_2' if number == 2 else ''}.{name}",
        *("lora_linear_layer.down.weight", "lora_linear_layer.up.weight"),
    ),
}


@pytest.mark.parametrize(("family", "style"), [("sdxl", "kohya"), ("sd3", "ComfyUI"), ("sd", "old diffusers")])
def test_text_encoder_weights_are_started_from_and_exported(family, style, models, spec_with, tmp_path):
    def keys(layer):
        part, _, name = layer.partition(".")
        name = re.sub("^encoder", "text_model.encoder", name)
        return TEXT_KEYS[style](2 if part.endswith("2") else 1, name)

    base = stock_pipeline(models[family])
    tensors, merged = random_lora(weights_of(text_encoders_of(base)), keys)
    model, modules = attached(spec_with(tensors, family=family))

    assert_close(found := matrices_of(networks_of(modules)), merged)

    card = export(model, modules, tmp_path)
    file = tmp_path / (COMFYUI if family == "sd3" else "pytorch_lora_weights.safetensors")
    assert_same_change(comfyui_weights(family, denoiser_of(base), file, **text_encoders_of(base))[0], found, base)
    assert_same_change(loaded_by(card, stock_pipeline(models[family]), tmp_path), found, base)


def test_each_part_has_its_own_alpha_in_diffusers_header(models, first_weights):
    base = weights_of(networks_of(stock_pipeline(models["sd"])))
    unet, text = (next(name for name in base if name.endswith(end)) for end in ("to_q", "fc1"))
    tensors, _ = random_lora(
        {name: base[name] for name in (unet, text)},
        lambda name: (name if name == text else f"unet.{name}", *toolkit("")[1:]),
    )
    tensors = {name: each for name, each in tensors.items() if not name.endswith(".alpha")}
    header = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 3, "text_encoder.lora_alpha": 10})}

    found = first_weights(tensors, metadata=header)

    for name, key, scale in ((unet, f"unet.{unet}", 3 / 1), (text, text, 10 / 2)):
        change = tensors[f"{key}.lora_B.weight"] @ tensors[f"{key}.lora_A.weight"]
        assert_close(found, {name: base[name] + scale * change})


@pytest.fixture
def flux_lora(denoiser_weights):
    name = "double_blocks.0.img_attn.proj"
    return random_lora({name: original("flux", denoiser_weights("flux"))[name]}, kohya)[0]


def test_t5_weights_are_refused_and_then_passed_over_by_name_as_are_embeddings(flux_lora, spec_with, tmp_path):
    t5 = {f"lora_te3_encoder_block_0_layer_0_SelfAttention_q.{end}": torch.ones(2, 2) for end in kohya("")[1:]}
    tensors = flux_lora | t5 | {"bundle_emb.ohwx.clip_l": torch.ones(1, 8)}

    problem = problem_of(check, spec_with(tensors, family="flux"), tmp_path)
    warnings = check(spec_with(tensors, *problem.overrides, family="flux"), tmp_path).warnings

    assert "not a CLIP" in problem.reason
    assert [("lora_te3" in each.reason, "bundle_emb.ohwx" in each.reason) for each in warnings] == [
        (True, False),
        (False, True),
    ]


ONE, LAYER = torch.ones(2, 2), "lora_unet_double_blocks_0_img_attn_proj"
UNUSABLE = {
    "is a LoHa": lambda own: {f"{LAYER}.hada_w1_a": ONE},
    "is an OFT": lambda own: {f"{LAYER}.oft_blocks": ONE},
    "whole weights, norms or biases": lambda own: own | {"diffusion_model.img_in.diff_b": ONE},
    "it has 1 others": lambda own: own | {"double_blocks.0.img_attn.norm.key_norm.scale": ONE},
    "a model's own weights": lambda own: {"double_blocks.0.img_mod.lin.weight": ONE},
    "only a textual inversion": lambda own: {"emb_params": ONE},
    "incomplete": lambda own: {name: each for name, each in own.items() if "lora_up" not in name},
    "for another model: this one lacks 1 of its 1": lambda own: {
        name.replace("_0_", "_77_"): each for name, each in own.items()
    },
    "for another model: flux has no CLIP": lambda own: (
        own | {name.replace(LAYER, "lora_te2_text_projection"): each.clone() for name, each in own.items()}
    ),
    "another size": lambda own: own | {f"{LAYER}.lora_up.weight": torch.ones(999, 1)},
    "one layer twice": lambda own: (
        own
        | {
            name.replace(LAYER, "transformer.transformer_blocks.0.attn.to_out.0"): each.clone()
            for name, each in own.items()
        }
    ),
    "a LoKr and some a LoRA": lambda own: (
        own | {"lora_unet_img_in.lokr_w1": ONE, "lora_unet_img_in.lokr_w2": ONE.clone()}
    ),
}


@pytest.mark.parametrize("words", UNUSABLE)
def test_what_cannot_be_used_is_named(words, flux_lora, spec_with, tmp_path):
    problem = problem_of(check, spec_with(UNUSABLE[words](flux_lora), family="flux"), tmp_path)

    assert (problem.code, problem.field, words in problem.reason) == ("LORA_MISMATCH", "lora.init", True)


def test_a_pickle_is_refused_with_code_that_converts_it(flux_lora, make_spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(flux_lora, pickle := tmp_path / "lora.pt")

    problem = problem_of(check, make_spec(f"lora.init={pickle}", family="flux"), tmp_path)
    exec(f"import safetensors.torch, torch; {problem.fix.partition('run ')[2].rstrip('.')}", {"FILE": pickle})

    assert "is a pickle" in problem.reason
    assert attached(make_spec(f"lora.init={tmp_path / 'lora.safetensors'}", family="flux"))

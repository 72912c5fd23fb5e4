"""Tiny random pipelines of each family, stored as awkwardly as the published ones."""

import re
import shutil

import diffusers
import safetensors.torch
import torch
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from tests.support import llm_models, wan_models
from tests.support.f_lite import FLitePipeline
from tunerd_trainer.demo import text
from tunerd_trainer.models.families.f_lite.denoiser import DiT

LLM_FAMILIES = (
    "krea2",
    "z-image",
    "flux2-klein",
    "flux2",
    "qwen-image",
    "qwen-image-edit",
    "qwen-image-edit-plus",
    "qwen-image-2.1",
)
VIDEO_FAMILIES = ("wan", "wan-i2v")
FAMILIES = (
    "sd3",
    "flux",
    "flux-kontext",
    "chroma",
    "sdxl",
    "sd",
    "pixart-sigma",
    "f-lite",
    "deepfloyd-if",
    "ddpm",
    *LLM_FAMILIES,
    *VIDEO_FAMILIES,
)
EDITORS = ("flux-kontext", "flux2-klein", "flux2", "qwen-image-edit", "qwen-image-edit-plus", "qwen-image-2.1")
# In the tests that every family takes, each image is its own reference for these.
ALWAYS_EDITING = ("flux-kontext", "qwen-image-edit", "qwen-image-edit-plus")
WITHOUT_BIASES = ("flux2-klein", "flux2", "qwen-image-2.1")
WORDS = ("a", "red", "blue", "fox", "owl", "picture")
TEXT_TOKENS = 6
NO_FILTER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
# Each part's dtype on disk, and whether it is in shards. The others are in one fp32 file.
FP16, FP16_SHARDS, BF16_SHARDS = (torch.float16, False), (torch.float16, True), (torch.bfloat16, True)
STORAGE = {
    "sd3": {"text_encoder": FP16, "text_encoder_2": FP16, "text_encoder_3": FP16_SHARDS},
    "flux": {"text_encoder": (torch.bfloat16, False), "text_encoder_2": BF16_SHARDS, "transformer": BF16_SHARDS},
    "sdxl": {"text_encoder": FP16, "text_encoder_2": FP16},
    "pixart-sigma": {"text_encoder": FP16_SHARDS, "transformer": (torch.float32, True)},
    "f-lite": {"text_encoder": BF16_SHARDS, "dit_model": BF16_SHARDS},
    "deepfloyd-if": {"text_encoder": FP16_SHARDS},
    **{family: {"text_encoder": BF16_SHARDS, "transformer": (torch.float32, True)} for family in VIDEO_FAMILIES},
    **{family: {"text_encoder": BF16_SHARDS, "transformer": BF16_SHARDS} for family in ("chroma", *LLM_FAMILIES)},
}


def vae(shift):
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 8, 8),
        latent_channels=4,
        norm_num_groups=4,
        sample_size=32,
        shift_factor=shift,
    )
    with torch.no_grad():
        # Like a trained VAE: a narrow posterior, and latents of about unit size.
        model.quant_conv.weight[4:] = 0
        model.quant_conv.bias[4:] = -12
        spread = model.encode(torch.rand(8, 3, 32, 32) * 2 - 1).latent_dist.mean.std().item()
    model.register_to_config(scaling_factor=1 / spread)
    return model.eval()


def encoders(*parts):
    names = ("", "_2", "_3")
    return {
        key: value
        for name, (model, tokenizer) in zip(names, parts, strict=False)
        for key, value in ((f"text_encoder{name}", model), (f"tokenizer{name}", tokenizer))
    }


def clip(model_class=CLIPTextModelWithProjection, width=16, tokens=TEXT_TOKENS):
    """diffusers tells the two CLIPs of a single file apart by their widths."""
    return text.clip(model_class, WORDS, width, tokens)


def sd3(clip_tokens=TEXT_TOKENS):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=48,
        caption_projection_dim=64,
        pooled_projection_dim=48,
        pos_embed_max_size=16,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(0.06),
        **encoders(clip(tokens=clip_tokens), clip(width=32, tokens=clip_tokens), text.t5(WORDS, 48)),
    )


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae(0.11),
        **encoders(clip(CLIPTextModel), text.t5(WORDS, 32)),
    )


def flux_kontext():
    return diffusers.FluxKontextPipeline(**flux().components)


def chroma():
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        axes_dims_rope=(4, 6, 6),
        approximator_hidden_dim=32,
        approximator_layers=1,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ChromaPipeline(scheduler, vae(0.11), *text.t5(WORDS, 32), transformer)


def z_image():
    return llm_models.z_image(vae(0.11))


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        cross_attention_dim=48,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    return diffusers.StableDiffusionXLPipeline(
        unet=unet, scheduler=scheduler, vae=vae(None), **encoders(clip(CLIPTextModel), clip(width=32))
    )


def sd():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=16,
    )
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )
    return diffusers.StableDiffusionPipeline(
        unet=unet, scheduler=scheduler, vae=vae(None), **encoders(clip(CLIPTextModel)), **NO_FILTER
    )


def pixart_sigma():
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=8,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        cross_attention_dim=64,
        caption_channels=32,
        use_additional_conditions=False,
        interpolation_scale=1,
    )
    return diffusers.PixArtSigmaPipeline(
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=vae(None),
        **encoders(text.t5(WORDS, 32)),
    )


def f_lite():
    denoiser = DiT(
        hidden_size=64, depth=2, num_heads=8, cross_attn_input_size=32, residual_v=True, train_bias_and_rms=False
    )
    return FLitePipeline(dit_model=denoiser, vae=vae(0.11), **encoders(text.t5(WORDS, 32, layers=8)))


def deepfloyd_if():
    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        in_channels=3,
        out_channels=6,
        block_out_channels=(8, 16, 64),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("ResnetDownsampleBlock2D",) * 2 + ("SimpleCrossAttnDownBlock2D",),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D",) + ("ResnetUpsampleBlock2D",) * 2,
        attention_head_dim=16,
        cross_attention_dim=32,
        encoder_hid_dim=32,
        encoder_hid_dim_type="text_proj",
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        cross_attention_norm="group_norm",
        resnet_time_scale_shift="scale_shift",
        act_fn="gelu",
    )
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2", thresholding=True, sample_max_value=1.5, variance_type="learned_range"
    )
    parts = encoders(text.t5(WORDS, 32))
    return diffusers.IFPipeline(unet=unet, scheduler=scheduler, watermarker=None, **parts, **NO_FILTER)


def ddpm():
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(8, 16, 64),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler(variance_type="fixed_large"))


@torch.random.fork_rng()  # A test may have seeded the generator before it first asks for a model.
def build(family, folder):
    torch.manual_seed(0)
    name = re.sub(r"\W", "_", family)
    pipeline = (globals().get(name) or getattr(wan_models if name.startswith("wan") else llm_models, name))()
    pipeline.save_pretrained(folder)
    for name, part in pipeline.components.items():
        dtype, is_sharded = STORAGE.get(family, {}).get(name, (torch.float32, False))
        if isinstance(part, torch.nn.Module):
            shutil.rmtree(folder / name)
            size = sum(each.nbytes for each in torch.nn.Module.to(part, dtype).state_dict().values())
            part.save_pretrained(folder / name, max_shard_size=size * 2 // 3 if is_sharded else "5GB")
    if family in llm_models.PROCESSORS:
        llm_models.store_as_published(family, folder)
    if family == "ddpm":
        _store_as_the_first_pipelines_were(folder)
    return folder


def _store_as_the_first_pipelines_were(folder):
    """With no folders for the parts, and under the attention layers' first names."""
    for path in list(folder.glob("*/*")):
        path.rename(folder / path.name)
    for part in ("unet", "scheduler"):
        (folder / part).rmdir()
    weights = folder / "diffusion_pytorch_model.safetensors"
    first_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = safetensors.torch.load(weights.read_bytes())
    renamed = {re.sub(r"to_([qkv]|out\.0)", lambda name: first_names[name[0]], key): tensors[key] for key in tensors}
    safetensors.torch.save_file(renamed, weights, {"format": "pt"})


def text_tokens(family):
    """IF's stock pipeline takes no other length than its own."""
    if family in LLM_FAMILIES:
        return llm_models.TEXT_TOKENS
    return None if family in ("sd", "sdxl", "deepfloyd-if", "ddpm") else TEXT_TOKENS


def with_own_references(spec, family):
    """Makes each image its own reference, in the datasets that have none, if the family is there only to edit."""
    for dataset in (*spec.datasets, *spec.validation.datasets) if family in ALWAYS_EDITING else ():
        if not dataset.references and not dataset.reference_columns:
            dataset.references.append(dataset.path)
            dataset.reference_resolution = dataset.reference_resolution or 32
    return spec


def with_stills(spec, family):
    """In the tests that every family takes, a video model's datasets that give no length have one frame."""
    for dataset in (*spec.datasets, *spec.validation.datasets) if family.startswith("wan") else ():
        dataset.frames = dataset.frames if dataset.HasField("frames") else 1
    return spec

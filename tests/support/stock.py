"""Stock diffusers and PEFT, called in one way for every family. The tests hold tunerd against them."""

import json
import shutil

import diffusers
import peft
import torch
from diffusers.image_processor import VaeImageProcessor

from tests.support.f_lite import FLitePipeline
from tests.support.models import TEXT_TOKENS, text_tokens


class UnconditionalPipeline(diffusers.DDIMPipeline):
    """Takes the other pipelines' arguments."""

    def __call__(self, prompt, width, height, num_inference_steps, generator=None, output_type="pil", **unused):
        self.unet.register_to_config(sample_size=(height, width))
        result = super().__call__(1, generator, num_inference_steps=num_inference_steps, output_type=output_type)
        return diffusers.ImagePipelineOutput(2 * result.images - 1) if output_type == "pt" else result

    def save_pretrained(self, folder, **options):
        diffusers.DDPMPipeline(self.unet, self.scheduler).save_pretrained(folder, **options)


def stock_pipeline(folder):
    name = json.loads((folder / "model_index.json").read_text())["_class_name"]
    others = {"FLitePipeline": FLitePipeline, "DDPMPipeline": UnconditionalPipeline}
    pipeline = others.get(name, diffusers.DiffusionPipeline).from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(pipeline, diffusers.IFPipeline):  # As diffusers' guide to fine-tuning it says.
        pipeline.scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config, variance_type="fixed_small")
    return pipeline


def with_fp16_variants(source, folder):
    shutil.copytree(source, folder)
    stock_pipeline(source).to(dtype=torch.float16).save_pretrained(folder, variant="fp16")
    return folder


def denoiser_of(pipeline):
    return next(getattr(pipeline, name) for name in ("transformer", "unet", "dit_model") if name in pipeline.config)


def with_denoiser(pipeline, denoiser):
    (name,) = (name for name in ("transformer", "unet", "dit_model") if name in pipeline.config)
    pipeline.register_modules(**{name: denoiser.eval()})
    return pipeline


def stock_options(family):
    """What makes the stock pipeline condition as a test's spec does."""
    options = {"guidance_scale": 1.0} | ({"max_sequence_length": TEXT_TOKENS} if text_tokens(family) else {})
    options |= {"clean_caption": False} if family in ("pixart-sigma", "deepfloyd-if") else {}
    return options | ({"use_resolution_binning": False} if family == "pixart-sigma" else {})


def stock_latents(pipeline, family, steps=3, width=32, height=32, **options):
    options = stock_options(family) | {"generator": torch.Generator().manual_seed(1)} | options
    output = "pt" if family in ("deepfloyd-if", "ddpm") else "latent"
    latents = pipeline(
        "a red fox", width=width, height=height, num_inference_steps=steps, output_type=output, **options
    )
    return unpacked(family, latents.images, width, height)


def unpacked(family, latents, width, height):
    return diffusers.FluxPipeline._unpack_latents(latents, height, width, 4) if family == "flux" else latents


def stock_posterior(pipeline, image):
    """The mean and the standard deviation, on the denoiser's scale."""
    pixels = VaeImageProcessor(vae_scale_factor=4).preprocess(image)
    if "vae" not in pipeline.config:
        return pixels, 0 * pixels
    posterior, config = pipeline.vae.encode(pixels).latent_dist, pipeline.vae.config
    return (posterior.mean - (config.shift_factor or 0)) * config.scaling_factor, posterior.std * config.scaling_factor


def with_lora(pipeline, folder):
    if hasattr(pipeline, "load_lora_weights"):
        pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    else:
        peft.PeftModel.from_pretrained(denoiser_of(pipeline), folder)
    return pipeline

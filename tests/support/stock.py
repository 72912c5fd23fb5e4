"""Stock diffusers and PEFT, called in one way for every family. The tests hold tunerd against them."""

import json
import shutil
from importlib.util import find_spec

import diffusers
import peft
import torch
import transformers
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

from tests.support.data import picture
from tests.support.f_lite import FLitePipeline
from tests.support.models import ALWAYS_EDITING, text_tokens
from tunerd_trainer.models.families.qwen_vision import StillImageProcessor

HAS_TORCHVISION = find_spec("torchvision") is not None


def shrink_qwen_references(monkeypatch, side=32):
    """Its pipelines scale every reference to a megapixel, which is 16,384 tokens for a tiny model."""
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", side**2)
    dimensions = pipeline_qwenimage_edit_plus.calculate_dimensions
    monkeypatch.setattr(
        pipeline_qwenimage_edit, "calculate_dimensions", lambda _, ratio: (*dimensions(side**2, ratio), None)
    )


class UnconditionalPipeline(diffusers.DDIMPipeline):
    """Takes the other pipelines' arguments."""

    def __call__(self, prompt, width, height, num_inference_steps, generator=None, output_type="pil", **unused):
        self.unet.register_to_config(sample_size=(height, width))
        result = super().__call__(1, generator, num_inference_steps=num_inference_steps, output_type=output_type)
        return diffusers.ImagePipelineOutput(2 * result.images - 1) if output_type == "pt" else result

    def save_pretrained(self, folder, **options):
        diffusers.DDPMPipeline(self.unet, self.scheduler).save_pretrained(folder, **options)


def stock_pipeline(folder, repaired=True):
    """`repaired` corrects the two pipelines that do not run their models as they were trained."""
    index = json.loads((folder / "model_index.json").read_text())
    others, parts = {"FLitePipeline": FLitePipeline, "DDPMPipeline": UnconditionalPipeline}, {}
    if "processor" in index and not HAS_TORCHVISION:  # `make test-versions` runs these tests with the published class.
        parts["processor"] = StillImageProcessor.from_pretrained(folder / "processor")
    if index["_class_name"] == "Flux2Pipeline" and not HAS_TORCHVISION:
        pipeline = _flux2_with_a_plain_tokenizer(folder)
    else:
        pipeline_class = others.get(index["_class_name"], diffusers.DiffusionPipeline)
        pipeline = pipeline_class.from_pretrained(folder, dtype=torch.float32, **parts)
    if "processor" in index:  # torchvision's resizing rounds differently. The tests of the model cards keep it.
        pipeline.processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
    if repaired:
        _repair(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(pipeline, diffusers.IFPipeline):  # As diffusers' guide to fine-tuning it says.
        pipeline.scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config, variance_type="fixed_small")
    return pipeline


def _flux2_with_a_plain_tokenizer(folder):
    """diffusers cannot even be given another tokenizer in place of a class that it fails to import."""
    models = {
        "vae": diffusers.AutoencoderKLFlux2,
        "text_encoder": transformers.Mistral3ForConditionalGeneration,
        "transformer": diffusers.Flux2Transformer2DModel,
    }
    return diffusers.Flux2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        tokenizer=transformers.Qwen2Tokenizer.from_pretrained(folder / "tokenizer"),
        **{name: each.from_pretrained(folder / name, dtype=torch.float32) for name, each in models.items()},
    )


def _repair(pipeline):
    if isinstance(pipeline, diffusers.ChromaPipeline):
        prepare = pipeline._prepare_attention_mask
        pipeline._prepare_attention_mask = lambda **named: (mask := prepare(**named)) is not None and mask.bool()
    if type(pipeline).__name__.startswith("QwenImageEdit"):
        encoder = pipeline.text_encoder

        def with_token_types(module, args, named):
            return args, named | {"mm_token_type_ids": (named["input_ids"] == encoder.config.image_token_id).int()}

        encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)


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


def stock_options(family, guidance=None, negative=None, width=32, height=32):
    """What makes the stock pipeline condition as a test's spec does. By default, it uses no guidance."""
    scale = guidance or (0.0 if family in ("krea2", "z-image") else 1.0)
    options = {
        "true_cfg_scale" if family.startswith("qwen") else "guidance_scale": scale,
        "width": width,
        "height": height,
    }
    options |= {"max_sequence_length": text_tokens(family)} if text_tokens(family) else {}
    options |= {"negative_prompt": negative} if negative and not family.startswith("flux") else {}
    options |= {"clean_caption": False} if family in ("pixart-sigma", "deepfloyd-if") else {}
    options |= {"image": picture((width, height), (0, 0))} if family in ALWAYS_EDITING else {}
    options |= {"max_area": width * height, "_auto_resize": False} if family == "flux-kontext" else {}
    if family.startswith("wan"):
        options |= {"num_frames": 1} | ({"image": picture((width, height), (0, 0))} if "i2v" in family else {})
    if family == "qwen-image-2.1" or family.startswith("wan"):
        del options["max_sequence_length"]
    return options | ({"use_resolution_binning": False} if family == "pixart-sigma" else {})


def stock_latents(pipeline, family, steps=3, width=32, height=32, prompt="a red fox", **options):
    """On the denoiser's scale."""
    options = (
        stock_options(family, width=width, height=height) | {"generator": torch.Generator().manual_seed(1)} | options
    )
    output = "pt" if family in ("deepfloyd-if", "ddpm") else "latent"
    latents = pipeline(prompt=prompt, num_inference_steps=steps, output_type=output, **options)[0]
    return _flux2_normalized(pipeline, latents) if family == "flux2-klein" else unpacked(family, latents, width, height)


def unpacked(family, latents, width, height):
    """The target's latents, from what a denoiser takes or gives."""
    if family == "z-image":
        return torch.stack(latents)[:, :, 0] if isinstance(latents, list) else latents
    if family == "qwen-image-2.1":
        return diffusers.QwenImage21Pipeline._unpack_latents(latents[:, -width * height // 256 :], height, width, 16)[
            :, :, 0
        ]
    if latents.ndim == 5:  # An image-to-video model's input has more channels after them.
        return latents[:, :4]
    if latents.ndim == 3:
        return diffusers.FluxPipeline._unpack_latents(latents[:, : width * height // 64], height, width, 4)
    return latents


def stock_posterior(pipeline, image):
    """The mean and the standard deviation, on the denoiser's scale."""
    pixels = VaeImageProcessor(vae_scale_factor=4).preprocess(image)
    if "vae" not in pipeline.config:
        return pixels, 0 * pixels
    vae, config = pipeline.vae, pipeline.vae.config
    if "z_dim" in config:
        pixels = (
            pipeline.image_processor.preprocess(image.convert("RGBA")) if config.get("in_channels") == 4 else pixels
        )
        posterior = vae.encode(pixels[:, :, None]).latent_dist
        if isinstance(vae, diffusers.AutoencoderKLWan):
            mean, std = (torch.tensor(config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
            return (posterior.mean - mean) / std, posterior.std / std
        mean, std = (torch.tensor(config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
        return (posterior.mean[:, :, 0] - mean) / std, posterior.std[:, :, 0] / std
    posterior = vae.encode(pixels).latent_dist
    if hasattr(vae, "bn"):
        mean = pipeline._unpatchify_latents(pipeline._encode_vae_image(pixels, None))
        return mean, _flux2_normalized(pipeline, posterior.std) - _flux2_normalized(pipeline, 0 * posterior.std)
    return (posterior.mean - (config.shift_factor or 0)) * config.scaling_factor, posterior.std * config.scaling_factor


def _flux2_normalized(pipeline, latents):
    return pipeline._unpatchify_latents(pipeline.vae.bn.eval()(pipeline._patchify_latents(latents)))


def with_lora(pipeline, folder):
    if hasattr(pipeline, "load_lora_weights"):
        pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    else:
        peft.PeftModel.from_pretrained(denoiser_of(pipeline), folder)
    return pipeline

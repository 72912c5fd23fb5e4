"""F Lite's pipeline, from its description, to stand where diffusers' does for the other families."""

import json
import math
from pathlib import Path

import diffusers
import torch
from diffusers.image_processor import VaeImageProcessor
from transformers import T5EncoderModel, T5Tokenizer

from tunerd_trainer.models.families.f_lite.denoiser import DiT

PARTS = {"dit_model": DiT, "vae": diffusers.AutoencoderKL, "text_encoder": T5EncoderModel, "tokenizer": T5Tokenizer}


class FLitePipeline(diffusers.DiffusionPipeline):
    def __init__(self, dit_model, vae, text_encoder, tokenizer):
        self.register_modules(dit_model=dit_model, vae=vae, text_encoder=text_encoder, tokenizer=tokenizer)
        self.image_processor, self.times = VaeImageProcessor(vae_scale_factor=4), []

    @classmethod
    def from_pretrained(cls, folder, dtype):
        options = {name: {} if name == "tokenizer" else {"dtype": dtype} for name in PARTS}
        return cls(**{name: part.from_pretrained(Path(folder, name), **options[name]) for name, part in PARTS.items()})

    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        index = folder / "model_index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"dit_model": ["f_lite.model", "DiT"]}))

    def embed(self, prompt, length):
        tokens = self.tokenizer(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        states = self.text_encoder(tokens.input_ids, output_hidden_states=True).hidden_states
        return self.text_encoder.encoder.final_layer_norm(states[-8])

    @torch.no_grad()
    def __call__(self, prompt, width, height, num_inference_steps, max_sequence_length, guidance_scale=6, **options):
        context = self.embed(prompt, max_sequence_length)
        negative = options.get("negative_prompt")
        negative = self.embed(negative, max_sequence_length) if negative else torch.zeros_like(context)
        latents = torch.randn(1, 4, height // 4, width // 4, generator=options.get("generator")).to(context.dtype)
        shift, even = 2 * math.sqrt(latents[0, 0].numel() / 4096), torch.linspace(1, 0, num_inference_steps + 1)
        self.times = shift * even / (1 + (shift - 1) * even)
        for step in range(num_inference_steps):
            prediction = self.dit_model(latents, context, self.times[step, None])
            if guidance_scale > 1:
                unguided = self.dit_model(latents, negative, self.times[step, None])
                prediction = unguided + guidance_scale * (prediction - unguided)
            latents = latents + (self.times[step] - self.times[step + 1]) * prediction
        if options.get("output_type") == "latent":
            return diffusers.ImagePipelineOutput(latents)
        pixels = self.vae.decode(latents / self.vae.config.scaling_factor + self.vae.config.shift_factor).sample
        return diffusers.ImagePipelineOutput(self.image_processor.postprocess(pixels))

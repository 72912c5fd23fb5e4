"""Tiny random pipelines of the families whose text encoder is a language model."""

import json

import diffusers
import torch
import transformers
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
from tokenizers.pre_tokenizers import ByteLevel

from tunerd_trainer.models.families.qwen_vision import StillImageProcessor

TEXT_TOKENS, WIDTH = 24, 16
SPECIAL = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
# The pipelines drop 34 or 64 tokens. Each of these is one token, so that the rest of its system turn adds up to that.
SYSTEM_PROMPTS = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "object",
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain how "
    "the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consist",
    "Comprehend and analyze the provided prompt.",
    SYSTEM_MESSAGE,
)
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{{ turn.content if turn.content is string else turn.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is false %}.{% endif %}{% endif %}"
)
# The classes that the published pipelines name. All of them need torchvision.
PROCESSORS = {
    "flux2": ("tokenizer", "PixtralProcessor"),
    "qwen-image-edit": ("processor", "Qwen2VLProcessor"),
    "qwen-image-edit-plus": ("processor", "Qwen2VLProcessor"),
    "qwen-image-2.1": ("processor", "Qwen3VLProcessor"),
}
DYNAMIC_SHIFT = {"use_dynamic_shifting": True, "shift": 3.0}
QWEN_SHIFT = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}


def tokenizer():
    symbols = {symbol: index for index, symbol in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    made = transformers.Qwen2Tokenizer(vocab=symbols, merges=[], chat_template=CHAT_TEMPLATE)
    made.add_tokens([f"<|{name}|>" for name in SPECIAL], special_tokens=True)
    made.add_tokens([*SYSTEM_PROMPTS, "assistant", "red", "blue", "fox", "owl", "picture", "Picture "])
    return made


def _language(layers, **more):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": WIDTH}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": layers, "vocab_size": 288}
    return sizes | heads | {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0} | more


def _vision_language(model_class, layers, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    ids = dict(zip(SPECIAL, tokenizer().convert_tokens_to_ids([f"<|{name}|>" for name in SPECIAL]), strict=True))
    config = model_class.config_class(
        text_config=_language(layers, rope_parameters=rope),
        vision_config=dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), WIDTH)
        | {"depth": 1, "num_heads": 2, "initializer_range": 0.2}
        | vision,
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    return model_class(config).eval()


def _qwen3_vl(model_class, layers):
    return _vision_language(model_class, layers, num_position_embeddings=16, deepstack_visual_indexes=[0])


def _processor(patch_size):
    return StillImageProcessor(transformers.Qwen2VLImageProcessorPil(patch_size=patch_size), tokenizer(), CHAT_TEMPLATE)


@torch.no_grad()
def _like_a_trained_vae(vae, pixels):
    """Gives it a narrow posterior. Returns a mean and a standard deviation for each channel of its latents."""
    channels = len(vae.quant_conv.weight) // 2
    vae.quant_conv.weight[channels:] = 0
    vae.quant_conv.bias[channels:] = -16
    latents = vae.eval().encode(pixels * 2 - 1).latent_dist.mean.transpose(0, 1).flatten(1)
    return latents.mean(1), latents.std(1)


def _qwen_vae(vae_class, halvings, pixel_channels=3, **more):
    shape = {"dim_mult": [1] * (halvings + 1), "temperal_downsample": [False, *[True] * (halvings - 1)]}
    vae = vae_class(base_dim=8, z_dim=4, num_res_blocks=1, **shape, **more)
    mean, std = _like_a_trained_vae(vae, torch.rand(8, pixel_channels, 1, 64, 64))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def _flux2_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    vae = diffusers.AutoencoderKLFlux2(
        **blocks, block_out_channels=(8, 8, 8), layers_per_block=1, latent_channels=4, norm_num_groups=4
    )
    mean, std = (each.repeat_interleave(4) for each in _like_a_trained_vae(vae, torch.rand(8, 3, 32, 32)))
    vae.bn.running_mean, vae.bn.running_var = (
        mean + 0.3 * std * torch.randn(16),
        (std * (0.75 + torch.rand(16) / 2)) ** 2,
    )
    return vae


def _scheduler(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def krea2():
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=128,
        timestep_embed_dim=32,
        text_hidden_dim=WIDTH,
        num_text_layers=3,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=32,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.Krea2Pipeline(
        _scheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        _qwen_vae(diffusers.AutoencoderKLQwenImage, 2),
        _qwen3_vl(transformers.Qwen3VLModel, 4),
        tokenizer(),
        transformer,
        text_encoder_select_layers=(1, 2, 3),
    )


def z_image(vae):
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=96,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=6,
        n_kv_heads=6,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
        axes_lens=[1536, 512, 512],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**_language(3))).eval()
    return diffusers.ZImagePipeline(_scheduler(shift=6.0), vae, encoder, tokenizer(), transformer)


def _flux2_transformer(guidance_embeds):
    return diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=3 * WIDTH,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=guidance_embeds,
    )


def flux2_klein():
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_language(28, tie_word_embeddings=True))).eval()
    parts = (_scheduler(**DYNAMIC_SHIFT), _flux2_vae(), encoder, tokenizer(), _flux2_transformer(False))
    return diffusers.Flux2KleinPipeline(*parts)


def flux2():
    vision = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=transformers.MistralConfig(**_language(31)),
        vision_config=transformers.PixtralVisionConfig(**vision, image_size=32),
        tie_word_embeddings=False,
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config).eval()
    return diffusers.Flux2Pipeline(
        _scheduler(**DYNAMIC_SHIFT), _flux2_vae(), encoder, tokenizer(), _flux2_transformer(True)
    )


def _qwen_image_parts(**transformer):
    shape = {"in_channels": 16, "out_channels": 4, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4}
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(
            **shape, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6), **transformer
        ),
        "scheduler": _scheduler(**QWEN_SHIFT),
        "vae": _qwen_vae(diffusers.AutoencoderKLQwenImage, 2),
        "text_encoder": _vision_language(transformers.Qwen2_5_VLForConditionalGeneration, 2, fullatt_block_indexes=[0]),
        "tokenizer": tokenizer(),
    }


def qwen_image():
    return diffusers.QwenImagePipeline(**_qwen_image_parts())


def qwen_image_edit():
    return diffusers.QwenImageEditPipeline(**_qwen_image_parts(), processor=_processor(14))


def qwen_image_edit_plus():
    """As in release 2511, the references get the timestep 0."""
    return diffusers.QwenImageEditPlusPipeline(**_qwen_image_parts(zero_cond_t=True), processor=_processor(14))


def qwen_image_2_1():
    """Its pipeline takes only a VAE that shrinks each side 16 times."""
    shape = {"in_channels": 4, "out_channels": 4, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4}
    return diffusers.QwenImage21Pipeline(
        _scheduler(**QWEN_SHIFT),
        _qwen_vae(diffusers.AutoencoderKLQwenImage21, 4, pixel_channels=4, decoder_base_dim=8),
        _qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 2),
        _processor(16),
        diffusers.QwenImage21Transformer2DModel(**shape, context_in_dim=WIDTH, axes_dims_rope=(4, 6, 6)),
    )


def store_as_published(family, folder):
    """With the processor classes that the published models name. FLUX.2 dev's config predates `guidance_embeds`."""

    def edit(name, change):
        config = json.loads((folder / name).read_text())
        change(config)
        (folder / name).write_text(json.dumps(config))

    part, class_name = PROCESSORS[family]
    edit("model_index.json", lambda index: index.update({part: ["transformers", class_name]}))
    if family == "flux2":
        transformers.PixtralImageProcessorPil().save_pretrained(folder / part)
        edit("transformer/config.json", lambda config: config.pop("guidance_embeds"))
    else:
        image_processor = json.loads((folder / part / "processor_config.json").read_text())["image_processor"]
        (folder / part / "preprocessor_config.json").write_text(json.dumps(image_processor))
        (folder / part / "processor_config.json").unlink()
    edit(f"{part}/tokenizer_config.json", lambda config: config.update(processor_class=class_name))

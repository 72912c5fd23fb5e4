from tunerd_trainer.models.family_facts import ATTENTION, FamilyFacts, LatentSpec, Usage, downsampling

FACTS = FamilyFacts(
    name="deepfloyd-if",
    implementation="deepfloyd_if.model:DeepFloydIF",
    pipeline="IFPipeline",
    published=("DeepFloyd/IF-I-XL-v1.0",),
    denoiser="unet",
    text_encoder_count=1,
    latents=lambda configs: LatentSpec(3, 1, downsampling(configs["unet"]), configs["unet"]["sample_size"]),
    resnet_blocks=("resnets",),
    other_parts=("scheduler",),
    default_text_tokens=77,
    long_tokenizer="tokenizer",
    lora_targets=(*ATTENTION, "add_k_proj", "add_v_proj"),
    usage=Usage(switched_off=("clean_caption",)),
)

from tunerd_trainer.models.family_facts import ATTENTION, Configs, FamilyFacts, LatentSpec, Usage, downsampling


def _latents(configs: Configs) -> LatentSpec:
    size = configs["unet"]["sample_size"]  # A side, or a height and a width.
    return LatentSpec(3, 1, downsampling(configs["unet"]), size if isinstance(size, int) else max(size))


FACTS = FamilyFacts(
    name="ddpm",
    implementation="ddpm.model:DDPM",
    pipeline="DDPMPipeline",
    published=("google/ddpm-cifar10-32",),
    denoiser="unet",
    text_encoder_count=0,
    latents=_latents,
    resnet_blocks=("resnets",),
    other_parts=("scheduler",),
    lora_targets=(*ATTENTION, "conv1", "conv2"),  # Few of its blocks have attention.
    has_one_size=True,
    usage=Usage(pipeline="DDIMPipeline", scheduler="DDIMScheduler", needs_fp32=True),
)

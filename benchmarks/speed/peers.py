"""The same step with diffusers and PEFT alone. None of tunerd's code is in it."""

import itertools
import resource
import statistics
import time

import diffusers.training_utils
import peft
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.cases import RANK, RATE, TARGETS, WARM_STEPS, Measured


def bare(case):
    """On tensors that are already on the device, with no encoder loaded."""
    pipeline = _pipeline(case)
    step = _step_of(pipeline, case)
    del pipeline
    return _timed(step, case)


def ordinary(case):
    """It also decodes and encodes its images and captions at every step."""
    pipeline = _pipeline(case)
    step, files = _step_of(pipeline, case), itertools.cycle(sorted((case.folder / "images").glob("*.png")))

    def with_encoding():
        paths = list(itertools.islice(files, case.batch_size))
        pixels = pipeline.image_processor.preprocess([Image.open(path) for path in paths], case.side, case.side)
        captions = [path.with_suffix(".txt").read_text() for path in paths]
        others = {"prompt_2": None} | ({"prompt_3": None} if hasattr(pipeline, "text_encoder_3") else {})
        others |= {} if isinstance(pipeline, diffusers.FluxPipeline) else {"do_classifier_free_guidance": False}
        with torch.no_grad():
            pipeline.vae.encode(pixels.to(case.device, pipeline.vae.dtype)).latent_dist.sample()
            pipeline.encode_prompt(captions, **others, **_text_length(case))
        step()

    return _timed(with_encoding, case)


def arithmetic_seconds(case):
    """The step's products, at the rate of a large matrix product on this device."""
    step = _step_of(_pipeline(case), case)
    if case.device == "cuda":
        with FlopCounterMode(display=False) as counter:
            step()
    else:  # The counter does not know the CPU's fused attention.
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            step()
    side = 8192 if case.device == "cuda" else 1024
    matrix, times = torch.randn(side, side, device=case.device, dtype=case.dtype), []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return counter.get_total_flops() / (2 * side**3) * statistics.median(times)


def _pipeline(case):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(case.folder / "model", dtype=case.dtype).to(case.device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _text_length(case):
    return {"max_sequence_length": case.text_tokens} if case.text_tokens else {}


def _step_of(pipeline, case):
    """The denoiser's arguments are those that the stock pipeline gives it."""
    denoiser, calls = getattr(pipeline, "transformer", None) or pipeline.unet, []
    hook = denoiser.register_forward_pre_hook(lambda module, *call: calls.append(call), with_kwargs=True)
    size = {"height": case.side, "width": case.side, **_text_length(case)}
    pipeline(["a fox"] * case.batch_size, num_inference_steps=2, guidance_scale=1, output_type="latent", **size)
    hook.remove()
    arguments, named = calls[0]
    with torch.no_grad():
        target = torch.randn_like(denoiser(*arguments, **named)[0], dtype=torch.float32)
    denoiser.requires_grad_(False).add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(TARGETS)))
    diffusers.training_utils.cast_training_params(denoiser.train())
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, RATE, fused=True)

    def step():
        with torch.autocast(case.device, torch.bfloat16, enabled=case.dtype == torch.bfloat16):
            prediction = denoiser(*arguments, **named)[0]
        (loss := torch.nn.functional.mse_loss(prediction.float(), target)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def _timed(step, case):
    for _ in range(WARM_STEPS):
        step()
    if case.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    for _ in range(case.steps):
        step()
    seconds = (time.perf_counter() - started) / case.steps
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Measured(seconds, torch.cuda.max_memory_allocated() if case.device == "cuda" else resident)
